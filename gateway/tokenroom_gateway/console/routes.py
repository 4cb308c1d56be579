"""The console's routes: its pages, and under /console/ what their scripts call."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route

from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.access import Access, is_own_page, scheme_of
from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.console import pages
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.console.chat import ConsoleWriter
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.forms import (
    BoxForm,
    EntryForm,
    InvitationForm,
    MemberForm,
    SourceForm,
    read_form,
)
from tokenroom_gateway.console.library_editing import Addition
from tokenroom_gateway.console.logins import Logins
from tokenroom_gateway.console.membership import Membership
from tokenroom_gateway.console.models_view import models_state
from tokenroom_gateway.health import Health, check_health
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.keys import ApiKey
from tokenroom_gateway.reply import answer, json_response
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BadRequestError, ForbiddenError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import BoxLoad
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

PREFIX = "/console/"

_Endpoint = Callable[[Request], Awaitable[Response]]
# Each action's command, and what it sets in its order.
_ACTIONS: dict[str, tuple[CommandType, Json]] = {
    "load": (CommandType.LOAD, {}),
    "unload": (CommandType.UNLOAD, {}),
    "remove": (CommandType.REMOVE, {}),
    "drain": (CommandType.UNLOAD, {"drain": True}),
    "resume": (CommandType.UNLOAD, {"drain": False}),
    "pause": (CommandType.LOAD, {"pause": True}),
    "unpause": (CommandType.LOAD, {"pause": False}),
}
_LIBRARY_ACTIONS = ("fit", "add", "change", "drop")


@dataclass(frozen=True)
class RoomConsole:
    """The parts of the console that only a gateway has. A box's own port has just the home page."""

    dashboard: Dashboard
    membership: Membership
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
                Route("/dashboard", partial(_page, "dashboard.html")),
                Route("/library", partial(_page, "models.html")),
                Route(PREFIX + "members", partial(_page, "members.html")),
                _script_route("GET", "member-list", partial(self._members, room)),
                _script_route("POST", "invitations", partial(_invite, room)),
                _script_route("POST", "revocations", partial(_revoke, room)),
                _script_route("GET", "models", partial(self._models, room)),
                _script_route("POST", "tasks", partial(_start_task, room)),
                _script_route("GET", "tasks/{id}", partial(_follow_task, room)),
                _script_route("GET", "state", partial(self._state, room)),
                _script_route("POST", "login", room.logins.log_in),
                _script_route("POST", "logout", room.logins.log_out),
                _script_route("POST", "orders", partial(_submit_order, room)),
                _script_route("POST", "wakings", partial(_wake, room)),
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
        app = caller_of(request).app
        agents = app.agents.describe({model.model: model for model in health.models}, app.aliases)
        return pages.home(health, agents, boxes, origin, chosen, needs_key=needs_key, is_box=is_box)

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
        self._check_may_see_all(request)
        return Response(await room.dashboard.state.get(), media_type="application/json")

    async def _models(self, room: RoomConsole, request: Request) -> Response:
        self._check_may_see_all(request)
        return json_response(await models_state(room.dashboard, room.logins.key))

    async def _members(self, room: RoomConsole, request: Request) -> Response:
        self._check_may_see_all(request)
        return json_response(await room.membership.state.get())

    def _check_may_see_all(self, request: Request) -> None:
        if (key := self.authenticate(request)) is not None and key.models:
            message = (
                f"The key {key.name!r} is limited to some models, and this page shows "
                "the whole room. Use a key without --model, or log in as the operator."
            )
            raise HttpError(403, "limited_key", message)


async def _page(template: str, _: Request) -> Response:
    return pages.render(template, is_box=False)


def _operator_key(room: RoomConsole, request: Request) -> OperatorKey:
    if (key := room.logins.key_for(request)) is None:
        message = "Only the operator may do that. Log in, and try again."
        raise HttpError(403, "login_needed", message)
    return key


async def _submit_order(room: RoomConsole, request: Request) -> Response:
    key = _operator_key(room, request)
    body = (await read_body(request)).mapping()
    node, action = body.get("node"), body.get("action")
    if not isinstance(node, str) or not isinstance(action, str) or action not in _ACTIONS:
        raise BadRequestError(f"An order needs a `node`, and an `action`: {', '.join(_ACTIONS)}.")
    kind, fields = _ACTIONS[action]
    order = read_form(Order, body | {"drain": None, "pause": None} | fields)
    return json_response({"nonce": await room.dashboard.submit(key, node, kind, order)}, 202)


async def _wake(room: RoomConsole, request: Request) -> Response:
    _operator_key(room, request)
    form = read_form(BoxForm, (await read_body(request)).mapping())
    return json_response({"message": await room.dashboard.wake(form.node)}, 202)


async def _start_task(room: RoomConsole, request: Request) -> Response:
    """Start a fit preview or a change of the library. The page follows it by its id."""
    key, library = _operator_key(room, request), room.dashboard.library
    body = (await read_body(request)).mapping()
    action = body.get("action")
    if action not in _LIBRARY_ACTIONS:
        raise BadRequestError(f"A task needs an `action`: {', '.join(_LIBRARY_ACTIONS)}.")
    start = partial(room.dashboard.tasks.start, action)
    if action == "fit":
        task = start("", partial(library.fit, key, _source_order(body)))
        return json_response(task.describe(), 202)
    form = read_form(EntryForm, body)
    if action == "add":
        order = _source_order(body)
        wanted = Addition(form.model, order, form.node, form.copies, form.idle_s, form.replace)
        task = start(form.model, partial(library.add, key, wanted))
    elif action == "change":  # only what was sent, so that another's change to the rest stays
        values = {"copies": form.copies, "idleS": form.idle_s}
        policy = {name: value for name, value in values.items() if name in body}
        task = start(form.model, lambda _: library.change(key, form.model, policy))
    else:
        task = start(form.model, lambda _: library.drop(key, form.model))
    return json_response(task.describe(), 202)


def _source_order(body: Json) -> Order:
    return Order(**dict(read_form(SourceForm, body)))


async def _follow_task(room: RoomConsole, request: Request) -> Response:
    _operator_key(room, request)
    return json_response(room.dashboard.tasks.get(request.path_params["id"]).describe())


async def _invite(room: RoomConsole, request: Request) -> Response:
    key = _operator_key(room, request)
    form = read_form(InvitationForm, (await read_body(request)).mapping())
    response = json_response(await room.membership.invite(key, form))
    response.headers["Cache-Control"] = "no-store"
    return response


async def _revoke(room: RoomConsole, request: Request) -> Response:
    key = _operator_key(room, request)
    form = read_form(MemberForm, (await read_body(request)).mapping())
    return json_response(await room.membership.revoke(key, form.name))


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
