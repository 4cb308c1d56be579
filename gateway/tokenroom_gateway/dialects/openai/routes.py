"""The routes of chat completions and embeddings."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.dialects import serving
from tokenroom_gateway.dialects.encoding import json_response
from tokenroom_gateway.dialects.openai import embeddings
from tokenroom_gateway.dialects.openai.request import read_request
from tokenroom_gateway.reply import who_answers


async def _chat_completions(request: Request) -> Response:
    return serving.answer(request, *read_request(await serving.body_of(request)))


async def _embeddings(request: Request) -> Response:
    work, in_base64 = embeddings.read_request(await serving.body_of(request))
    result = await serving.run(request, work)
    return json_response(embeddings.embedding_list(result, in_base64), 200, who_answers(result))


ROUTES = [
    Route("/v1/chat/completions", _chat_completions, methods=["POST"]),
    Route("/v1/embeddings", _embeddings, methods=["POST"]),
]
