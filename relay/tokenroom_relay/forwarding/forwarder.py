"""Passes bytes between members and their hub. It cannot read them, and it never dials."""

import asyncio
import contextlib
import secrets
import socket
import ssl
from functools import partial

import structlog

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.limits import Limits
from tokenroom_relay.forwarding import control
from tokenroom_relay.forwarding.control import Control, Word
from tokenroom_relay.forwarding.pipe import copy_both_ways

log = structlog.get_logger()

_MOST_STRANGERS = 1024
_ACCEPT_PAUSE_S = 0.5

_Task = asyncio.Task[None]


class Forwarder:
    def __init__(
        self, listener: socket.socket, tls: ssl.SSLContext, secret: str, limits: Limits
    ) -> None:
        self._listener, self._tls, self._secret, self._limits = listener, tls, secret, limits
        self._tasks: set[_Task] = set()
        self._strangers: dict[_Task, None] = {}
        """The connections that have yet to show who they are, oldest first."""
        self._members: dict[str, dict[_Task, None]] = {}
        """By IP address, oldest first."""
        self._member_count = 0
        self._pick_ups: dict[bytes, asyncio.Future[socket.socket]] = {}
        """By ticket: the hub's connections that members wait for."""
        self._hub: Control | None = None
        self._hub_answered = asyncio.Event()

    async def run(self) -> None:
        """Serve until cancelled."""
        self._listener.setblocking(False)
        try:
            while True:
                await self._accept()
                await asyncio.sleep(0)  # a flood must not hold up the others
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._listener.close()

    async def _accept(self) -> None:
        try:
            connection, address = await asyncio.get_running_loop().sock_accept(self._listener)
        except ConnectionError:
            return
        except OSError as error:  # as when no file is left
            log.warning("accept_failed", reason=plain_reason(error))
            await asyncio.sleep(_ACCEPT_PAUSE_S)
            return
        task = asyncio.create_task(self._serve(connection, address[0]))
        self._tasks.add(task)
        self._strangers[task] = None
        task.add_done_callback(partial(self._forget, connection))
        if len(self._strangers) > _MOST_STRANGERS:  # so that the hub always gets in
            del self._strangers[oldest := next(iter(self._strangers))]
            oldest.cancel()

    def _forget(self, connection: socket.socket, task: _Task) -> None:
        connection.close()  # here, because a task that is cancelled early runs no `finally`
        self._tasks.discard(task)
        self._strangers.pop(task, None)

    async def _serve(self, connection: socket.socket, host: str) -> None:
        with contextlib.suppress(OSError):
            control.tune(connection)
            match await self._read(connection, 1):
                case control.TLS_HANDSHAKE:
                    await self._serve_member(connection, host)
                case control.CONTROL:
                    await self._serve_hub(_take_over(connection), host)
                case control.PICK_UP:
                    ticket = await self._read(connection, control.TICKET_BYTES)
                    if (waiting := self._pick_ups.get(ticket)) and not waiting.done():
                        waiting.set_result(_take_over(connection))

    async def _read(self, connection: socket.socket, count: int) -> bytes:
        data, loop = b"", asyncio.get_running_loop()
        async with asyncio.timeout(self._limits.list_timeout_s):
            while len(data) < count and (
                more := await loop.sock_recv(connection, count - len(data))
            ):
                data += more
        return data

    async def _serve_member(self, member: socket.socket, host: str) -> None:
        if self._hub is None or not self._make_room_for(host):
            return
        task, loop = self._no_stranger(), asyncio.get_running_loop()
        self._members.setdefault(host, {})[task] = None
        self._member_count += 1
        ticket = secrets.token_bytes(control.TICKET_BYTES)
        pick_up = self._pick_ups[ticket] = loop.create_future()
        try:
            self._hub.send(Word.OPEN, ticket.hex(), host)
            async with asyncio.timeout(self._limits.list_timeout_s):
                hub = await pick_up
            await loop.sock_sendall(hub, control.TLS_HANDSHAKE)
            await copy_both_ways(member, hub, self._limits)
        finally:
            del self._pick_ups[ticket]
            self._remove_member(host, task)
            if pick_up.done() and not pick_up.cancelled():
                pick_up.result().close()

    def _make_room_for(self, host: str) -> bool:
        """Return whether a member may connect. If all is full, whoever has most gives way."""
        if self._member_count < self._limits.forward_connections:
            return True
        largest, tasks = max(self._members.items(), key=lambda entry: len(entry[1]))
        if len(tasks) <= len(self._members.get(host, ())) + 1:
            return False
        (newest := next(reversed(tasks))).cancel()
        self._remove_member(largest, newest)
        return True

    def _remove_member(self, host: str, task: _Task) -> None:
        if task in (tasks := self._members.get(host, {})):
            del tasks[task]
            self._member_count -= 1
            if not tasks:
                del self._members[host]

    def _no_stranger(self) -> _Task:
        task = asyncio.current_task()
        assert task is not None
        self._strangers.pop(task, None)
        return task

    async def _serve_hub(self, connection: socket.socket, host: str) -> None:
        loop, timeout_s = asyncio.get_running_loop(), self._limits.list_timeout_s
        accept = partial(loop.connect_accepted_socket, ssl_handshake_timeout=timeout_s)
        hub = await Control.open(partial(accept, sock=connection, ssl=self._tls))
        try:
            word, secret, *_ = [*await hub.receive(timeout_s), "", ""]
            if not secrets.compare_digest(secret.encode(), self._secret.encode()):
                hub.send(Word.REFUSED)
            elif await self._has_living_hub():
                hub.send(Word.TAKEN)
            else:
                hub.send(Word.OK)
                if word == Word.ATTACH:
                    await self._keep_attached(hub, host)
                    return
            await hub.receive(timeout_s)  # until it has read the answer and left
        finally:
            hub.close()

    async def _has_living_hub(self) -> bool:
        """Ask the attached hub. A home's address can change without a word to us."""
        if self._hub is None:
            return False
        self._hub_answered.clear()
        self._hub.send(Word.PING)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._hub_answered.wait(), self._limits.link_reply_s)
        return self._hub_answered.is_set()

    async def _keep_attached(self, hub: Control, host: str) -> None:
        self._no_stranger()
        if self._hub is not None:
            self._hub.close()
        self._hub, silence_s = hub, self._limits.link_silence_s
        log.info("hub_attached", address=host)
        try:
            while True:
                try:
                    await hub.receive(silence_s / 3)
                except TimeoutError:
                    hub.send(Word.PING)
                    await hub.receive(silence_s)
                self._hub_answered.set()
        except OSError:
            log.warning("hub_detached", address=host)
        finally:
            if self._hub is hub:
                self._hub = None


def _take_over(connection: socket.socket) -> socket.socket:
    """Return a new object for the same socket, so that closing the old one does nothing."""
    taken = socket.socket(fileno=connection.detach())
    taken.setblocking(False)
    return taken
