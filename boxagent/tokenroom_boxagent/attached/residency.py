"""Gathers the pins on one shared engine, whether they are direct or go through LiteLLM."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import structlog

from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.pin_keeper import PinKeeper
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import Location, SharedEngine
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.lmstudio import LMStudio
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.errors import TokenroomError

log = structlog.get_logger()


class PinHolder(Protocol):
    """An attached engine whose pins and cards may stand for models on a shared engine."""

    @property
    def pins(self) -> list[Pin]: ...

    @property
    def cards(self) -> dict[str, Card]: ...

    @property
    def knows_locations(self) -> bool: ...

    def locate(self, name: str) -> Location | None: ...


class Residency:
    """There is one for each engine's address. Creating it reads the disk, so use a thread."""

    def __init__(
        self, box: Box, spec: EngineSpec, hardware: HardwareMonitor, state_folder: Path
    ) -> None:
        self.spec = spec
        self.ownership = Ownership(state_folder, spec.address)
        self.holders: list[PinHolder] = []
        self.keeper: PinKeeper | None = None
        """Set once the engine is known to load models."""
        self.has_answered = False
        """Whether an --engine at this address has been recognised."""
        self.changing = asyncio.Lock()
        """Hold it to `add` or `apply`."""
        self._box = box
        self._hardware = hardware

    @property
    def studio(self) -> LMStudio | None:
        engine = self.keeper and self.keeper.engine
        return engine if isinstance(engine, LMStudio) else None

    @property
    def may_be_studio(self) -> bool:
        return self.studio is not None or (not self.has_answered and self.spec.may_be("lmstudio"))

    def manage(self, engine: SharedEngine) -> None:
        self.keeper = PinKeeper(
            self._box, engine, self.spec, self.ownership, self._hardware, self._cards
        )

    async def run_behind_litellm(self) -> None:
        """Keep the pins on an LM Studio that a LiteLLM's settings name, until cancelled."""
        async with self.spec.endpoint(self._box.limits) as endpoint:
            self.manage(LMStudio(endpoint, ENGINE_KINDS["lmstudio"]))
            try:
                await self.keep_pins()
            finally:
                await self.release_all()

    def pins_of(self, *models: str) -> list[Pin]:
        """Return the saved pins that stand for any of these models of the engine."""
        return [pin for model, pin in self._pins() if model in models]

    async def add(self, model: str, pin: Pin, replaced: Collection[Pin]) -> list[Pin]:
        """Load a new pin's model, and return the saved pins whose models had to go for it."""
        assert self.keeper is not None
        staying = [(name, other) for name, other in self._pins() if other not in replaced]
        wanted = _one_pin_per_model([*staying, (model, pin)])
        new = wanted.pop(model).model_copy(update={"model": pin.model})
        return self.pins_of(*await self.keeper.add(new, list(wanted.values())))

    async def apply(self) -> bool:
        """Load the pins, and unload our other models. Return whether it tried a load."""
        if self.keeper is None:
            return False
        if self._box.is_paused:
            return await self.keeper.apply([])
        # After a crash, a model of ours may belong to a route that LiteLLM has yet to describe.
        is_complete = all(holder.knows_locations or not holder.pins for holder in self.holders)
        pins = list(_one_pin_per_model(self._pins()).values())
        return await self.keeper.apply(pins, unload_others=is_complete)

    async def release_all(self) -> None:
        if self.keeper is not None:
            await self.keeper.release_all()

    async def keep_pins(self) -> None:
        """Keep the pins loaded. Back off after each load: another program may be undoing it."""
        step_s = self._box.limits.heartbeat_s
        backoff = Backoff(first_s=2 * step_s, longest_s=60 * step_s, healthy_s=120 * step_s)
        loaded_at = time.monotonic()
        while True:
            pause_s, was_paused = step_s, self._box.is_paused
            try:
                async with self.changing:
                    if await self.apply():
                        pause_s = backoff.next_delay(time.monotonic() - loaded_at)
                        loaded_at = time.monotonic()
            except TokenroomError:
                pass  # the attachment reports an engine that is down
            except Exception:
                log.exception("engine_failed")
                pause_s = backoff.next_delay(0)
            await self._wait_for_change_of_pause(pause_s, was_paused=was_paused)

    async def _wait_for_change_of_pause(self, timeout_s: float, *, was_paused: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._box.until(lambda: self._box.is_paused != was_paused)

    def _pins(self) -> list[tuple[str, Pin]]:
        return [
            (model, pin)
            for holder in self.holders
            for pin in holder.pins
            if (model := self._model_at(holder.locate(pin.source)))
        ]

    def _cards(self) -> list[tuple[str, Card]]:
        return [
            (model, card)
            for holder in self.holders
            for name, card in holder.cards.items()
            if (model := self._model_at(holder.locate(name)))
        ]

    def _model_at(self, location: Location | None) -> str:
        """Return the engine's name for a model, or "" if it is not on this engine."""
        return location.model if location and location.address == self.spec.address else ""


def _one_pin_per_model(pins: list[tuple[str, Pin]]) -> dict[str, Pin]:
    """Make the model each pin's source. Of several pins on it, the largest context wins."""
    by_context = sorted(pins, key=lambda entry: entry[1].ctx or 0)
    largest = dict(by_context)
    return {model: largest[model].model_copy(update={"source": model}) for model, _ in pins}
