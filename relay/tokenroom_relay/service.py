"""Runs a relay: accepts connections, joins them to their rooms, and drops those that stall."""

import asyncio
import socket
import ssl
import time
from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

import structlog

from tokenroom_common.connection import Connection
from tokenroom_protocol.frames import Role
from tokenroom_relay.caches import LineCaches
from tokenroom_relay.handshake import Handshake, JoinRequest
from tokenroom_relay.members.service import MemberService
from tokenroom_relay.mesh import NatsMesh
from tokenroom_relay.peer import CloseCode, Peer
from tokenroom_relay.rooms import Rooms
from tokenroom_relay.throttle import Throttle

log = structlog.get_logger()

_LIFE_REPORTS_PER_HEARTBEAT = 4


class RelayService:
    def __init__(
        self,
        rooms: Rooms,
        listener: socket.socket,
        tls: ssl.SSLContext | None = None,
        nats_urls: Sequence[str] = (),
        members: MemberService | None = None,
    ) -> None:
        self._members = members
        self._rooms = rooms
        self._listener = listener
        self._tls = tls
        self._mesh = rooms.mesh = NatsMesh(rooms, nats_urls) if nats_urls else None
        self._caches = LineCaches(rooms.limits)
        self._handshakes: set[asyncio.Transport] = set()
        self._sessions: dict[Connection, _Session] = {}
        self._is_stopping = False
        self._throttles = WeakValueDictionary[str, Throttle]()
        """By member, so that more connections gain a member nothing."""
        self._handshake = partial(
            Handshake, rooms, self._caches, self._handshakes, self._add, members
        )

    async def run(self) -> None:
        """Serve until cancelled."""
        async with asyncio.TaskGroup() as group:
            if self._mesh is not None:
                group.create_task(self._mesh.run())
            if self._members is not None:
                group.create_task(self._members.run())
            await self._serve()

    async def accept(self, tls: ssl.SSLContext, connection: socket.socket, host: str) -> None:
        """Take a connection that has come through a forwarder, from `host`."""
        await asyncio.get_running_loop().connect_accepted_socket(
            partial(self._handshake, host),
            connection,
            ssl=tls,
            ssl_handshake_timeout=self._rooms.limits.list_timeout_s,
        )

    async def _serve(self) -> None:
        limits = self._rooms.limits
        server = await asyncio.get_running_loop().create_server(
            self._handshake,
            sock=self._listener,
            backlog=1024,
            ssl=self._tls,
            ssl_handshake_timeout=limits.list_timeout_s if self._tls else None,
        )
        step_s = min(limits.write_stall_s / 4, limits.link_silence_s / 6)
        try:
            while True:  # one timer for all, so that a thousand idle peers cost next to nothing
                await asyncio.sleep(step_s)
                self._caches.expire(time.monotonic())
                for session in self._sessions.values():
                    session.check_progress(step_s)
        finally:
            self._is_stopping = True
            self._rooms.stop_announcing_departures()
            server.close()
            for transport in list(self._handshakes):
                transport.abort()
            for connection in self._sessions:
                connection.close(CloseCode.GOING_AWAY)
            if self._sessions:
                await asyncio.wait([connection.closed for connection in self._sessions])

    def _add(self, connection: Connection, join: JoinRequest) -> None:
        if self._is_stopping:  # it was still in the TLS handshake when the relay stopped
            connection.close(CloseCode.GOING_AWAY)
            return
        throttle = Throttle(self._rooms.limits)
        if member := join.identity.member:
            throttle = self._throttles.setdefault(member.id, throttle)
        self._sessions[connection] = _Session(connection, join, self._rooms, throttle)
        connection.closed.add_done_callback(lambda _: self._sessions.pop(connection))


class _Session:
    """Keeps one peer in its room for as long as its connection lasts."""

    def __init__(
        self, connection: Connection, join: JoinRequest, rooms: Rooms, throttle: Throttle
    ) -> None:
        self._connection = connection
        self._limits = rooms.limits
        self._parts_sent, self._had_backlog = 0, False
        self._stalled_s = self._idle_s = 0.0
        peer = Peer(connection.send, self._close, join.identity, join.address, join.role, join.host)
        self._peer = peer
        self._room = room = rooms.join(peer)
        connection.closed.add_done_callback(lambda _: rooms.leave(peer))
        on_too_large = partial(room.drop, peer, CloseCode.TOO_LARGE)
        self._throttle = throttle
        # A box or a bridge speaks for many requesters, so slowing it would slow them all.
        self._is_throttled = join.role in (Role.CLIENTS, Role.LEGACY)
        self._heard_at = 0.0
        if join.role is Role.BOXES:
            connection.on_partial_frame = self._report_life
        connection.listen(self._receive, on_too_large)

    def check_progress(self, step_s: float) -> None:
        """Drop a peer that has stopped reading, and keep an idle one alive. Call every `step_s`."""
        connection, stall_s = self._connection, self._limits.write_stall_s
        is_idle = connection.parts_sent == self._parts_sent
        self._stalled_s = self._stalled_s + step_s if is_idle and self._had_backlog else 0.0
        self._idle_s = self._idle_s + step_s if is_idle else 0.0
        self._parts_sent, self._had_backlog = connection.parts_sent, connection.has_backlog
        if self._stalled_s >= stall_s:
            reason = f"stopped reading (limit write_stall_s: {stall_s:g})"
            self._room.drop(self._peer, CloseCode.TOO_SLOW, reason)
        elif self._idle_s >= self._limits.link_silence_s / 2 - step_s / 2:
            self._idle_s = 0.0
            connection.pong()  # it keeps NATs and proxies open, and asks for no reply

    def _receive(self, data: bytes) -> None:
        self._heard_at = self._connection.received_at
        self._room.receive(self._peer, data)
        if self._is_throttled and (
            wait_s := self._throttle.wait_after(len(data), time.monotonic())
        ):
            self._connection.pause_reading(wait_s)

    def _report_life(self) -> None:
        """Tell the bridges that a box is uploading. Its heartbeats may be stuck behind that."""
        now = self._connection.received_at
        if now - self._heard_at >= self._limits.heartbeat_s / _LIFE_REPORTS_PER_HEARTBEAT:
            self._heard_at = now
            self._room.report_life(self._peer)

    def _close(self, code: CloseCode, reason: str) -> None:
        log.warning("peer_dropped", address=self._peer.address, reason=reason)
        self._connection.close(code, reason)
