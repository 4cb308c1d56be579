"""The bridge's record of a box that sleeps, or that has announced that it will."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_protocol import cards
from tokenroom_protocol.cards import BoxReport, ModelInfo, ModelState, Rest
from tokenroom_protocol.overview import AsleepBox, CardLoad
from tokenroom_protocol.sleep import Sleeper


class Promise(NamedTuple):
    """A neighbour's word that it can wake the box. Times are on `Clock.listened`."""

    sleep_id: str
    first_heard_at: float
    heard_at: float


@dataclass(eq=False)
class SleepingBox:
    sleeper: Sleeper
    confirmed_at: float
    """When the box or a neighbour last spoke of its sleep, on `Clock.listened`."""
    promises: dict[str, Promise] = field(default_factory=dict)
    """By the neighbour's address."""
    waking_since: float | None = None
    ordered_at: float = -math.inf
    """When its neighbours were last told to wake it."""
    fault: str | None = None
    """Why it did not wake. It stays until the box, or the neighbour that it lacked, is back."""
    failures: int = 0
    rests_until: float | None = None
    """Set for a while after a failure. Requests then get its fault at once, and wake nothing."""

    @property
    def node(self) -> str:
        return self.sleeper.node

    @property
    def state(self) -> Rest:
        return Rest.ASLEEP if self.waking_since is None else Rest.WAKING

    @cached_property
    def report(self) -> BoxReport:
        """What it would report if it were awake."""
        name = cards.instance_id(self.node)
        return BoxReport(instance_id=name, node=self.node, models=self.sleeper.cards)

    @cached_property
    def paused_report(self) -> BoxReport:
        """The same for its paused cards, which `report` leaves out."""
        return self.report.model_copy(update={"models": self.sleeper.paused})

    @cached_property
    def cards(self) -> list[Card]:
        """Stand-ins that show which jobs it could serve. They never get one."""
        box = Box("", self.report, heard_at=0)
        return [Card(box, report) for report in self.sleeper.cards]

    @cached_property
    def loadable(self) -> dict[str, ModelInfo]:
        return {info.model: info for info in self.sleeper.loadable}

    def has(self, model: str) -> bool:
        return model in self.loadable or any(card.model == model for card in self.sleeper.cards)

    def describe(self) -> AsleepBox:
        resting = (card.model_copy(update={"rest": self.state}) for card in self.sleeper.cards)
        loads = [CardLoad(**dict(card)) for card in (*resting, *self.sleeper.paused)]
        return AsleepBox(
            node=self.node,
            online=False,
            rest=self.state,
            cards=loads,
            neighbours=len(self.promises),
            fault=self.fault,
        )


def with_sleepers(listing: list[ModelInfo], sleeping: list[SleepingBox]) -> list[ModelInfo]:
    """Add the models and cards of sleeping boxes to a list of models."""
    wakeable = [box for box in sleeping if box.rests_until is None]
    by_name = {info.model: info for box in wakeable for info in box.sleeper.loadable}
    by_name = {name: info.model_copy(update={"asleep": True}) for name, info in by_name.items()}
    by_name |= {info.model: info for info in listing}
    states = {box.node: box.state for box in sleeping}
    for info in cards.list_models(box.report for box in sleeping):
        resting = [card.model_copy(update={"state": states[card.node]}) for card in info.cards]
        awake = by_name.get(info.model)
        if awake is not None and awake.is_loaded:
            others = [card for card in awake.cards if card.node not in states]
            by_name[info.model] = awake.model_copy(update={"cards": others + resting})
        else:
            fields: dict[str, object] = {"cards": resting, "available": 0, "asleep": True}
            if not any(box.has(info.model) for box in wakeable):
                fault = next(box.fault for box in sleeping if box.has(info.model))
                fields |= {"asleep": None, "state": ModelState.UNAVAILABLE, "reason": fault}
                fields["rest"] = Rest.ASLEEP
            by_name[info.model] = info.model_copy(update=fields)
    for info in cards.list_models(box.paused_report for box in sleeping):
        by_name.setdefault(info.model, info)
    return [by_name[name] for name in sorted(by_name)]
