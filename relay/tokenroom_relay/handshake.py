"""Answers a peer's opening handshake: admits the peer, or refuses it with an HTTP status."""

import asyncio
import io
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote, unquote_plus

from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.server import ServerProtocol

from tokenroom_common import connection
from tokenroom_common.connection import Connection
from tokenroom_common.inbox import Inbox
from tokenroom_common.line.receiver import Receiver
from tokenroom_common.line.sender import Sender
from tokenroom_common.outbox import Outbox
from tokenroom_protocol.errors import BadRequestError, ForbiddenError, OverloadedError
from tokenroom_protocol.frames import ROLES, Role, is_address
from tokenroom_relay.caches import LineCaches
from tokenroom_relay.rooms import Rooms

_STATUS = {
    BadRequestError: HTTPStatus.BAD_REQUEST,
    ForbiddenError: HTTPStatus.UNAUTHORIZED,
    OverloadedError: HTTPStatus.SERVICE_UNAVAILABLE,
}


@dataclass(frozen=True)
class JoinRequest:
    """What a peer says about itself in its upgrade request."""

    token: str
    address: str | None
    role: Role


class Handshake(asyncio.Protocol):
    """Reads one HTTP request, of a size that websockets limits. It is in `pending` meanwhile."""

    def __init__(
        self,
        rooms: Rooms,
        caches: LineCaches,
        pending: set[asyncio.Transport],
        on_open: Callable[[Connection, JoinRequest], None],
    ) -> None:
        self._rooms = rooms
        self._caches = caches
        self._pending = pending
        self._on_open = on_open
        self._protocol = ServerProtocol(
            max_size=rooms.limits.frame_bytes, logger=connection.SILENT_LOGGER
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pending.add(self._transport)
        timeout_s = self._rooms.limits.list_timeout_s
        self._timeout = asyncio.get_running_loop().call_later(timeout_s, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()

    def data_received(self, data: bytes) -> None:
        stream = io.BytesIO(data)
        # By lines, because the first frames may come in the same read.
        while not self._protocol.close_expected() and (line := stream.readline()):
            self._protocol.receive_data(line)
            for request in self._protocol.events_received():
                self._respond(cast(Request, request), stream.read())
        connection.write_output(self._protocol, self._transport)

    def _respond(self, request: Request, first_frames: bytes) -> None:
        protocol = self._protocol
        try:
            join = _read_request(request, self._rooms)
            self._rooms.check_admission(join.token, join.address)
        except (BadRequestError, ForbiddenError, OverloadedError) as error:
            self._send(protocol.reject(_STATUS[type(error)], error.message + "\n"))
            return
        response = protocol.accept(request)
        outbox, inbox = self._agree_on_encoding(request, response, join)
        self._send(response)
        if protocol.state is State.OPEN:
            self._stop_waiting()
            opened = Connection(self._transport, protocol, outbox, inbox)
            opened.data_received(first_frames)
            self._on_open(opened, join)

    def _agree_on_encoding(
        self, request: Request, response: Response, join: JoinRequest
    ) -> tuple[Outbox | Sender, Inbox]:
        limits = self._rooms.limits
        if not (names := request.headers.get_all(connection.COMPACT_HEADER)):
            pieces = connection.PIECES_HEADER in request.headers
            return Outbox(limits.backlog_bytes, pieces=pieces), Inbox(limits, pieces=pieces)
        cache = self._caches.get(join.token, names[0])
        response.headers[connection.COMPACT_HEADER] = "known" if cache.size else "new"
        sender = Sender(limits.backlog_bytes, cache, None)
        return sender, Receiver(limits, cache, sender)

    def _send(self, response: Response) -> None:
        response.headers[connection.RELAY_HEADER] = "1"
        response.headers[connection.RELAY_IDS_HEADER] = " ".join(self._rooms.relay_ids())
        self._protocol.send_response(response)

    def _stop_waiting(self) -> None:
        self._timeout.cancel()
        self._pending.discard(self._transport)


def _read_request(request: Request, rooms: Rooms) -> JoinRequest:
    pairs = (pair.partition("=") for pair in request.path.partition("?")[2].split("&"))
    query = {name: value for name, _, value in pairs}
    address = unquote_plus(query["address"]) if "address" in query else None
    if address is not None and (not is_address(address) or address in ROLES):
        raise BadRequestError("`address` must be a short name of your own.")
    role = query.get("role", Role.CLIENTS if address else Role.LEGACY)
    if role not in ROLES:
        raise BadRequestError(f"`role` must be one of {', '.join(Role)}.")
    return JoinRequest(_read_token(request, query.get("token", ""), rooms), address, Role(role))


def _read_token(request: Request, in_query: str, rooms: Rooms) -> str:
    if not in_query:
        for header in request.headers.get_all("Authorization"):
            scheme, _, token = header.partition(" ")
            if scheme.lower() == "bearer":
                return token.strip()
    # Programs paste tokens into the URL unescaped, so "+" is a plus wherever that is admitted.
    return unquote(in_query) if rooms.admits(unquote(in_query)) else unquote_plus(in_query)
