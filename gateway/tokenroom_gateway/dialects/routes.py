"""All dialects' routes, and which dialect a request is in where its route does not say."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway import caller
from tokenroom_gateway.dialects.anthropic import errors as anthropic_errors
from tokenroom_gateway.dialects.anthropic import models as anthropic_models
from tokenroom_gateway.dialects.anthropic import routes as anthropic
from tokenroom_gateway.dialects.encoding import json_response
from tokenroom_gateway.dialects.ollama import errors as ollama_errors
from tokenroom_gateway.dialects.ollama import routes as ollama
from tokenroom_gateway.dialects.openai import errors as openai_errors
from tokenroom_gateway.dialects.openai import models as openai_models
from tokenroom_gateway.dialects.openai import routes as openai
from tokenroom_gateway.dialects.responses import routes as responses
from tokenroom_protocol.errors import TokenroomError


def error_response(request: Request, error: TokenroomError) -> Response:
    path = request.scope["path"]
    if path.startswith("/api/"):
        return ollama_errors.error_response(error)
    is_openai = any(path == route.path for route in (*openai.ROUTES, *responses.ROUTES))
    if path.startswith("/v1/messages") or (_from_anthropic(request) and not is_openai):
        return anthropic_errors.error_response(error)
    return openai_errors.error_response(error, "messages" if "/chat/" in path else "input")


def _from_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers


async def _models(request: Request) -> Response:
    backend = caller.backend_of(request)
    if name := request.path_params.get("name"):
        dialect = anthropic_models if _from_anthropic(request) else openai_models
        return json_response(dialect.model_object(await backend.describe(name)))
    models = await backend.models()
    if _from_anthropic(request):
        return json_response(anthropic_models.model_page(models, request.query_params))
    return json_response(openai_models.model_list(models))


ROUTES = [
    *openai.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *ollama.ROUTES,
    Route("/v1/models", _models),
    Route("/v1/models/{name:path}", _models),
]
