"""The console's routes: its two pages, and under /console/ what their scripts call."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from tokenroom_gateway.access import Access, is_own_page, scheme_of
from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.console import pages
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.console.chat import ConsoleWriter
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.logins import Logins
from tokenroom_gateway.health import Health, check_health
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.keys import ApiKey
from tokenroom_gateway.reply import answer, json_response
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BadRequestError, ForbiddenError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import Sampling
from tokenroom_protocol.overview import BoxLoad
from tokenroom_protocol.text import first_fault
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

PREFIX = "/console/"

_Endpoint = Callable[[Request], Awaitable[Response]]
# Each action's command, and the `drain` of its order.
_ACTIONS = {
    "load": (CommandType.LOAD, None),
    "unload": (CommandType.UNLOAD, None),
    "remove": (CommandType.REMOVE, None),
    "drain": (CommandType.UNLOAD, True),
    "resume": (CommandType.UNLOAD, False),
}
_FORM_REASONS = {
    "extra_forbidden": f"is not one of {', '.join(Sampling.model_fields)}",
    "int_type": "should be a whole number",
    "greater_than": "should be more than {gt:g}",
    "greater_than_equal": "should be at least {ge:g}",
    "less_than": "is too large",
    "less_than_equal": "should be at most {le:g}",
    "string_pattern_mismatch": "has a character that cannot be used",
    "string_too_long": "is too long",
}


@dataclass(frozen=True)
class RoomConsole:
    """The parts of the console that only a gateway has. A box's own port has just the home page."""

    dashboard: Dashboard
    logins: Logins


class Console:
    def __init__(
        self, backend: Backend, access: Access, room: RoomConsole | None, limits: Limits
    ) -> None:
        self._health = partial(check_health, backend)
        self._recent_health = CachedQuery(self._health, limits.heartbeat_s)
        self._access = access
        self._room = room

    def routes(self) -> list[BaseRoute]:
        routes = [
            Route("/", partial(self._home, self._health)),
            Mount(PREFIX + "static", pages.static_files),
            _script_route("GET", "home", partial(self._home, self._recent_health.get)),
            _script_route("GET", "viewer", self._viewer),
            _script_route("POST", "chat", self._chat),
        ]
        if room := self._room:
            routes += [
                Route("/dashboard", _dashboard_page),
                _script_route("GET", "state", partial(self._state, room)),
                _script_route("POST", "login", room.logins.log_in),
                _script_route("POST", "logout", room.logins.log_out),
                _script_route("POST", "orders", partial(_submit_order, room)),
            ]
        return routes

    def authenticate(self, request: Request) -> ApiKey | None:
        """Check the API key. An operator's login counts as a key without limits."""
        try:
            return self._access.check_key(request.headers)
        except HttpError:
            if self._is_operator(request):
                return None
            raise

    def _is_operator(self, request: Request) -> bool:
        return self._room is not None and self._room.logins.key_for(request) is not None

    async def _home(self, check: Callable[[], Awaitable[Health]], request: Request) -> Response:
        health, boxes = await asyncio.gather(check(), self._expected_boxes())
        origin = f"{scheme_of(request)}://{request.headers.get('host', 'localhost')}"
        chosen, is_box = request.query_params.get("model", ""), self._room is None
        needs_key = self._access.needs_key
        return pages.home(health, boxes, origin, chosen, needs_key=needs_key, is_box=is_box)

    async def _expected_boxes(self) -> list[BoxLoad]:
        return await self._room.dashboard.expected_boxes() if self._room else []

    async def _viewer(self, request: Request) -> Response:
        """Tell a page what its user may do."""
        try:
            self.authenticate(request)
            admitted = True
        except HttpError:
            admitted = False
        return json_response(
            {
                "needsKey": self._access.needs_key,
                "admitted": admitted,
                "canLogIn": self._room is not None and self._room.logins.key is not None,
                "isOperator": self._is_operator(request),
            }
        )

    async def _chat(self, request: Request) -> Response:
        caller_of(request).key = self.authenticate(request)
        body = (await read_body(request)).mapping()
        chat = ChatRequest.from_payload({"max_tokens": REST_OF_CONTEXT} | body | {"stream": True})
        return await answer(request, chat, ConsoleWriter())

    async def _state(self, room: RoomConsole, request: Request) -> Response:
        if (key := self.authenticate(request)) is not None and key.models:
            message = (
                f"The key {key.name!r} is limited to some models, and the dashboard shows "
                "them all. Use a key without --model, or log in as the operator."
            )
            raise HttpError(403, "limited_key", message)
        return Response(await room.dashboard.state.get(), media_type="application/json")


async def _dashboard_page(_: Request) -> Response:
    return pages.render("dashboard.html", is_box=False)


async def _submit_order(room: RoomConsole, request: Request) -> Response:
    if (key := room.logins.key_for(request)) is None:
        message = "Only the operator may do that. Log in, and try again."
        raise HttpError(403, "login_needed", message)
    body = (await read_body(request)).mapping()
    node, action = body.get("node"), body.get("action")
    if not isinstance(node, str) or not isinstance(action, str) or action not in _ACTIONS:
        raise BadRequestError(f"An order needs a `node`, and an `action`: {', '.join(_ACTIONS)}.")
    kind, drain = _ACTIONS[action]
    order = _read_order(body | {"drain": drain})
    return json_response({"nonce": await room.dashboard.submit(key, node, kind, order)}, 202)


def _read_order(fields: Json) -> Order:
    """Validate an order. An error's message is only what follows the field's label in the form."""
    try:
        return Order.model_validate(fields, by_name=False)
    except ValidationError as error:
        path, reason = first_fault(error)
        fault = error.errors()[0]
        if plainer := _FORM_REASONS.get(fault["type"]):
            reason = plainer.format_map(fault.get("ctx", {}))
        raise BadRequestError(f"{reason}.", {"param": path}) from None


def _script_route(method: str, name: str, handle: _Endpoint) -> Route:
    """Return a route that only our own pages may call, whatever TOKENROOM_ALLOWED_ORIGINS says."""

    async def endpoint(request: Request) -> Response:
        if not is_own_page(request.headers):
            raise ForbiddenError("Only the console's own pages may call this route.")
        response = await handle(request)
        if method == "GET":
            response.headers["Cache-Control"] = "no-store"
        return response

    return Route(PREFIX + name, endpoint, methods=[method])
