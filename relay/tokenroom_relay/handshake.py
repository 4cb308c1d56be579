"""Answers a peer's opening handshake: admits the peer, or refuses it with an HTTP status."""

import asyncio
import io
from collections.abc import Awaitable, Callable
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
from tokenroom_protocol.errors import (
    BadRequestError,
    ForbiddenError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.frames import ROLES, Role, is_address
from tokenroom_relay.caches import LineCaches
from tokenroom_relay.members.service import MemberService
from tokenroom_relay.peer import Identity
from tokenroom_relay.rooms import Rooms

_REFUSALS = (BadRequestError, ForbiddenError, OverloadedError)
_STATUS: dict[type, HTTPStatus] = {
    BadRequestError: HTTPStatus.BAD_REQUEST,
    ForbiddenError: HTTPStatus.UNAUTHORIZED,
    OverloadedError: HTTPStatus.SERVICE_UNAVAILABLE,
}


@dataclass(frozen=True)
class JoinRequest:
    """Who a peer is, by its upgrade request."""

    token: str
    identity: Identity
    address: str | None
    role: Role
    host: str


class Handshake(asyncio.Protocol):
    """Reads one HTTP request, of a size that websockets limits. It is in `pending` meanwhile."""

    def __init__(
        self,
        rooms: Rooms,
        caches: LineCaches,
        pending: set[asyncio.Transport],
        on_open: Callable[[Connection, JoinRequest], None],
        members: MemberService | None,
        host: str | None = None,
    ) -> None:
        """Give `host` for a peer behind a forwarder, whose socket has the forwarder's address."""
        self._members = members
        self._host = host
        self._redeeming: asyncio.Task[None] | None = None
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
        if self._redeeming is not None:  # a client must wait for the response
            self._transport.abort()
            return
        stream = io.BytesIO(data)
        # By lines, because the first frames may come in the same read.
        while not self._protocol.close_expected() and (line := stream.readline()):
            self._protocol.receive_data(line)
            for event in self._protocol.events_received():
                request, first_frames = cast(Request, event), stream.read()
                if self._members and (secret := _header(request, connection.INVITATION_HEADER)):
                    redeem = self._members.redeem(secret, _read_token(request, self._rooms))
                    self._redeeming = asyncio.create_task(self._respond_after(redeem, request))
                else:
                    self._respond(request, first_frames)
        connection.write_output(self._protocol, self._transport)

    async def _respond_after(self, redeem: Awaitable[None], request: Request) -> None:
        try:
            await redeem
        except _REFUSALS as error:
            self._refuse(error)
        else:
            if self._transport in self._pending:
                self._respond(request, b"")
        connection.write_output(self._protocol, self._transport)

    def _refuse(self, error: TokenroomError) -> None:
        self._send(self._protocol.reject(_STATUS[type(error)], error.message + "\n"))

    def _respond(self, request: Request, first_frames: bytes) -> None:
        protocol = self._protocol
        host = self._host or (self._transport.get_extra_info("peername") or [""])[0]
        try:
            join = _read_request(request, self._rooms, host)
            self._rooms.check_admission(join.identity, join.address, join.role)
        except _REFUSALS as error:
            self._refuse(error)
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


def _read_request(request: Request, rooms: Rooms, host: str) -> JoinRequest:
    query = _query(request)
    address = unquote_plus(query["address"]) if "address" in query else None
    if address is not None and (not is_address(address) or address in ROLES):
        raise BadRequestError("`address` must be a short name of your own.")
    role = query.get("role", Role.CLIENTS if address else Role.LEGACY)
    if role not in ROLES:
        raise BadRequestError(f"`role` must be one of {', '.join(Role)}.")
    token = _read_token(request, rooms)
    identity = rooms.identify(token, _header(request, connection.HUB_HEADER))
    return JoinRequest(token, identity, address, Role(role), host)


def _read_token(request: Request, rooms: Rooms) -> str:
    if not (in_query := _query(request).get("token", "")):
        for header in request.headers.get_all("Authorization"):
            scheme, _, token = header.partition(" ")
            if scheme.lower() == "bearer":
                return token.strip()
    # Programs paste tokens into the URL unescaped, so "+" is a plus wherever that is admitted.
    token = unquote(in_query)
    return token if rooms.is_shared_token(token) else unquote_plus(in_query)


def _query(request: Request) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in request.path.partition("?")[2].split("&"))
    return {name: value for name, _, value in pairs}


def _header(request: Request, name: str) -> str:
    return next(iter(request.headers.get_all(name)), "")
