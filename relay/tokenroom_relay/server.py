"""The relay's WebSocket server."""

import asyncio
import contextlib
import socket
import ssl
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.parse import unquote, unquote_plus

import structlog
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.protocol import State

from tokenroom_common import transport
from tokenroom_common.transport import FrameTooLargeError, Inbox, Outbox
from tokenroom_protocol.errors import (
    BadRequestError,
    ForbiddenError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.frames import ROLES, Role, is_address
from tokenroom_relay.rooms import CloseCode, Peer, Room, Rooms

log = structlog.get_logger()

_STATUS = {
    BadRequestError: HTTPStatus.BAD_REQUEST,
    ForbiddenError: HTTPStatus.UNAUTHORIZED,
    OverloadedError: HTTPStatus.SERVICE_UNAVAILABLE,
}


class _Connection(transport.Tap, ServerConnection):
    pass


async def serve_relay(rooms: Rooms, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    """Serves on a bound socket until cancelled."""

    sessions: set[_Session] = set()

    def admit(connection: ServerConnection, request: Request) -> Response | None:
        try:
            _Hello.read(request, rooms)
        except TokenroomError as error:
            return connection.respond(_STATUS[type(error)], error.message + "\n")
        return None

    def name_relay(_: ServerConnection, __: Request, response: Response) -> None:
        response.headers[transport.RELAY_HEADER] = "1"
        response.headers[transport.FAMILY_HEADER] = " ".join(rooms.family())

    async def attend(connection: ServerConnection) -> None:
        assert isinstance(connection, _Connection) and connection.request is not None
        try:
            hello = _Hello.read(connection.request, rooms)
        except OverloadedError as error:  # filled up during the handshake
            await connection.close(CloseCode.TRY_LATER, error.message)
            return
        sessions.add(session := _Session(connection, hello, rooms))
        try:
            await session.run()
        finally:
            sessions.remove(session)

    server = await serve(
        attend,
        sock=listener,
        ssl=tls,
        backlog=1024,
        process_request=admit,
        process_response=name_relay,
        server_header=None,
        create_connection=_Connection,
        **transport.websocket_options(rooms.limits),
    )
    step_s = min(rooms.limits.write_stall_s / 4, rooms.limits.link_silence_s / 6)
    try:
        while True:  # one timer for all, since a thousand idle peers should cost next to nothing
            await asyncio.sleep(step_s)
            for session in sessions:
                session.watch(step_s)
    finally:
        rooms.fall_silent()
        server.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(transport.CLOSE_TIMEOUT_S):
                await server.wait_closed()


@dataclass(frozen=True)
class _Hello:
    """What a peer says about itself in its upgrade request."""

    token: str
    address: str | None
    role: Role
    pieces: bool

    @classmethod
    def read(cls, request: Request, rooms: Rooms) -> "_Hello":
        pairs = (pair.partition("=") for pair in request.path.partition("?")[2].split("&"))
        query = {name: value for name, _, value in pairs}
        address = unquote_plus(query["address"]) if "address" in query else None
        if address is not None and (not is_address(address) or address in ROLES):
            raise BadRequestError("`address` must be a short name of your own.")
        role = query.get("role", Role.CLIENTS if address else Role.LEGACY)
        if role not in ROLES:
            raise BadRequestError(f"`role` must be one of {', '.join(Role)}.")
        token = _token(request, query.get("token", ""), rooms)
        rooms.check(token, address)
        return cls(token, address, Role(role), transport.PIECES_HEADER in request.headers)


def _token(request: Request, in_query: str, rooms: Rooms) -> str:
    if not in_query:
        for header in request.headers.get_all("Authorization"):
            scheme, _, token = header.partition(" ")
            if scheme.lower() == "bearer":
                return token.strip()
    # Programs paste tokens into the URL unescaped, so "+" is a plus wherever that is admitted.
    return unquote(in_query) if rooms.admits(unquote(in_query)) else unquote_plus(in_query)


class _Session:
    """One connection: a listener, and a writer for what cannot go at once."""

    def __init__(self, connection: _Connection, hello: _Hello, rooms: Rooms) -> None:
        self._connection = connection
        self._hello = hello
        self._rooms = rooms
        self._limits = rooms.limits
        self._inbox = Inbox(self._limits, pieces=hello.pieces)
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = self._was_waiting = self._wants_pong = False
        self._writes_seen = 0
        self._stuck_s = self._idle_s = 0.0
        self._has_output = asyncio.Event()
        self._ending: asyncio.Future[tuple[CloseCode, str] | None] = asyncio.Future()
        self._outbox = Outbox(self._limits.backlog_bytes, pieces=hello.pieces)
        self._peer = Peer(
            self._outbox,
            wake=self._wake,
            close=lambda code, reason: self._end((code, reason)),
            address=hello.address,
            role=hello.role,
        )

    async def run(self) -> None:
        for option in transport.SOCKET_OPTIONS:
            with contextlib.suppress(OSError, AttributeError):
                self._connection.transport.get_extra_info("socket").setsockopt(*option)
        room = self._rooms.join(self._hello.token, self._peer)
        tasks = [asyncio.create_task(job) for job in (self._until_closed(), self._write())]
        try:
            self._connection.listen(partial(self._take, room))
            if refusal := await self._ending:
                room.leave(self._peer)
                log.warning("peer_dropped", address=self._peer.address, reason=refusal[1])
                # With a full buffer the close frame never leaves, hence the deadline.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(transport.CLOSE_TIMEOUT_S):
                        await self._connection.close(*refusal)
        finally:
            self._rooms.leave(self._hello.token, self._peer)
            if self._connection.state is not State.CLOSED:  # asyncio trips over a second close
                self._connection.transport.abort()
            for task in tasks:
                task.cancel()

    def _end(self, refusal: tuple[CloseCode, str] | None) -> None:
        if not self._ending.done():
            self._ending.set_result(refusal)

    def _take(self, room: Room, message: bytes, is_text: bool) -> None:
        try:
            if not self._ending.done() and (data := self._inbox.take(message, is_text)):
                room.receive(self._peer, data)
        except FrameTooLargeError as error:
            self._end((CloseCode.TOO_LARGE, str(error)))

    async def _until_closed(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            await self._connection.recv()  # it gets no message: the listener takes them all
        self._end(None)

    def _wake(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        if not self._outbox.write_at_once(self._connection):
            self._has_output.set()

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                await self._has_output.wait()
                self._has_output.clear()
                if self._wants_pong:
                    self._wants_pong = False
                    await self._connection.pong()
                for message, text in self._outbox.drain():
                    await self._connection.send(message, text=text)

    def watch(self, step_s: float) -> None:
        """Called every `step_s`."""
        outbox, stall_s = self._outbox, self._limits.write_stall_s
        idle, self._writes_seen = outbox.writes == self._writes_seen, outbox.writes
        self._stuck_s = self._stuck_s + step_s if idle and self._was_waiting else 0.0
        self._idle_s = self._idle_s + step_s if idle else 0.0
        self._was_waiting = outbox.size > 0
        if self._stuck_s >= stall_s:
            self._end((CloseCode.TOO_SLOW, f"stopped reading (limit write_stall_s: {stall_s:g})"))
        elif self._idle_s >= self._limits.link_silence_s / 2 - step_s / 2:
            # A pong keeps NATs and proxies open, and asks for no reply.
            self._idle_s, self._wants_pong = 0.0, True
            self._has_output.set()
