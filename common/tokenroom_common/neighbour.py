"""Remembers the boxes that have fallen asleep on this machine's LAN, and wakes them on request.

Boxes and bridges each run one. It listens on the LAN only while a box is announcing its sleep, and
all that it ever sends there is the magic packet for such a box.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any

import structlog
from pydantic import BaseModel, Field, ValidationError

from tokenroom_common import lan, storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol import messages
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.sleep import MOST_SLEEPERS, Sleeper, SleeperAction

log = structlog.get_logger()

FILE = "sleepers.toml"
_VERSION = 1
_MOST_AT_ONCE = 16


class _Kept(BaseModel):
    sleeper: Sleeper
    mac: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    network: str
    """The LAN on which it has announced itself, such as 192.168.1.0/24."""


class _File(BaseModel):
    box: list[_Kept] = []


class Neighbour:
    def __init__(
        self, send: Callable[[messages.Message], None], folder: Path, limits: Limits
    ) -> None:
        self.is_falling_asleep = False
        """While it is set, no other box may count on this one."""
        self._send_to_room = send
        self._path = folder / FILE
        self._limits = limits
        self._kept: dict[str, _Kept] = {}
        """By node."""
        self._packet_sent_at: dict[str, float] = {}
        self._announcements = asyncio.Queue[messages.AnnounceSleep](_MOST_AT_ONCE)
        self._has_changed = asyncio.Event()

    @property
    def nodes(self) -> list[str]:
        """The sleeping boxes that it could wake now."""
        return [node for node, kept in self._kept.items() if _card_for(kept)]

    async def run(self) -> None:
        """Serve until cancelled."""
        self._kept = await asyncio.to_thread(self._read)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._save_changes())
            group.create_task(self._take_announcements(group))
            while True:
                if self._kept:
                    self._report()
                await asyncio.sleep(self._limits.heartbeat_s)

    def take(self, message: messages.SleepMessage) -> None:
        if isinstance(message, messages.AnnounceSleep):
            with contextlib.suppress(asyncio.QueueFull):  # the box will try again later
                self._announcements.put_nowait(message)
        elif isinstance(message, messages.SleeperOrder):
            for kept in list(self._kept.values()):
                if kept.sleeper.id == message.request_id:
                    self._obey(message, kept)

    def _obey(self, order: messages.SleeperOrder, kept: _Kept) -> None:
        node, now = kept.sleeper.node, time.monotonic()
        match order.action:
            case SleeperAction.DESCRIBE:
                self._report(order.sender, kept.sleeper)
            case SleeperAction.FORGET:
                del self._kept[node]
                self._packet_sent_at.pop(node, None)
                self._has_changed.set()
                self._report()
            case SleeperAction.WAKE:
                waited_s = now - self._packet_sent_at.get(node, -math.inf)
                if waited_s >= self._limits.wake_repeat_s / 2 and (card := _card_for(kept)):
                    self._packet_sent_at[node] = now
                    lan.send_magic_packet(card, bytes.fromhex(kept.mac))

    async def _take_announcements(self, group: asyncio.TaskGroup) -> None:
        free = asyncio.Semaphore(_MOST_AT_ONCE)
        while True:
            announcement = await self._announcements.get()
            await free.acquire()
            group.create_task(self._answer(announcement)).add_done_callback(
                lambda _: free.release()
            )

    async def _answer(self, announcement: messages.AnnounceSleep) -> None:
        """Offer to wake a box, if its broadcast reaches us."""
        sleeper = announcement.sleeper
        if (heard := await _hear(sleeper.id, self._limits.sleep_announce_s)) is None:
            return
        card, source, mac = heard
        offer = messages.WakeOffer(request_id=sleeper.id, to=announcement.sender, keeps=self.nodes)
        if any(own.address.ip == source for own in lan.network_cards()):
            offer.is_same_machine = True
        elif self.is_falling_asleep or len(self._kept.keys() - {sleeper.node}) >= MOST_SLEEPERS:
            return
        else:
            network = str(card.address.network)
            self._kept[sleeper.node] = _Kept(sleeper=sleeper, mac=mac.hex(), network=network)
            self._has_changed.set()
            self._report()
        self._send(offer)

    def _report(self, to: str | None = Role.BRIDGES, described: Sleeper | None = None) -> None:
        ids = {node: self._kept[node].sleeper.id for node in self.nodes}
        self._send(messages.KeptSleepers(to=to, ids=ids, described=described))

    def _send(self, message: messages.Message) -> None:
        with contextlib.suppress(BadRequestError):  # a tiny frame_bytes
            self._send_to_room(message)

    def _read(self) -> dict[str, _Kept]:
        try:
            stored = _File.model_validate(storage.read_toml(self._path, _VERSION)).box
        except (SetupError, ValidationError):
            log.warning("sleepers_forgotten", reason=f"Cannot read {self._path}.")
            return {}
        return {kept.sleeper.node: kept for kept in stored[:MOST_SLEEPERS]}

    async def _save_changes(self) -> None:
        while True:
            await self._has_changed.wait()
            self._has_changed.clear()
            content = _File(box=list(self._kept.values())).model_dump(
                mode="json", exclude_none=True
            )
            try:
                await asyncio.to_thread(storage.write_toml, self._path, _VERSION, content)
            except SetupError as error:  # we can still wake them until we restart
                log.warning("sleepers_not_saved", reason=error.message)


def _card_for(kept: _Kept) -> lan.NetworkCard | None:
    return next((c for c in lan.network_cards() if str(c.address.network) == kept.network), None)


_Heard = tuple[lan.NetworkCard, IPv4Address, bytes]
"""Our card that got an announcement, its sender, and that one's hardware address."""


class _Listener(asyncio.DatagramProtocol):
    def __init__(self, card: lan.NetworkCard, sleep_id: str, heard: asyncio.Future[_Heard]) -> None:
        self._card, self._sleep_id, self._heard = card, sleep_id, heard

    def datagram_received(self, data: bytes, addr: tuple[str | Any, int]) -> None:
        source, mac = IPv4Address(addr[0]), lan.announced_mac(data, self._sleep_id)
        if mac and source in self._card.address.network and not self._heard.done():
            self._heard.set_result((self._card, source, mac))


async def _hear(sleep_id: str, timeout_s: float) -> _Heard | None:
    """Wait for the broadcast that announces a sleep on one of our LANs."""
    loop = asyncio.get_running_loop()
    heard: asyncio.Future[_Heard] = loop.create_future()
    with contextlib.ExitStack() as transports:
        for card in lan.network_cards():
            try:
                transport, _ = await loop.create_datagram_endpoint(
                    partial(_Listener, card, sleep_id, heard),
                    sock=lan.listen_for_announcements(card),
                )
            except OSError as error:
                log.warning("lan_not_heard", card=card.name, reason=plain_reason(error))
            else:
                transports.callback(transport.close)
        await asyncio.wait([heard], timeout=timeout_s)
    return heard.result() if heard.done() else None
