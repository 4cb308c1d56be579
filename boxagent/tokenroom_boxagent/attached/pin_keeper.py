"""Keeps the pinned models loaded on one shared engine, by carrying out the planner's steps."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from tokenroom_boxagent.attached import planner
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.planner import Load, OwnedModel, Unload, Wait, WillNotFit
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import EngineSnapshot, LoadedModel, SharedEngine
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_common.hostnames import is_loopback
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError, ModelError, TokenroomError
from tokenroom_protocol.text import shorten

_OVERHEAD = 1.2  # a loaded model takes more than its file
_USUAL_CTX = 4096
_LOCKED_OUT = "Another tokenroom agent manages this engine. Pin it there, or stop that agent."
_NO_ROOM = (
    "There is no room, since {}, and only models that tokenroom loaded may go. "
    "If the engine holds more, add ?capacity=N to its --engine."
)


@dataclass
class PinKeeper:
    box: Box
    engine: SharedEngine
    spec: EngineSpec
    ownership: Ownership
    hardware: HardwareMonitor
    cards: Callable[[], list[tuple[str, Card]]]
    """Gives each card that uses the engine, after the name of its model there."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why a pinned model is not loaded."""
    _last_loaded: set[str] | None = None
    _most_loaded: int = 0
    _learned_capacity: int | None = None

    def owns(self, name: str) -> bool:
        return name in self.ownership.models

    async def resolve(self, source: str) -> str:
        """Return the engine's own name for a model that it could load."""
        known = (await self.engine.snapshot([])).sizes
        for name in (source, f"{source}:latest"):
            if name in known:
                return name
        raise BadRequestError(
            f"The engine has no model {shorten(source)!r}; fetch it with the engine's own tools. "
            f"It has: {shorten(', '.join(sorted(known)), 600) or 'none'}."
        )

    async def apply(self, pins: list[Pin], *, unload_others: bool = True) -> bool:
        """Load the pins, and unload our other models. Return whether it tried a load."""
        by_source, tried_load = {pin.source: pin for pin in pins}, False
        self.faults = {name: fault for name, fault in self.faults.items() if name in by_source}
        if not pins and not self.ownership.models:
            self.ownership.unlock()
            return False
        if not await self.ownership.lock():
            for pin in pins:
                self._note_fault(NoticeKind.PIN, pin, _LOCKED_OUT)
            return False
        for step in await self._plan(pins, None, unload_others=unload_others):
            match step:
                case Unload(name):
                    await self._unload(name)
                case Load(name):
                    tried_load = True
                    try:
                        await self._load(by_source[name], pins)
                    except TokenroomError as error:
                        self._note_fault(NoticeKind.PIN, by_source[name], error.message)
                case WillNotFit(name, why):
                    self._note_fault(NoticeKind.WILL_NOT_FIT, by_source[name], _NO_ROOM.format(why))
        return tried_load

    async def add(self, pin: Pin, others: list[Pin]) -> list[str]:
        """Load a new pin, and return the models of ours that had to go for it.

        If this raises, `apply` with the earlier pins brings back whatever was displaced.
        """
        if not await self.ownership.lock():
            raise BadRequestError(_LOCKED_OUT)
        give_up_at = time.monotonic() + self.box.limits.drain_s
        while Wait in map(type, steps := await self._plan([*others, pin], pin.source)):
            if time.monotonic() > give_up_at:
                raise BadRequestError(
                    f"{steps[0].name!r} would have to go, but still has a request running "
                    f"(limit drain_s: {self.box.limits.drain_s:g}). Try again later."
                )
            await asyncio.sleep(self.box.limits.heartbeat_s / 4)
        displaced = []
        for step in steps:
            match step:
                case Unload(name):
                    displaced.append(name)
                    await self._unload(name)
                case Load():
                    displaced += await self._load(pin, others)
                case WillNotFit(_, why):
                    self.box.notify(NoticeKind.WILL_NOT_FIT, pin.model, _NO_ROOM.format(why))
                    raise BadRequestError(f"{pin.model!r} will not fit. {_NO_ROOM.format(why)}")
        return [name for name in displaced if name != pin.source]

    async def release_all(self) -> None:
        """Unload our idle models at shutdown. What is left stays on record, for the next start."""

        async def release(name: str) -> None:
            if not await self.engine.is_busy(name):
                await self._unload(name)

        with contextlib.suppress(TimeoutError, TokenroomError):
            async with asyncio.timeout(self.box.limits.release_s):
                if self.ownership.locked and self.ownership.models:
                    await self._snapshot([])
                    releases = map(release, self.ownership.models)
                    await asyncio.gather(*releases, return_exceptions=True)
        self.ownership.unlock()

    async def _snapshot(self, pins: list[Pin]) -> EngineSnapshot:
        """Take a snapshot, and give up the models that are gone or have become another's."""
        snapshot = await self.engine.snapshot([*(p.source for p in pins), *self.ownership.models])
        self._most_loaded = max(self._most_loaded, len(snapshot.loaded))
        still_ours = {model.name for model in snapshot.loaded if not model.pinned_by_other}
        if self._last_loaded is None:  # before our start, another may have loaded it afresh
            still_ours -= {model.name for model in snapshot.loaded if self._has_changed(model)}
        self._last_loaded = {model.name for model in snapshot.loaded}
        await self.ownership.disown(*self.ownership.models.keys() - still_ours)
        return snapshot

    def _has_changed(self, model: LoadedModel) -> bool:
        owned = self.ownership.models.get(model.name, OwnedModel())
        return model.expires or owned.got_ctx not in (0, model.ctx)

    async def _plan(
        self, pins: list[Pin], new_pin: str | None, *, unload_others: bool = True
    ) -> list[planner.Step]:
        """Return the steps to take, and close the cards of the models that are to go."""
        snapshot = await self._snapshot(pins)
        for model in snapshot.loaded:
            self.faults.pop(model.name, None)
        wanted, owned = [_wanted(pin, snapshot) for pin in pins], self.ownership.models
        state = planner.PlanInput(
            wanted,
            snapshot.loaded,
            owned,
            capacity=self._capacity(snapshot),
            new_pin=new_pin,
            unload_others=unload_others,
        )
        # Only with steps to take is it worth asking the hardware, and the engine about requests.
        if steps := planner.plan(state):
            busy = {name for name in owned if await self.engine.is_busy(name)}
            free = await self._free_bytes() if snapshot.evicts_when_full else None
            busy |= {name for name, card in self.cards() if card.busy}
            steps = planner.plan(replace(state, busy=frozenset(busy), free_bytes=free))
        # No await since counting our requests, so none can start on a model that is to go.
        going = {step.name for step in steps if isinstance(step, Unload | Wait)}
        pinned = {pin.source for pin in pins}
        for name, card in self.cards():
            shown_as = CardState.RESTARTING if name in pinned else CardState.UNLOADING
            card.close_as(shown_as if name in going else None)
        return steps

    def _capacity(self, snapshot: EngineSnapshot) -> int | None:
        known = self.spec.capacity or snapshot.capacity or self._learned_capacity
        has_others = any(not self.owns(model.name) for model in snapshot.loaded)
        if known is None and snapshot.evicts_when_full and has_others:
            return self._most_loaded  # trying for more could evict another program's model
        return known

    async def _free_bytes(self) -> int | None:
        if not is_loopback(self.spec.host):
            return None
        return (await self.hardware.read()).free_bytes

    async def _unload(self, name: str) -> None:
        await self._with_timeout(self.engine.unload(name))
        await self.ownership.disown(name)
        self._last_loaded = (self._last_loaded or set()) - {name}

    async def _load(self, pin: Pin, others: list[Pin]) -> list[str]:
        """Load a pin, and return the models of ours that the engine evicted for it."""
        ours = [name for name in self.ownership.models if name != pin.source]
        theirs = (self._last_loaded or set()) - {pin.source, *ours, *(p.source for p in others)}
        await self.ownership.claim(pin.source, OwnedModel(pin.ctx or 0))  # first, in case we crash
        await self._with_timeout(self.engine.load(pin.source, pin.ctx))
        loaded = {model.name: model for model in (await self._snapshot(others)).loaded}
        if (model := loaded.get(pin.source)) is None:
            raise ModelError("The engine said that it loaded the model, but does not list it.")
        await self.ownership.claim(pin.source, OwnedModel(pin.ctx or 0, model.ctx))
        self.faults.pop(pin.source, None)
        for name, card in self.cards():
            if name == pin.source:
                card.close_as(None)
        has_gpu = is_loopback(self.spec.host) and bool(self.hardware.latest.gpus)
        if model.on_gpu is not None and model.on_gpu < 1 and (model.on_gpu or has_gpu):
            why = f"Only {model.on_gpu:.0%} of it is on the GPU, so it will be slow."
            self.box.notify(NoticeKind.SPILL, pin.model, why)
        for name in sorted(theirs - loaded.keys()):
            why = f"Another program's {name!r} left the engine while this was loading."
            self.box.notify(NoticeKind.SWAP, pin.model, why)
        if evicted := [name for name in ours if not self.owns(name)]:
            self._learned_capacity = len(loaded)  # or two pins would evict each other for ever
        return evicted

    async def _with_timeout(self, work: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self.box.limits.engine_start_s):
                await work
        except TimeoutError:
            raise ModelError("The engine took too long (limit engine_start_s).") from None

    def _note_fault(self, kind: NoticeKind, pin: Pin, fault: str) -> None:
        if pin.source not in self.faults:
            self.box.notify(kind, pin.model, fault)
        self.faults[pin.source] = fault


def _wanted(pin: Pin, snapshot: EngineSnapshot) -> planner.WantedModel:
    weights = int(snapshot.sizes.get(pin.source, 0) * _OVERHEAD)
    kv_cache = snapshot.kv_bytes.get(pin.source, 0) * (pin.ctx or _USUAL_CTX)
    return planner.WantedModel(pin.source, pin.ctx, weights + kv_cache)
