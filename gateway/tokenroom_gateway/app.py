"""The one HTTP app. The gateway gives it a room, and a box gives it its own cards."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenroom_common.aliases import Aliases
from tokenroom_gateway.access import Access
from tokenroom_gateway.bodies import BodyReader
from tokenroom_gateway.caller import Desk, refused, with_request_id
from tokenroom_gateway.console.home import Health
from tokenroom_gateway.console.routes import PREFIX, Console, RoomConsole
from tokenroom_gateway.dialects.encoding import json_response
from tokenroom_gateway.dialects.routes import ROUTES, error_response
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.model_resolver import ModelResolver
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

_OPEN_PATHS = ("/", "/health", "/dashboard")


def create_app(
    backend: Backend,
    access: Access,
    aliases: Aliases,
    limits: Limits,
    *,
    needs_model: bool,
    monitor: Monitor | None = None,
    room: RoomConsole | None = None,
) -> ASGIApp:
    """With `needs_model`, the app is healthy only while a card is ready."""
    desk = Desk(backend, ModelResolver(backend, aliases, limits), BodyReader(limits), limits)
    desk.meter = monitor.counters if monitor else None
    routes = [*ROUTES, *(monitor.routes if monitor else ())]

    async def survey() -> Health:
        try:
            models = await backend.models()
        except TokenroomError as error:
            return Health([], error.message, reachable=False)
        if needs_model and not any(model.available for model in models):
            return Health(models, "No model is ready yet.")
        return Health(models, None)

    async def health(_: Request) -> Response:
        if fault := (await survey()).fault:
            return json_response({"status": "unavailable", "detail": fault}, 503)
        return json_response({"status": "ok"})

    console = Console(survey, access, room, limits)
    app = _guarded([*routes, *console.routes(), Route("/health", health)], access, console, desk)
    # Outermost, so that a preflight needs no key and a refusal can be read by the page.
    for_pages = CORSMiddleware(
        app,
        allow_origins=sorted(access.origins),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[
            "X-Aria-Node",
            "X-Aria-Gpu",
            "X-Request-Id",
            "X-Tokenroom-Left-Out",
            "Retry-After",
        ],
    )
    return for_pages if access.origins else app


def _guarded(routes: list[Route], access: Access, console: Console, desk: Desk) -> ASGIApp:
    others = Starlette(
        routes=routes, exception_handlers={TokenroomError: _refuse, HTTPException: _refuse}
    )
    # Starlette's layers would each be passed through for every token.
    posts = {route.path: route.endpoint for route in routes if "POST" in (route.methods or ())}

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        scope["desk"] = desk
        try:
            access.check_site(request.headers)
            if not path.startswith(PREFIX):  # the console's routes each decide whom they admit
                scope["api_key"] = None if path in _OPEN_PATHS else console.caller_of(request)
            is_post = scope["method"] == "POST" and path in posts and "{" not in path
            answer: ASGIApp = others
            if is_post:
                answer = with_request_id(request, await posts[path](request))
        except TokenroomError as error:
            answer = refused(request, error, error_response(request, error))
        await answer(scope, receive, send)

    return guard


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{request.method} {shorten(request.scope['path'])}"
        message = (
            f"There is no route {route}. The base URL ends in /v1 for OpenAI's clients, and has "
            "no path for Anthropic's and Ollama's; the page at / has more."
        )
        if allowed := (error.headers or {}).get("Allow"):
            message = f"There is no route {route}. That path takes {allowed}."
        response = error_response(request, HttpError(error.status_code, "unknown_url", message))
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, TokenroomError)
    return error_response(request, error)
