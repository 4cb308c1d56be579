"""The routes under /v1/responses."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.dialects import serving
from tokenroom_gateway.dialects.encoding import json_response
from tokenroom_gateway.dialects.responses.request import read_request
from tokenroom_gateway.dialects.responses.writer import ResponseWriter


async def _responses(request: Request) -> Response:
    body = await serving.body_of(request)
    chat, offer = read_request(body)
    headers = {"x-tokenroom-left-out": "web_search"} if offer.left_out else None
    return serving.answer(request, chat, ResponseWriter(body, offer), headers=headers)


async def _input_tokens(request: Request) -> Response:
    chat, _ = read_request(await serving.body_of(request))
    count = await serving.count_tokens(request, chat)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


ROUTES = [
    Route("/v1/responses", _responses, methods=["POST"]),
    Route("/v1/responses/input_tokens", _input_tokens, methods=["POST"]),
]
