"""Carries out the planner's steps on one shared engine. With no pin there, it does nothing."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tokenroom_boxagent.attached import planner
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.planner import (
    Load,
    OwnedModel,
    PlanInput,
    Unload,
    Wait,
    WantedModel,
    WillNotFit,
)
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import EngineSnapshot, LoadedModel, SharedEngine
from tokenroom_boxagent.hardware.monitor import HardwareMonitor, free_memory
from tokenroom_common.hostnames import is_loopback
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError, ModelError, TokenroomError
from tokenroom_protocol.text import shorten

_OVERHEAD = 1.2  # a loaded model takes more than its file
_USUAL_CTX = 4096
_LOCKED_OUT = "Another tokenroom agent manages this engine. Pin it there, or stop that agent."


class PinKeeper:
    def __init__(
        self,
        box: Box,
        engine: SharedEngine,
        spec: EngineSpec,
        ownership: Ownership,
        sensors: HardwareMonitor,
        cards: dict[str, Card],
    ) -> None:
        self.faults: dict[str, str] = {}
        """Why a pinned model is not resident."""
        self._box = box
        self._engine = engine
        self._spec = spec
        self._ownership = ownership
        self._sensors = sensors
        self._cards = cards
        self._most_seen = 0
        self._seen: set[str] | None = None
        self._found_capacity: int | None = None

    async def resolve(self, source: str) -> str:
        known = (await self._engine.snapshot([])).sizes
        for name in (source, f"{source}:latest"):
            if name in known:
                return name
        raise BadRequestError(
            f"The engine has no model {shorten(source)!r}; fetch it with the engine's own tools. "
            f"It has: {shorten(', '.join(sorted(known)), 600) or 'none'}."
        )

    async def keep(self, pins: list[Pin]) -> bool:
        """One round of keeping the pins loaded. True if it had to load something."""
        self.faults = {
            pin.source: self.faults[pin.source] for pin in pins if pin.source in self.faults
        }
        if not pins and not self._ownership.models:
            self._ownership.unlock()
            return False
        if not await self._ownership.lock():
            for pin in pins:
                self._blame(NoticeKind.PIN, pin, _LOCKED_OUT)
            return False
        by_source, loaded = {pin.source: pin for pin in pins}, False
        for step in await self._plan(pins, None):
            match step:
                case Unload(name):
                    await self._unload(name)
                case Load(name):
                    loaded = True
                    try:
                        await self._load(by_source[name], pins)
                    except TokenroomError as error:
                        self._blame(NoticeKind.PIN, by_source[name], error.message)
                case WillNotFit(name, reason):
                    self._blame(NoticeKind.WILL_NOT_FIT, by_source[name], _no_room(reason))
        return loaded

    async def admit(self, pin: Pin, others: list[Pin]) -> list[str]:
        """Loads a new pin. Returns the models of ours that had to go for it.

        If this raises, `keep` with the earlier pins brings back whatever was displaced.
        """
        if not await self._ownership.lock():
            raise BadRequestError(_LOCKED_OUT)
        give_up_at = time.monotonic() + self._box.limits.drain_s
        while True:
            steps = await self._plan([*others, pin], pin)
            if not any(isinstance(step, Wait) for step in steps):
                break
            if time.monotonic() > give_up_at:
                raise BadRequestError(
                    f"{steps[0].name!r} would have to go, but still has a request running "
                    f"(limit drain_s: {self._box.limits.drain_s:g}). Try again later."
                )
            await asyncio.sleep(self._box.limits.heartbeat_s / 4)
        displaced = []
        for step in steps:
            match step:
                case Unload(name):
                    displaced.append(name)
                    await self._unload(name)
                case Load():
                    displaced += await self._load(pin, others)
                case WillNotFit(_, reason):
                    self._box.notify(NoticeKind.WILL_NOT_FIT, pin.model, _no_room(reason))
                    raise BadRequestError(f"{pin.model!r} will not fit. {_no_room(reason)}")
        return [name for name in displaced if name != pin.source]

    def owns(self, name: str) -> bool:
        return name in self._ownership.models

    async def release_all(self) -> None:
        """What this does not finish in time stays on record, for the next start."""

        async def release(name: str) -> None:
            if not await self._engine.is_busy(name):
                await self._unload(name)

        with contextlib.suppress(TimeoutError, TokenroomError):
            async with asyncio.timeout(self._box.limits.release_s):
                if self._ownership.locked and self._ownership.models:
                    await self._snapshot([])
                    await asyncio.gather(
                        *map(release, self._ownership.models), return_exceptions=True
                    )
        self._ownership.unlock()

    async def _snapshot(self, wanted: list[str]) -> EngineSnapshot:
        snapshot = await self._engine.snapshot([*wanted, *self._ownership.models])
        self._most_seen = max(self._most_seen, len(snapshot.loaded))
        # Gone, or pinned by the server's operator: whoever has it from now on, it is not we.
        still_ours = {resident.name for resident in snapshot.loaded if not resident.pinned_by_other}
        if self._seen is None:  # while we were away, another may have loaded it afresh
            still_ours -= {r.name for r in snapshot.loaded if self._has_changed(r)}
        self._seen = {resident.name for resident in snapshot.loaded}
        await self._ownership.disown(*self._ownership.models.keys() - still_ours)
        return snapshot

    def _has_changed(self, resident: LoadedModel) -> bool:
        owned = self._ownership.models.get(resident.name, OwnedModel())
        return resident.expires or owned.got_ctx not in (0, resident.ctx)

    async def _plan(self, pins: list[Pin], newcomer: Pin | None) -> list[planner.Step]:
        snapshot = await self._snapshot([pin.source for pin in pins])
        for resident in snapshot.loaded:
            self.faults.pop(resident.name, None)
        facts = PlanInput(
            wanted=[_wanted(pin, snapshot) for pin in pins],
            loaded=snapshot.loaded,
            owned=self._ownership.models,
            capacity=self._capacity(snapshot),
            newcomer=newcomer.source if newcomer else None,
        )
        steps = planner.plan(facts)
        if steps:  # only now is it worth asking the hardware, and the engine about its requests
            busy = {name for name in facts.owned if await self._engine.is_busy(name)}
            free = await self._free_bytes() if snapshot.evicts_unasked else None
            busy |= {name for name, card in self._cards.items() if card.busy}
            steps = planner.plan(replace(facts, busy=frozenset(busy), free_bytes=free))
        # No await since counting our requests, so none can start on a model that is to go.
        going = {step.name for step in steps if isinstance(step, Unload | Wait)}
        pinned = {pin.source for pin in pins}
        for name, card in self._cards.items():
            state = CardState.RESTARTING if name in pinned else CardState.UNLOADING
            card.close_as(state if name in going else None)
        return steps

    def _capacity(self, snapshot: EngineSnapshot) -> int | None:
        known = self._spec.capacity or snapshot.capacity or self._found_capacity
        has_strangers = any(not self.owns(resident.name) for resident in snapshot.loaded)
        if known is None and snapshot.evicts_unasked and has_strangers:
            return self._most_seen  # we will not find the limit out at someone else's cost
        return known

    async def _free_bytes(self) -> int | None:
        if not is_loopback(self._spec.host):
            return None
        hardware = await self._sensors.read()
        return free_memory(hardware.gpus or [hardware.cpu])

    async def _unload(self, name: str) -> None:
        await self._bounded(lambda: self._engine.unload(name))
        await self._ownership.disown(name)
        self._seen = (self._seen or set()) - {name}

    async def _load(self, pin: Pin, others: list[Pin]) -> list[str]:
        """Returns the models of ours that the engine pushed out unasked."""
        before = [name for name in self._ownership.models if name != pin.source]
        theirs = {name for name in self._seen or () if name != pin.source and name not in before}
        theirs -= {other.source for other in others}
        await self._ownership.claim(pin.source, OwnedModel(pin.ctx or 0))  # first, in case we crash
        await self._bounded(lambda: self._engine.load(pin.source, pin.ctx))
        snapshot = await self._snapshot([other.source for other in others])
        resident = next((r for r in snapshot.loaded if r.name == pin.source), None)
        if resident is None:
            raise ModelError("The engine said that it loaded the model, but does not list it.")
        await self._ownership.claim(pin.source, OwnedModel(pin.ctx or 0, resident.ctx))
        self.faults.pop(pin.source, None)
        if card := self._cards.get(pin.source):
            card.close_as(None)
        has_gpu = is_loopback(self._spec.host) and bool(self._sensors.latest.gpus)
        if resident.on_gpu is not None and resident.on_gpu < 1 and (resident.on_gpu or has_gpu):
            why = f"Only {resident.on_gpu:.0%} of it is on the GPU, so it will be slow."
            self._box.notify(NoticeKind.SPILL, pin.model, why)
        for name in sorted(theirs - {r.name for r in snapshot.loaded}):
            why = f"Another program's {name!r} left the engine while this was loading."
            self._box.notify(NoticeKind.SWAP, pin.model, why)
        if pushed_out := [name for name in before if not self.owns(name)]:
            self._found_capacity = len(snapshot.loaded)  # or two pins would take turns for ever
        return pushed_out

    async def _bounded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(self._box.limits.engine_start_s):
                await work()
        except TimeoutError:
            raise ModelError("The engine took too long (limit engine_start_s).") from None

    def _blame(self, kind: NoticeKind, pin: Pin, fault: str) -> None:
        if pin.source not in self.faults:
            self._box.notify(kind, pin.model, fault)
        self.faults[pin.source] = fault


def _wanted(pin: Pin, snapshot: EngineSnapshot) -> WantedModel:
    cache_bytes = snapshot.kv_bytes.get(pin.source, 0) * (pin.ctx or _USUAL_CTX)
    return WantedModel(
        pin.source, pin.ctx, int(snapshot.sizes.get(pin.source, 0) * _OVERHEAD) + cache_bytes
    )


def _no_room(reason: str) -> str:
    return (
        f"There is no room, since {reason}, and only models that tokenroom loaded may go. "
        "If the engine holds more, add ?capacity=N to its --engine."
    )
