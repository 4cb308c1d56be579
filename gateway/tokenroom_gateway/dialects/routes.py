"""The API's routes: a few are here, and the others come from their dialect's package."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.dialects import rerank
from tokenroom_gateway.dialects.anthropic import models as anthropic_models
from tokenroom_gateway.dialects.anthropic import request as anthropic
from tokenroom_gateway.dialects.anthropic.writer import MessageWriter
from tokenroom_gateway.dialects.errors import is_anthropic
from tokenroom_gateway.dialects.llamacpp import routes as llamacpp
from tokenroom_gateway.dialects.ollama import routes as ollama
from tokenroom_gateway.dialects.openai import models as openai_models
from tokenroom_gateway.dialects.openai import routes as openai_routes
from tokenroom_gateway.dialects.responses import routes as responses
from tokenroom_gateway.reply import answer, json_response, run_work
from tokenroom_protocol.work.count import CountRequest


async def _messages(request: Request) -> Response:
    body = await read_body(request)
    return await answer(request, anthropic.read_request(body), MessageWriter(body))


async def _count_message_tokens(request: Request) -> Response:
    chat = anthropic.read_request(await read_body(request))
    usage = (await run_work(request, CountRequest(count=chat))).usage
    return json_response({"input_tokens": usage.prompt_tokens})


async def _models(request: Request) -> Response:
    caller = caller_of(request)
    dialect = anthropic_models if is_anthropic(request) else openai_models
    if name := request.path_params.get("name"):
        return json_response(dialect.model_object(await caller.describe(name)))
    models = await caller.models()
    if is_anthropic(request):
        return json_response(anthropic_models.model_page(models, request.query_params))
    return json_response(openai_models.model_list(models))


ROUTES = [
    *openai_routes.ROUTES,
    *responses.ROUTES,
    Route("/v1/messages", _messages, methods=["POST"]),
    Route("/v1/messages/count_tokens", _count_message_tokens, methods=["POST"]),
    Route("/v1/models", _models),
    Route("/v1/models/{name:path}", _models),
    *ollama.ROUTES,
    *llamacpp.ROUTES,
    *rerank.ROUTES,
]
