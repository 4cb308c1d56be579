"""What is wrong with the cluster, judged by how it looked before. No I/O."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenroom_protocol.cards import CardState
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import BoxLoad, CardLoad
from tokenroom_protocol.text import shorten

_ON_PURPOSE = (CardState.DRAINING, CardState.UNLOADING)
_STARTING = (CardState.LOADING, CardState.RESTARTING)

_CardKey = tuple[str, str]
"""A card and its model."""


class Problem(NamedTuple):
    kind: Literal["cluster", "box", "model", "card"]
    node: str = ""
    gpu: str = ""
    model: str = ""


UNREACHABLE = Problem("cluster")


@dataclass
class _Box:
    cards: dict[_CardKey, CardLoad] = field(default_factory=dict)
    """Empty while it is away."""
    expected: set[_CardKey] = field(default_factory=set)
    """What has served or failed to start, and was not taken out of service on purpose."""
    online: bool = True
    drained: bool = False
    back_at: float | None = None
    """Set from its return until its cards have started."""

    def serves(self, card_key: _CardKey) -> bool:
        return card_key in self.cards and self.cards[card_key].state == CardState.READY


class ProblemTracker:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._boxes: dict[str, _Box] = {}

    def lose_sight(self) -> None:
        """Any box may have restarted by the next look."""
        for box in self._boxes.values():
            box.online = False

    def find(self, seen: list[BoxLoad], told: Container[Problem], now: float) -> dict[Problem, str]:
        """Each fault with its sentence. Those in `told` last until all that they broke is back."""
        self._follow(seen, told, now)
        faults: dict[Problem, str] = {}
        wanted, served, served_for_good = set(), set(), set()
        for node, box in self._boxes.items():
            gone = Problem("box", node)
            is_away = not box.online or (box.back_at is not None and gone in told)
            if is_away:
                faults[gone] = f"The box {_quoted(node)} is gone."
            for card_key in box.expected:
                gpu, model = card_key
                wanted.add(model)
                if box.serves(card_key):
                    served.add(model)
                    served_for_good |= set() if is_away else {model}
                card = Problem("card", node, gpu, model)
                trouble = _trouble(box.cards.get(card_key))
                if (is_away and card in told) or (trouble and not is_away):
                    faults[card] = f"{_card_name(card)} {trouble or 'is away'}."
        for model in wanted:
            lacking = Problem("model", model=model)
            if model not in (served_for_good if lacking in told else served):
                faults[lacking] = f"The model {_quoted(model)} is unavailable."
        return faults

    def ending(self, fault: Problem) -> str:
        """The sentence for a fault that is over."""
        if fault.kind == "cluster":
            return "The cluster answers again."
        if fault.kind == "box":
            return f"The box {_quoted(fault.node)} is back."
        if fault.kind == "card":
            box = self._boxes.get(fault.node)
            works = box is not None and box.serves((fault.gpu, fault.model))
            return f"{_card_name(fault)} {'has recovered' if works else 'is no longer in service'}."
        works = any(
            card_key[1] == fault.model and box.serves(card_key)
            for box in self._boxes.values()
            for card_key in box.cards
        )
        state = "available again" if works else "no longer in service"
        return f"The model {_quoted(fault.model)} is {state}."

    def _follow(self, seen: list[BoxLoad], told: Container[Problem], now: float) -> None:
        online = {box.node: box for box in seen if box.online}
        lost = {box.node for box in seen if not box.online}
        for node, box in list(self._boxes.items()):
            if node not in online:
                box.online, box.cards = False, {}
                if box.drained:  # it was taken out for maintenance
                    del self._boxes[node]
        for node, load in online.items():
            box = self._boxes.setdefault(node, _Box())
            # Listed as both lost and online, it has restarted between two looks.
            if not box.online or (node in lost and box.back_at is None):
                box.online, box.back_at = True, now
            self._follow_cards(box, load, told, now)
        away = [node for node, box in self._boxes.items() if not box.online]
        for node in away[: -self._limits.room_peers]:
            del self._boxes[node]

    def _follow_cards(self, box: _Box, load: BoxLoad, told: Container[Problem], now: float) -> None:
        box.cards = {(card.gpu, card.model): card for card in load.cards}
        states = {card.state for card in load.cards}
        # It lasts until a card serves again, because a box that stops calls them all restarting.
        box.drained = CardState.READY not in states and (
            box.drained or CardState.DRAINING in states
        )
        back_for_s = math.inf if box.back_at is None else now - box.back_at
        may_lack_cards = back_for_s < self._limits.box_grace_s
        is_starting = False
        for card_key in box.expected | box.cards.keys():
            state = box.cards[card_key].state if card_key in box.cards else None
            is_repair = box.back_at is not None or Problem("card", load.node, *card_key) in told
            # A `load` that fails takes its card away at once, so what stays failed is a saved pin.
            if state in (CardState.READY, CardState.FAILED):
                box.expected.add(card_key)
            elif (
                state in _ON_PURPOSE
                or (state is None and not may_lack_cards)
                or (state == CardState.LOADING and not is_repair)  # the operator's new pin
            ):
                box.expected.discard(card_key)
            elif card_key in box.expected and (state is None or state in _STARTING):
                is_starting = True
        if not is_starting or back_for_s >= self._limits.engine_start_s:
            box.back_at = None


def _trouble(card: CardLoad | None) -> str | None:
    if card is None or card.state == CardState.LOADING:
        return "is starting again"
    if card.state != CardState.READY:
        return f"does not serve: its state is {_quoted(card.state)}"
    return "is degraded: it generates very slowly" if card.degraded else None


def _card_name(fault: Problem) -> str:
    return f"Card {_quoted(fault.gpu)} of {_quoted(fault.node)}, with {_quoted(fault.model)},"


def _quoted(name: str) -> str:
    """With line breaks and control characters spelled out, so a name cannot forge a sentence."""
    return repr(shorten(str(name), 80))
