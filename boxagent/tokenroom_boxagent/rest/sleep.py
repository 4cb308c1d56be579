"""Puts an idle machine to sleep once a neighbour can wake it, and checks the engines afterwards."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.rest.idleness import Idleness
from tokenroom_boxagent.system.suspend import SuspendClock, suspend
from tokenroom_common import lan
from tokenroom_common.backoff import Backoff
from tokenroom_common.neighbour import Neighbour
from tokenroom_protocol import messages
from tokenroom_protocol.cards import LOADED_STATES, CardState, ModelInfo, Rest
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.sleep import Sleeper, SleeperAction

log = structlog.get_logger()

_ANNOUNCEMENTS = 20  # each neighbour has to get the room's message first, and only then listens
_FLUSH_S = 0.1  # for the last report to leave
_MOST_OFFERS = 256


@dataclass(frozen=True)
class SleepOptions:
    after_s: float
    command: list[str]
    relay_hosts: list[str]


@dataclass
class Sleep:
    """Without a command the box never sleeps by itself, but its owner may still suspend it."""

    _box: Box
    _link: Link
    _neighbour: Neighbour
    _loadable: Callable[[], list[ModelInfo]]
    _command: list[str] | None = None
    _idleness: Idleness | None = None

    def __post_init__(self) -> None:
        self._clock = SuspendClock()
        self._offers: dict[str | None, messages.WakeOffer] = {}
        self._is_wanted = False
        self._announced_until = math.inf

    def take(self, message: messages.SleepMessage) -> None:
        self._neighbour.take(message)
        if message.request_id != self._box.sleep_id:
            return
        if isinstance(message, messages.WakeOffer) and len(self._offers) < _MOST_OFFERS:
            self._offers[message.sender] = message
        elif isinstance(message, messages.SleeperOrder) and message.action is SleeperAction.WAKE:
            self._is_wanted = True

    async def run(self) -> None:
        """Run until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._neighbour.run())
            await self._sleep_when_idle()

    async def _sleep_when_idle(self) -> None:
        step_s = self._box.limits.heartbeat_s
        backoff = Backoff(first_s=4 * step_s, longest_s=300 * step_s, healthy_s=1)
        not_before, obstacle = 0.0, None
        while True:
            await asyncio.sleep(step_s)
            if self._clock.has_slept():
                await self._wake_up()
            if time.monotonic() >= self._announced_until:
                self._withdraw()
            if not (self._command and self._idleness and await self._idleness.may_sleep()):
                continue
            if time.monotonic() >= not_before:
                before, obstacle = obstacle, await self._sleep(self._command, self._idleness)
                delay_s = backoff.next_delay(0 if obstacle else 1)
                not_before = time.monotonic() + delay_s if obstacle else 0
                if obstacle and obstacle != before:
                    log.info("box_stays_awake", reason=obstacle)
            self._box.stays_awake = obstacle

    async def _sleep(self, command: list[str], idleness: Idleness) -> str | None:
        """Sleep, and return after waking. Return what has kept the box from it, if that lasts."""
        box, active_at = self._box, self._box.active_at
        self._neighbour.is_falling_asleep = True
        try:
            obstacle = await self._announce()
            if obstacle or box.active_at != active_at or idleness.has_work or box.is_closed:
                self._withdraw()
                return obstacle
            box.is_asleep, self._is_wanted = True, False
            box.announce_change()
            log.info("box_sleeping", neighbours=len(self._offers))
            await asyncio.sleep(_FLUSH_S)
            start_s = box.limits.sleep_start_s
            try:
                is_over = await suspend(command, self._clock, lambda: self._is_wanted, start_s)
            except SetupError as error:
                box.notify(NoticeKind.REST, "sleep", error.message)
                box.is_asleep, self._announced_until = False, time.monotonic() + start_s
                box.note_activity()
                box.announce_change()
                return "its command to sleep has failed"
            # If the suspend may be yet to come, the neighbours must not forget us.
            self._announced_until = time.monotonic() + (0 if is_over else start_s)
            await self._wake_up()
            return None
        finally:
            self._neighbour.is_falling_asleep = False

    async def _announce(self) -> str | None:
        """Tell the room and the LAN. Return what speaks against sleeping, if anything does."""
        box, network_cards = self._box, lan.cards_that_wake()
        if not (network_cards and self._link.hearing):
            return "it cannot reach the relay" if network_cards else "it is on no LAN"
        self._withdraw()
        box.sleep_id, self._offers = secrets.token_hex(16), {}
        box.announce_change()
        reports, ready = box.report().models, {"state": CardState.READY}
        sleeper = Sleeper(
            id=box.sleep_id,
            node=box.node,
            cards=[c.model_copy(update=ready) for c in reports if c.state in LOADED_STATES],
            loadable=self._loadable(),
            paused=[card for card in reports if card.rest == Rest.PAUSED],
        )
        for role in (Role.BOXES, Role.BRIDGES):
            with contextlib.suppress(BadRequestError):  # a tiny frame_bytes
                self._link.send(messages.AnnounceSleep(to=role, sleeper=sleeper))
        for _ in range(_ANNOUNCEMENTS):
            for card in network_cards:
                lan.announce(card, sleeper.id)
            await asyncio.sleep(box.limits.sleep_announce_s / _ANNOUNCEMENTS)
        return obstacle_in(list(self._offers.values()), self._neighbour.nodes)

    def _withdraw(self) -> None:
        """Let the neighbours forget the last announcement."""
        self._announced_until = math.inf
        if sleep_id := self._box.sleep_id:
            self._box.sleep_id = None
            self._box.announce_change()
            for role in (Role.BOXES, Role.BRIDGES):
                forget = SleeperAction.FORGET
                self._link.send(messages.SleeperOrder(request_id=sleep_id, to=role, action=forget))

    async def _wake_up(self) -> None:
        box = self._box
        log.info("box_awake")
        self._link.redial()
        cards = [card for card in box.cards if card.state == CardState.READY]
        cards = [card for card in cards if not box.gives_back(card.gpu)]
        for card in cards:
            card.cool_as(CardState.COOLING)
        box.is_asleep = False
        box.announce_change()
        await asyncio.gather(*map(_check_engine, cards))
        box.note_activity()


def obstacle_in(offers: list[messages.WakeOffer], kept_here: list[str]) -> str | None:
    """Return why a box may not sleep, given its neighbours' offers and the sleepers it keeps."""
    if any(offer.is_same_machine for offer in offers):
        return "a bridge or another box runs on this machine"
    if not offers:
        return (
            "no box or hub on its LAN could wake it. If there is one, "
            f"let its firewall admit UDP port {lan.ANNOUNCE_PORT}"
        )
    if stranded := set(kept_here).difference(*(offer.keeps for offer in offers)):
        return f"no other neighbour could wake {min(stranded)!r}"
    return None


async def _check_engine(card: Card) -> None:
    """Have an engine make a token. A GPU may have lost its memory, though the process lives."""
    if not await card.probe():
        card.give_up_on_engine("The engine did not work after a suspend.")
    card.cool_as(None)
