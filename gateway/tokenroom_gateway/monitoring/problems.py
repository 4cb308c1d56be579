"""Finds the cluster's problems, by comparing each snapshot with the earlier ones. No I/O."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenroom_protocol.cards import SLEEPING, CardState, Rest
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import AsleepBox, BoxLoad, CardLoad
from tokenroom_protocol.text import shorten

_STOPPED_ON_PURPOSE = (CardState.DRAINING, CardState.UNLOADING)
_STARTING = (CardState.LOADING, CardState.RESTARTING)

_CardKey = tuple[str, str]
"""The id of a card, and its model."""


class Problem(NamedTuple):
    kind: Literal["cluster", "box", "wake", "model", "card"]
    node: str = ""
    gpu: str = ""
    model: str = ""


_Problems = Container[Problem]
UNREACHABLE = Problem("cluster")


@dataclass
class _Box:
    cards: dict[_CardKey, CardLoad] = field(default_factory=dict)
    """This is empty while the box is offline."""
    expected: set[_CardKey] = field(default_factory=set)
    """The cards that should serve: they served or failed to start, and nobody stopped them."""
    online: bool = True
    drained: bool = False
    paused: bool = False
    asleep: bool = False
    """It stays set until the box is heard again, since a new bridge may not know of it yet."""
    wakes_for: set[str] = field(default_factory=set)
    """The models that it would serve if it were woken."""
    wake_fault: str | None = None
    """It outlasts the bridge's own record, which ends after some failures or with a restart."""
    back_at: float | None = None
    """When the box came back. It is None again once its cards have started."""

    def serves(self, key: _CardKey) -> bool:
        return key in self.cards and self.cards[key].state == CardState.READY


class ProblemTracker:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._boxes: dict[str, _Box] = {}

    def mark_all_offline(self) -> None:
        """Note that the cluster did not answer, so any box may restart without our seeing it."""
        for box in self._boxes.values():
            box.online = False

    def find(self, seen: list[BoxLoad], announced: _Problems, now: float) -> dict[Problem, str]:
        """Return each problem and its sentence. An announced one needs a full recovery."""
        self._update_boxes(seen, announced, now)
        problems: dict[Problem, str] = {}
        wakeable = {model for box in self._boxes.values() for model in box.wakes_for}
        wanted, served, served_steadily = set(), set(wakeable), set(wakeable)
        for node, box in self._boxes.items():
            gone = Problem("box", node)
            is_returning = box.back_at is not None and gone in announced
            is_away = not box.asleep and (not box.online or is_returning)
            if is_away:
                problems[gone] = f"The box {_quoted(node)} is gone."
            if box.wake_fault:
                problems[Problem("wake", node)] = box.wake_fault
            for key in box.expected:
                gpu, model = key
                wanted.add(model)
                if box.serves(key):
                    served.add(model)
                    served_steadily |= set() if is_away else {model}
                card = Problem("card", node, gpu, model)
                text = _card_problem(box.cards.get(key))
                if (is_away and card in announced) or (text and not is_away):
                    problems[card] = f"{_card_name(card)} {text or 'is away'}."
        for model in wanted:
            lacking = Problem("model", model=model)
            if model not in (served_steadily if lacking in announced else served):
                problems[lacking] = f"The model {_quoted(model)} is unavailable."
        return problems

    def recovery_text(self, problem: Problem) -> str:
        """Return the sentence for a problem that is over."""
        if problem.kind == "cluster":
            return "The cluster answers again."
        box = self._boxes.get(problem.node)
        if problem.kind in ("box", "wake"):
            is_asleep = problem.kind == "box" and box is not None and box.asleep
            return f"The box {_quoted(problem.node)} is {'only asleep' if is_asleep else 'back'}."
        if problem.kind == "card":
            works = box is not None and box.serves((problem.gpu, problem.model))
            state = "has recovered" if works else "is no longer in service"
            return f"{_card_name(problem)} {state}."
        works = any(
            problem.model in box.wakes_for
            or any(key[1] == problem.model and box.serves(key) for key in box.cards)
            for box in self._boxes.values()
        )
        state = "available again" if works else "no longer in service"
        return f"The model {_quoted(problem.model)} is {state}."

    def _update_boxes(self, seen: list[BoxLoad], announced: _Problems, now: float) -> None:
        sleeping = {box.node: box for box in seen if box.rest in SLEEPING}
        online = {box.node: box for box in seen if box.online and box.node not in sleeping}
        lost = {box.node for box in seen if not box.online}
        paused = {box.node for box in seen if box.rest == Rest.PAUSED}  # perhaps in its last word
        for node, box in list(self._boxes.items()):
            if node not in online:
                box.online, box.cards, box.wakes_for = False, {}, set()
                is_taken_out = box.drained or box.paused or node in paused
                if is_taken_out and node not in sleeping:
                    del self._boxes[node]
        for node, load in sleeping.items():
            _note_sleep(self._boxes.setdefault(node, _Box()), load, announced)
        for node, load in online.items():
            box = self._boxes.setdefault(node, _Box())
            # A box that is listed as both lost and online has restarted between two snapshots.
            if not box.online or (node in lost and box.back_at is None):
                box.online, box.back_at = True, now
            box.asleep, box.wake_fault, box.paused = False, None, load.rest == Rest.PAUSED
            self._update_cards(box, load, announced, now)
        away = [node for node, box in self._boxes.items() if not box.online]
        for node in away[: -self._limits.room_peers]:
            del self._boxes[node]

    def _update_cards(self, box: _Box, load: BoxLoad, announced: _Problems, now: float) -> None:
        box.cards = {(card.gpu, card.model): card for card in load.cards}
        states = {card.shown_state for card in load.cards}
        # Drained lasts until a card serves again: a box that stops reports all as restarting.
        was_drained = box.drained or CardState.DRAINING in states
        box.drained = was_drained and CardState.READY not in states
        back_for_s = math.inf if box.back_at is None else now - box.back_at
        may_lack_cards = back_for_s < self._limits.box_grace_s
        is_starting = False
        for key in box.expected | box.cards.keys():
            state = box.cards[key].state if key in box.cards else None
            is_announced = Problem("card", load.node, *key) in announced
            is_repair = box.back_at is not None or is_announced
            # A `load` that fails takes its card away at once, so what stays failed is a saved pin.
            if key in box.cards and box.cards[key].unpinned_mib is not None:
                box.expected.discard(key)  # the library's models come and go
            elif key in box.cards and (box.paused or box.cards[key].rest):
                box.expected -= set() if is_announced else {key}  # a rest mends no fault
            elif state in (CardState.READY, CardState.FAILED):
                box.expected.add(key)
            elif (
                state in _STOPPED_ON_PURPOSE
                or (state is None and not may_lack_cards)
                or (state == CardState.LOADING and not is_repair)  # the operator's new pin
            ):
                box.expected.discard(key)
            elif key in box.expected and (state is None or state in _STARTING):
                is_starting = True
        if not is_starting or back_for_s >= self._limits.engine_start_s:
            box.back_at = None


def _note_sleep(box: _Box, load: BoxLoad, announced: _Problems) -> None:
    box.online, box.asleep, box.drained, box.paused, box.back_at = False, True, False, False, None
    box.expected = {key for key in box.expected if Problem("card", load.node, *key) in announced}
    if isinstance(load, AsleepBox) and load.fault:
        why = "" if load.neighbours else " No neighbour that could wake it is online."
        box.wake_fault = f"The box {_quoted(load.node)} did not wake.{why} Switch it on."
    if not box.wake_fault:
        box.wakes_for = {card.model for card in load.cards if card.rest != Rest.PAUSED}


def _card_problem(card: CardLoad | None) -> str | None:
    if card is None or card.state == CardState.LOADING:
        return "is starting again"
    if card.state != CardState.READY:
        return f"does not serve: its state is {_quoted(card.state)}"
    return "is degraded: it generates very slowly" if card.degraded else None


def _card_name(problem: Problem) -> str:
    return f"Card {_quoted(problem.gpu)} of {_quoted(problem.node)}, with {_quoted(problem.model)},"


def _quoted(name: str) -> str:
    """Quote a name with its control characters spelled out, so that it cannot forge a sentence."""
    return repr(shorten(str(name), 80))
