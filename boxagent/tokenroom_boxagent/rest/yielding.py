"""Watches a box's GPUs, and leaves each to another program while that really uses it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.hardware.gpu_meter import GpuMeter
from tokenroom_boxagent.hardware.other_use import OtherUse, OtherUseReader, OwnUse
from tokenroom_boxagent.managed.device_group import CardLayout
from tokenroom_boxagent.rest.yield_check import refusal
from tokenroom_boxagent.rest.yield_rule import YieldState, decide
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind

log = structlog.get_logger()

_FAILURES_BEFORE_NOTICE = 10
_ECHO_READINGS = 2  # a driver's load still shows work that ended up to this long ago


@dataclass
class _Watched:
    meter: GpuMeter
    reader: OtherUseReader
    gpu: str | None = None
    """Its number among the cards, which for some GPUs only the engine's build decides."""
    state: YieldState = field(default_factory=YieldState)
    reading: asyncio.Task[OtherUse | None] | None = None
    failures: int = 0
    worked_at: float = -math.inf
    pins: frozenset[Card] = frozenset()
    pins_bytes: int = 0
    """What `pins` held when they last ran."""


class Yielding:
    def __init__(
        self, box: Box, meters: Sequence[GpuMeter], layout: Callable[[], CardLayout]
    ) -> None:
        self._box, self._layout = box, layout
        self._watched = [_Watched(meter, OtherUseReader(meter)) for meter in meters]
        self._read_at = time.monotonic()
        self._unwatched: set[str] = set()

    async def look_first(self) -> None:
        """Before any engine starts, find out whether a game runs. A quiet card costs no wait."""
        limits = self._box.limits
        give_up_at = time.monotonic() + 2 * limits.yield_after_s
        self._read_at = time.monotonic() - limits.heartbeat_s
        await self._read_all()
        while time.monotonic() < give_up_at and any(
            watched.state.use_s and not watched.state.reason for watched in self._watched
        ):
            await asyncio.sleep(limits.heartbeat_s)
            await self._read_all()

    def take_cards(self) -> None:
        """Once the cards are known, yield those in use. Raise if none can be watched."""
        self._apply()
        if self._unwatched and not any(watched.gpu for watched in self._watched):
            raise refusal("the driver's readings cannot be matched to the engine's cards")

    async def run(self) -> None:
        """Run until cancelled."""
        while True:
            await asyncio.sleep(self._box.limits.heartbeat_s)
            await self._read_all()
            self._apply()

    async def _read_all(self) -> None:
        limits, now = self._box.limits, time.monotonic()
        # After a stall or a suspend, one reading must not stand for all that time.
        elapsed_s, self._read_at = min(now - self._read_at, 2 * limits.heartbeat_s), now
        readings = {}
        for watched in self._watched:
            # A driver that hangs keeps its one thread, and holds up the other cards only once.
            if watched.reading is None or watched.reading.done():
                own = self._own_use(watched)
                watched.reading = asyncio.create_task(run_in_thread(_read, watched.reader, own))
                readings[watched.reading] = own
        if readings:
            await asyncio.wait(readings, timeout=limits.list_timeout_s / 2)
        for watched in self._watched:
            task, use, has_failed = watched.reading, None, True
            if task in readings and task.done():
                use, has_failed = task.result(), watched.reader.has_failed
                self._note_pins(watched, use, readings[task])
            self._note_failure(watched, has_failed=has_failed)
            watched.state = decide(watched.state, use, elapsed_s, watched.pins_bytes, limits)

    def _cards_on(self, watched: _Watched) -> list[Card]:
        return [card for card in self._box.cards if watched.gpu in card.gpu.split(",")]

    def _own_use(self, watched: _Watched) -> OwnUse:
        box, now = self._box, time.monotonic()
        cards = [c for c in self._cards_on(watched) if c.in_flight or not box.gives_back(c.gpu)]
        is_loading = any(c.state in (CardState.LOADING, CardState.RESTARTING) for c in cards)
        if is_loading or any(card.busy for card in cards):
            watched.worked_at = now
        if is_loading:
            return OwnUse.LOADING
        # `active_at` shows the requests that began and ended between two readings.
        worked_at = max(watched.worked_at, box.active_at) if cards else watched.worked_at
        if now - worked_at <= _ECHO_READINGS * box.limits.heartbeat_s:
            return OwnUse.WORKING
        return OwnUse.IDLE if cards else OwnUse.ABSENT

    def _note_pins(self, watched: _Watched, use: OtherUse | None, own: OwnUse) -> None:
        pins = frozenset(card for card in self._cards_on(watched) if card.unpinned_mib is None)
        if pins != watched.pins:
            watched.pins, watched.pins_bytes = pins, 0
        all_run = all(card.warm and not self._box.gives_back(card.gpu) for card in pins)
        if pins and all_run and own is not OwnUse.LOADING and use and use.own_bytes:
            watched.pins_bytes = use.own_bytes

    def _note_failure(self, watched: _Watched, *, has_failed: bool) -> None:
        watched.failures = watched.failures + 1 if has_failed else 0
        if watched.failures == _FAILURES_BEFORE_NOTICE:
            why = f"The driver of the {watched.meter.name} has stopped reporting its use."
            self._notify(f"{why} Until it does again, the card neither yields nor returns.")

    def _apply(self) -> None:
        box, layout = self._box, self._layout()
        cards = [card for card in layout.preferred if card.kind != "cpu"]
        for watched in self._watched:
            found = watched.meter.find_among(cards + layout.unusable)
            watched.gpu = found.id if found else watched.gpu  # the driver may be failing
        for gpu in {card.id for card in cards} - {w.gpu for w in self._watched} - self._unwatched:
            self._unwatched.add(gpu)
            self._notify(f"Card {gpu} has no readings, and never yields. Use `tokenroom pause`.")
        yielded = {w.gpu: w.state.reason for w in self._watched if w.gpu and w.state.reason}
        if yielded == box.yielded:
            return
        for gpu in yielded.keys() - box.yielded.keys():
            log.info("gpu_yielded", gpu=gpu, reason=yielded[gpu])
        for gpu in box.yielded.keys() - yielded.keys():
            log.info("gpu_taken_back", gpu=gpu)
        box.yielded = yielded
        box.announce_change()

    def _notify(self, message: str) -> None:
        self._box.notify(NoticeKind.REST, "--yield-gpu", message)


def _read(reader: OtherUseReader, own: OwnUse) -> OtherUse | None:
    had_failed = reader.has_failed
    try:
        return reader.read(own)
    except Exception:  # a surprise from a driver must not end the box
        if not had_failed:
            log.exception("gpu_reading_failed")
        reader.has_failed = True
        return None
