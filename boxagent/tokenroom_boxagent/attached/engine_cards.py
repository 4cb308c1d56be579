"""Keeps one card for each model that an attached engine has loaded, or that is pinned on it."""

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

NO_FIRST_TOKEN = "The engine sent no first token in time (limit engine_start_s)."


@dataclass
class _WarmUp:
    backoff: Backoff
    task: asyncio.Task[None] | None = None
    not_before: float = 0.0


@dataclass
class EngineCards:
    """The cards of one engine. Here a `name` is the engine's, and an `alias` is the room's."""

    box: Box
    group: asyncio.TaskGroup
    engine: Engine
    gpu: str
    gpu_name: str
    by_name: dict[str, Card] = field(default_factory=dict)
    _warm_ups: dict[str, _WarmUp] = field(default_factory=dict)

    def update(
        self,
        models: list[EngineModel],
        pins: dict[str, Pin],
        faults: dict[str, str],
        leaving: set[str],
    ) -> None:
        """Match the cards to the models.

        `faults` say why a pin is not loaded. `leaving` are models of ours that have lost their pin.
        """
        loaded, before = {model.name: model for model in models}, self.by_name.copy()
        pinned = {name: pin.model for name, pin in pins.items()}
        aliases = {name: name for name in loaded if name not in pinned.values()}
        # An unpinned model of ours keeps its alias until it is unloaded.
        aliases |= {name: before[name].model for name in leaving & before.keys()} | pinned
        for name, card in before.items():
            if aliases.get(name) != card.model:
                self._remove(name)
        for name, alias in aliases.items():
            card = self.by_name.get(name) or self._add(name, alias, before.get(name))
            card.source = name if name in pins else ""
            card.options = self.box.options_for(alias, pins.get(name))
            if name in loaded:
                self._warm_up_if_due(card, loaded[name])
            elif name in faults:
                card.set_state(CardState.FAILED, faults[name])
            elif card.warm:
                card.set_state(CardState.RESTARTING, "It is being loaded again.")

    def note_reload(self, name: str) -> None:
        """Have a card warmed up again at once, because its model has just been loaded."""
        if card := self.by_name.get(name):
            self._warm_ups[name].not_before = 0
            card.set_state(CardState.RESTARTING if card.warm else CardState.LOADING)

    def mark_down(self, fault: str, *, failed: bool) -> None:
        for card in self.by_name.values():
            if failed or card.warm:
                card.set_state(CardState.FAILED if failed else CardState.RESTARTING, fault)

    def _add(self, name: str, alias: str, renamed: Card | None) -> Card:
        card = self.by_name[name] = self.box.new_card(alias, self.gpu, self.gpu_name)
        card.hosted = self.engine.hosted
        step_s = self.box.limits.heartbeat_s
        self._warm_ups[name] = _WarmUp(Backoff(first_s=step_s, longest_s=300 * step_s, healthy_s=1))
        self.box.add_card(card)
        if renamed:
            card.take_over_from(renamed)
        return card

    def _remove(self, name: str) -> None:
        if task := self._warm_ups.pop(name).task:
            task.cancel()
        self.box.remove_card(self.by_name.pop(name))

    def _warm_up_if_due(self, card: Card, model: EngineModel) -> None:
        warm_up = self._warm_ups[model.name]
        is_needed = not card.warm or card.listed_model != model
        is_running = warm_up.task is not None and not warm_up.task.done()
        if is_needed and not is_running and time.monotonic() >= warm_up.not_before:
            warm_up.task = self.group.create_task(self._warm_up(card, model, warm_up))

    async def _warm_up(self, card: Card, model: EngineModel, warm_up: _WarmUp) -> None:
        if card.closed or self.box.is_paused:  # its model is about to be unloaded, or is not ours
            return
        try:
            async with asyncio.timeout(self.box.limits.engine_start_s):
                await card.warm_up(self.engine, model, card.options.embeds)
        except (TokenroomError, TimeoutError) as error:
            if (fault := str(error) or NO_FIRST_TOKEN) != card.fault:
                log.warning("warm_up_failed", model=card.model, reason=fault)
            card.set_state(CardState.FAILED, fault)
            warm_up.not_before = time.monotonic() + warm_up.backoff.next_delay(0)
        else:
            warm_up.backoff.next_delay(1)  # a healthy second resets the backoff
            log.info("card_ready", model=card.model, gpu=card.gpu, ctx=card.engine_model.ctx)
