"""Builds the HTTP app. The gateway serves a room with it, and a box serves its own cards."""

from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenroom_common.aliases import Aliases
from tokenroom_gateway import unknown_routes
from tokenroom_gateway.access import Access
from tokenroom_gateway.agents.agent import Agents
from tokenroom_gateway.caller import AppState, Caller, caller_of
from tokenroom_gateway.console.routes import PREFIX, Console, RoomConsole
from tokenroom_gateway.dialects.errors import error_response
from tokenroom_gateway.dialects.routes import ROUTES
from tokenroom_gateway.health import check_health
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_gateway.reply import add_headers, json_response
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

_PATHS_WITHOUT_KEY = ("/", "/health", "/dashboard", "/library")
_OUR_HEADERS = (
    "X-Aria-Node",
    "X-Aria-Gpu",
    "X-Request-Id",
    "X-Tokenroom-Left-Out",
    "X-Tokenroom-Fallback",
    "X-Tokenroom-Hosted",
    "Retry-After",
    "X-Should-Retry",
)


def create_app(
    backend: Backend,
    access: Access,
    aliases: Aliases,
    limits: Limits,
    needs_model: bool,
    monitor: Monitor | None = None,
    room: RoomConsole | None = None,
    agents: Agents | None = None,
) -> ASGIApp:
    """Return the app for a backend. With `needs_model`, it is healthy only with a ready card."""

    async def health(_: Request) -> Response:
        if problem := (await check_health(backend)).problem(needs_model=needs_model):
            return json_response({"status": "unavailable", "detail": problem}, 503)
        return json_response({"status": "ok"})

    console = Console(backend, access, room, limits)
    routes = [*ROUTES, *(monitor.routes if monitor else ()), *console.routes()]
    app = Starlette(
        routes=[*routes, Route("/health", health)],
        exception_handlers={TokenroomError: _on_error, HTTPException: _on_unknown_route},
    )
    counters = monitor.counters if monitor else None
    state = AppState(backend, aliases, limits, counters, agents or Agents({}, None, limits))
    app.add_middleware(_AccessMiddleware, state, access, console)
    if access.origins:  # outermost, so that a preflight needs no key and a page can read a refusal
        app.add_middleware(
            CORSMiddleware,
            allow_origins=["*"] if "*" in access.origins else [],
            allow_origin_regex=access.allowed_origins.pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_OUR_HEADERS,
        )
    return app


@dataclass
class _AccessMiddleware:
    """Gives each request its Caller and X-Request-Id, and refuses those that lack access."""

    app: ASGIApp
    state: AppState
    access: Access
    console: Console

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path, answer = Request(scope), scope["path"], self.app
        caller = scope.setdefault("state", {})["caller"] = Caller(self.state, request)
        try:
            if not self.access.needs_key:
                self.access.check_site(request.headers)
            # The console's routes each decide whom they admit.
            elif path not in _PATHS_WITHOUT_KEY and not path.startswith(PREFIX):
                caller.key = self.console.authenticate(request)  # by API key, or by login
        except TokenroomError as error:
            caller.record_refusal(error)
            answer = error_response(request, error)
        await answer(scope, receive, add_headers(send, caller.response_headers))


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, TokenroomError)
    if request.method == "POST":  # pages and programs poll with GET, which would flood the log
        caller_of(request).record_refusal(error)
    return error_response(request, error)


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    method, path = request.method, request.scope["path"]
    status, allowed = error.status_code, (error.headers or {}).get("Allow")
    if allowed and path == "/v1/responses/compact":  # it only looks like a response's id
        status, allowed = 404, None
    if allowed:
        message = f"There is no route {method} {shorten(path)}. That path takes {allowed}."
    else:
        message = unknown_routes.explain(method, path, request.app.routes)
    response = error_response(request, HttpError(status, "unknown_url", message))
    response.headers.update({"Allow": allowed} if allowed else {})
    return response
