"""The routes under /v1/messages."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.dialects import serving
from tokenroom_gateway.dialects.anthropic.request import read_request
from tokenroom_gateway.dialects.anthropic.writer import MessageWriter
from tokenroom_gateway.dialects.encoding import json_response


async def _messages(request: Request) -> Response:
    body = await serving.body_of(request)
    chat = read_request(body)
    hidden = body["thinking"]["display"].text("summarized") != "summarized"
    return serving.answer(request, chat, MessageWriter(hide_thinking=hidden))


async def _count_tokens(request: Request) -> Response:
    chat = read_request(await serving.body_of(request))
    return json_response({"input_tokens": await serving.count_tokens(request, chat)})


ROUTES = [
    Route("/v1/messages", _messages, methods=["POST"]),
    Route("/v1/messages/count_tokens", _count_tokens, methods=["POST"]),
]
