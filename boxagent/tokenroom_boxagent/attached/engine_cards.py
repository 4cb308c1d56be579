"""Keeps one card for each model that an attached engine has in memory or should have."""

import asyncio
import time
from dataclasses import dataclass, field

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import Engine, EngineModel
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import TokenroomError

log = structlog.get_logger()


@dataclass
class _WarmUp:
    backoff: Backoff
    task: asyncio.Task[None] | None = None
    not_before: float = 0.0


@dataclass
class EngineCards:
    box: Box
    group: asyncio.TaskGroup
    engine: Engine
    gpu: str
    gpu_name: str
    cards: dict[str, Card] = field(default_factory=dict)
    """By the engine's name for the model."""
    _warm_ups: dict[str, _WarmUp] = field(default_factory=dict)

    def show(
        self,
        models: list[EngineModel],
        pinned: dict[str, Pin],
        faults: dict[str, str],
        ours: set[str],
    ) -> None:
        """All by the engine's names. `faults` say why a pin is not loaded; we loaded `ours`."""
        resident = {model.name: model for model in models}
        aliases = {name: pin.model for name, pin in pinned.items()}
        names = {name: name for name in resident if name not in aliases.values()}
        # An unpinned model of ours keeps its name until it is unloaded.
        names |= {name: self.cards[name].model for name in ours & self.cards.keys()} | aliases
        before = self.cards.copy()
        for name, card in before.items():
            if names.get(name) != card.model:
                self._drop(name)
        for name, alias in names.items():
            if name not in self.cards:
                self._add(name, alias)
                if name in before:
                    self.cards[name].take_over_from(before[name])
            card = self.cards[name]
            card.source = name if name in pinned else ""
            card.options = self.box.options_for(alias, pinned.get(name))
            if name in resident:
                self._warm_up_if_due(name, resident[name])
            elif name in faults:
                card.set_state(CardState.FAILED, faults[name])
            elif card.warm:
                card.set_state(CardState.RESTARTING, "It is being loaded again.")

    def renew(self, name: str) -> None:
        """The model has just been loaded, so what its card last knew no longer holds."""
        if card := self.cards.get(name):
            self._warm_ups[name].not_before = 0
            card.set_state(CardState.RESTARTING if card.warm else CardState.LOADING)

    def mark_down(self, fault: str, *, for_good: bool) -> None:
        for card in self.cards.values():
            if for_good or card.warm:
                card.set_state(CardState.FAILED if for_good else CardState.RESTARTING, fault)

    def _add(self, name: str, alias: str) -> None:
        self.cards[name] = self.box.new_card(alias, self.gpu, self.gpu_name)
        step_s = self.box.limits.heartbeat_s
        self._warm_ups[name] = _WarmUp(Backoff(first_s=step_s, longest_s=300 * step_s, healthy_s=1))
        self.box.add_card(self.cards[name])

    def _drop(self, name: str) -> None:
        if task := self._warm_ups.pop(name).task:
            task.cancel()
        self.box.remove_card(self.cards.pop(name))

    def _warm_up_if_due(self, name: str, model: EngineModel) -> None:
        card, warm_up = self.cards[name], self._warm_ups[name]
        idle = warm_up.task is None or warm_up.task.done()
        if (
            idle
            and (not card.warm or card.listed_model != model)
            and time.monotonic() >= warm_up.not_before
        ):
            warm_up.task = self.group.create_task(self._warm_up(card, model, warm_up))

    async def _warm_up(self, card: Card, model: EngineModel, warm_up: _WarmUp) -> None:
        if card.closed:  # its model is about to be unloaded
            return
        try:
            async with asyncio.timeout(self.box.limits.engine_start_s):
                await card.warm_up(self.engine, model, card.options.embeds)
        except (TokenroomError, TimeoutError) as error:
            fault = str(error) or "No first token came in time (limit engine_start_s)."
            if fault != card.fault:
                log.warning("warm_up_failed", model=card.model, reason=fault)
            card.set_state(CardState.FAILED, fault)
            warm_up.not_before = time.monotonic() + warm_up.backoff.next_delay(0)
        else:
            warm_up.backoff.next_delay(1)
            log.info("card_ready", model=card.model, gpu=card.gpu, ctx=card.engine_model.ctx)
