"""Joins relays into the same rooms through NATS.

NATS delivers at most once. Whenever frames may have been lost, the relay closes its connections,
and the peers' own resending does the rest.
"""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import structlog

from tokenroom_common.delays import Delays
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import KIB
from tokenroom_relay.members.address_owners import SHARED
from tokenroom_relay.room import Room
from tokenroom_relay.rooms import Rooms

log = structlog.get_logger()

_BEAT_SUBJECT = "tokenroom.relays"
_PIECE_BYTES = 512 * KIB
_MORE, _FRAME, _CLAIM, _MEMBERS_CLAIM, _DISPUTE = b"m", b"f", b"c", b"o", b"d"
_MEMBER_LISTS = b"members"
"""Takes the place of a room's key: all relays listen to it, also those without peers."""
_BEATS_PER_HEARTBEAT = 4
_LEAST_PATIENCE, _MOST_PATIENCE = 0.75, 2  # in heartbeats
_WAIT_STEPS = 4


@dataclass
class _OtherRelay:
    beat: int
    """The number of its last heartbeat. A gap shows that messages were lost."""
    heard_at: float
    partial: dict[bytes, bytearray] = field(default_factory=dict)


class NatsMesh:
    def __init__(self, rooms: Rooms, urls: Sequence[str]) -> None:
        try:
            import nats.aio.client
        except ImportError:
            raise SetupError("--nats needs an extra: pip install '.[nats]' in the clone.") from None
        logging.getLogger("nats").setLevel(logging.CRITICAL)
        self._nats = nats
        self._rooms = rooms
        self._limits = rooms.limits
        self._urls = urls
        self._id = rooms.relay_id.encode()
        self._others: dict[bytes, _OtherRelay] = {}
        self._outbox: deque[tuple[bytes, bytes, bytes]] = deque()
        self._outbox_bytes = 0
        self._has_output = asyncio.Event()
        self._subscriptions: dict[bytes, Any] = {}
        self._broken = asyncio.Event()
        self._broken.set()
        self._beats = itertools.count()
        self._client: Any = None
        self._delays = Delays()
        self._carried_bytes = self._carried_before = 0
        """Sent and received so far, and up to the last ping."""

    @property
    def is_connected(self) -> bool:
        return not self._broken.is_set()

    def other_relay_ids(self) -> list[str]:
        return [name.decode() for name in self._others if re.fullmatch(rb"[\w-]{1,64}", name)]

    def forward(self, room: bytes, data: bytes) -> None:
        self._queue(room, _FRAME, data)

    def claim(self, room: bytes, address: str | None, owner: str = SHARED) -> None:
        """Subscribe to a room, and tell the other relays that this address is connected here."""
        if address and owner != SHARED:
            self._queue(room, _MEMBERS_CLAIM, f"{owner} {address}".encode())
        else:
            self._queue(room, _CLAIM, (address or "").encode())

    def dispute(self, room: bytes, address: str, owner: str) -> None:
        """Tell the other relays that an address is not the owner's who has just claimed it."""
        self._queue(room, _DISPUTE, f"{owner} {address}".encode())

    def share_members(self, data: bytes) -> None:
        self._queue(_MEMBER_LISTS, _FRAME, data)

    def _queue(self, room: bytes, kind: bytes, data: bytes) -> None:
        if not self._broken.is_set():
            self._outbox.append((room, kind, data))
            self._outbox_bytes += len(data)
            self._has_output.set()
            if self._outbox_bytes > self._limits.backlog_bytes:
                self._broken.set()

    async def run(self) -> None:
        """Stay joined until cancelled, trying the addresses in turn."""
        has_warned = False
        for url in itertools.cycle(self._urls):
            client = self._nats.aio.client.Client()
            try:
                async with asyncio.timeout(self._limits.heartbeat_s):
                    await self._connect(client, url)
                has_warned = False
                await self._use_connection(client)
            except (self._nats.errors.Error, OSError, ValueError) as error:
                if not has_warned:  # not its text: the address may hold a password
                    log.warning("nats_unreachable", reason=type(error).__name__)
                has_warned = True
                await asyncio.sleep(self._limits.heartbeat_s / 10)
            finally:
                self._broken.set()
                with contextlib.suppress(Exception):
                    async with asyncio.timeout(self._limits.heartbeat_s / 10):
                        await client.close()

    async def _connect(self, client: Any, url: str) -> None:
        async def mark_broken(*_: object) -> None:
            if client is self._client:
                self._broken.set()

        self._client = client
        await client.connect(
            url,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            flush_timeout=_MOST_PATIENCE * self._limits.heartbeat_s,  # or `publish` waits for ever
            error_cb=mark_broken,
            closed_cb=mark_broken,
            no_echo=True,
        )

    async def _use_connection(self, client: Any) -> None:
        self._outbox.clear()
        self._outbox_bytes, self._subscriptions = 0, {}
        self._broken.clear()
        await client.subscribe(_BEAT_SUBJECT, cb=self._receive_beat)
        await self._subscribe(client, _MEMBER_LISTS)
        log.info("nats_connected")
        next(self._beats)  # the gap tells the others that we were away
        self._rooms.resynchronise()
        jobs = (self._write(client), self._send_beats(client), self._broken.wait())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            # The library swallows a cancel that comes while it waits for a frozen server.
            self._broken.set()
            self._has_output.set()
            self._outbox.clear()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _write(self, client: Any) -> None:
        piece_bytes = min(_PIECE_BYTES, client.max_payload - len(self._id) - 2)
        while self.is_connected:
            await self._has_output.wait()
            self._has_output.clear()
            while self._outbox:
                room, kind, data = self._outbox.popleft()
                self._outbox_bytes -= len(data)
                self._carried_bytes += len(data)
                if room not in self._subscriptions:
                    await self._subscribe(client, room)
                for start in range(0, len(data), piece_bytes):
                    if not self.is_connected:
                        return
                    mark = kind if start + piece_bytes >= len(data) else _MORE
                    piece = data[start : start + piece_bytes]
                    await client.publish(_subject(room), self._id + b" " + mark + piece)

    async def _subscribe(self, client: Any, room: bytes) -> None:
        async def receive(message: Any) -> None:
            sender, _, body = message.data.partition(b" ")
            self._receive(room, sender, body[:1], body[1:])

        self._subscriptions[room] = await client.subscribe(
            _subject(room), cb=receive, pending_bytes_limit=self._limits.backlog_bytes
        )

    def _receive(self, key: bytes, sender: bytes, mark: bytes, piece: bytes) -> None:
        other = self._others.setdefault(sender, _OtherRelay(-1, time.monotonic()))
        data = other.partial.pop(key, bytearray())
        data += piece
        self._carried_bytes += len(piece)
        if len(data) > self._limits.frame_bytes:
            return
        if mark == _MORE:
            other.partial[key] = data
        elif key == _MEMBER_LISTS:
            self._rooms.on_members_shared(sender.decode(errors="replace"), bytes(data))
        elif room := self._rooms.by_key.get(key):
            _take_for_room(room, mark, bytes(data))

    async def _send_beats(self, client: Any) -> None:
        limits = self._limits
        while self.is_connected:
            await client.publish(_BEAT_SUBJECT, b"%s %d" % (self._id, next(self._beats)))
            await self._ping(client)
            for room in self._subscriptions.keys() - {*self._rooms.by_key, _MEMBER_LISTS}:
                await self._subscriptions.pop(room).unsubscribe()
            since = time.monotonic() - limits.resume_s
            self._others = {n: s for n, s in self._others.items() if s.heard_at > since}
            await asyncio.sleep(limits.heartbeat_s / _BEATS_PER_HEARTBEAT)

    async def _ping(self, client: Any) -> None:
        """Raise TimeoutError if the server is frozen. With a spare one, that is decided sooner."""
        since, heartbeat_s = time.monotonic(), self._limits.heartbeat_s
        most_s = _MOST_PATIENCE * heartbeat_s
        least_s = _LEAST_PATIENCE * heartbeat_s if len(self._urls) > 1 else most_s
        step_s = self._delays.patience_s(since, least_s, most_s) / _WAIT_STEPS
        carried_before, steps = self._carried_before, 0
        self._carried_before = self._carried_bytes
        answer = asyncio.create_task(client.flush(timeout=most_s))
        try:
            # In steps, so that a pause of this process does not count against the server.
            while not (await asyncio.wait([answer], timeout=step_s))[0]:
                steps += 1
                is_behind_large_frames = self._carried_bytes - carried_before >= _PIECE_BYTES
                if steps >= _WAIT_STEPS and not is_behind_large_frames:
                    raise TimeoutError
            answer.result()
        finally:
            answer.cancel()
        self._delays.add(time.monotonic() - since, since)

    async def _receive_beat(self, message: Any) -> None:
        sender, _, number = message.data.partition(b" ")
        if not number.isdigit():
            return
        other = self._others.setdefault(sender, _OtherRelay(-1, 0))
        if int(number) <= other.beat:  # a server that was frozen has passed it on late
            return
        missed = other.beat >= 0 and int(number) != other.beat + 1
        other.beat, other.heard_at = int(number), time.monotonic()
        if missed:
            other.partial.clear()
            self._rooms.resynchronise()


def _take_for_room(room: Room, mark: bytes, data: bytes) -> None:
    if mark == _FRAME:
        room.deliver_forwarded(data)
    elif mark == _CLAIM and data:
        room.take_claim(data.decode(errors="replace"), SHARED)
    elif mark in (_MEMBERS_CLAIM, _DISPUTE):
        owner, _, address = data.decode(errors="replace").partition(" ")
        (room.take_claim if mark == _MEMBERS_CLAIM else room.take_dispute)(address, owner)


def _subject(room: bytes) -> str:
    return "tokenroom.room." + hashlib.sha256(b"subject" + room).hexdigest()
