"""The console's pages, and under /console/ what their scripts call."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway import caller
from tokenroom_gateway.access import Access, is_own_page, scheme_of
from tokenroom_gateway.console import home, pages
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.console.chat import ChatLines
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.home import Health
from tokenroom_gateway.console.logins import Logins
from tokenroom_gateway.dialects import serving
from tokenroom_gateway.dialects.encoding import json_response
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.keys import ApiKey
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatRequest

PREFIX = "/console/"

_Endpoint = Callable[[Request], Awaitable[Response]]
_ACTIONS = {
    "load": (CommandType.LOAD, None),
    "unload": (CommandType.UNLOAD, None),
    "remove": (CommandType.REMOVE, None),
    "drain": (CommandType.UNLOAD, True),
    "resume": (CommandType.UNLOAD, False),
}


@dataclass(frozen=True)
class RoomConsole:
    """What a gateway has, and a box's own port has not."""

    watch: Dashboard
    logins: Logins


class Console:
    def __init__(
        self,
        survey: Callable[[], Coroutine[None, None, Health]],
        access: Access,
        room: RoomConsole | None,
        limits: Limits,
    ) -> None:
        self._survey = survey
        self._shared_survey = CachedQuery(survey, limits.heartbeat_s)
        self._access = access
        self._room = room

    def routes(self) -> list[Route]:
        routes = [
            Route("/", self._home),
            Route(PREFIX + "static/{name}", pages.static_file),
            _call("GET", "home", self._home_again),
            _call("GET", "viewer", self._viewer),
            _call("POST", "chat", self._chat),
        ]
        return routes + (self._room_routes(self._room) if self._room else [])

    def caller_of(self, request: Request) -> ApiKey | None:
        """As `Access.check_key`, but an operator's login counts as a key without limits."""
        try:
            return self._access.check_key(request.headers)
        except HttpError:
            if self._is_operator(request):
                return None
            raise

    def _is_operator(self, request: Request) -> bool:
        return self._room is not None and self._room.logins.key_for(request) is not None

    async def _home(self, request: Request) -> Response:
        return self._home_page(request, await self._survey())

    async def _home_again(self, request: Request) -> Response:
        return self._home_page(request, await self._shared_survey.get())

    def _home_page(self, request: Request, survey: Health) -> Response:
        origin = f"{scheme_of(request)}://{request.headers.get('host', 'localhost')}"
        chosen, is_box = request.query_params.get("model", ""), self._room is None
        main = home.render(survey, origin, chosen, needs_key=self._access.needs_key, is_box=is_box)
        return pages.page("home", "tokenroom", main, has_dashboard=not is_box)

    async def _viewer(self, request: Request) -> Response:
        try:
            self.caller_of(request)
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
        request.scope["api_key"] = self.caller_of(request)
        chat = {"max_tokens": REST_OF_CONTEXT} | await caller.body_of(request) | {"stream": True}
        return serving.answer(request, ChatRequest.from_payload(chat), ChatLines())

    def _room_routes(self, room: RoomConsole) -> list[Route]:
        async def dashboard(_: Request) -> Response:
            main = pages.Html(pages.template("dashboard"))
            return pages.page("dashboard", "Dashboard · tokenroom", main, has_dashboard=True)

        async def state(request: Request) -> Response:
            if (key := self.caller_of(request)) is not None and key.models:
                message = (
                    f"The key {key.name!r} is limited to some models, and the dashboard shows "
                    "them all. Use a key without --model, or log in as the operator."
                )
                raise HttpError(403, "limited_key", message)
            return Response(await room.watch.state.get(), media_type="application/json")

        async def log_in(request: Request) -> Response:
            return room.logins.log_in(request)

        async def log_out(request: Request) -> Response:
            return room.logins.log_out(request)

        return [
            Route("/dashboard", dashboard),
            _call("GET", "state", state),
            _call("POST", "login", log_in),
            _call("POST", "logout", log_out),
            _call("POST", "orders", lambda request: _give_order(room, request)),
        ]


async def _give_order(room: RoomConsole, request: Request) -> Response:
    if (key := room.logins.key_for(request)) is None:
        message = "Only the operator may do that. Log in with the link from `tokenroom console`."
        raise HttpError(403, "login_needed", message)
    body = await caller.body_of(request)
    node, action = body.get("node"), body.get("action")
    if not isinstance(node, str) or not isinstance(action, str) or action not in _ACTIONS:
        raise BadRequestError(f"An order needs a `node`, and an `action`: {', '.join(_ACTIONS)}.")
    kind, drain = _ACTIONS[action]
    order = Order.from_payload(body | {"drain": drain})
    return json_response({"nonce": await room.watch.submit(key, node, kind, order)}, 202)


def _call(method: str, name: str, endpoint: _Endpoint) -> Route:
    """For our own pages alone, whatever TOKENROOM_ALLOWED_ORIGINS lets others do with the API."""

    async def guarded(request: Request) -> Response:
        if not is_own_page(request.headers):
            raise HttpError(403, "forbidden", "Only the console's own pages may call this route.")
        response = await endpoint(request)
        if method == "GET":
            response.headers["Cache-Control"] = "no-store"
        return response

    return Route(PREFIX + name, guarded, methods=[method])
