"""The list of the room's boxes, and which of their cards hold which model."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_bridge.boxes.sleeping_box import SleepingBox, with_sleepers
from tokenroom_bridge.boxes.speed import ModelStats
from tokenroom_common import exclusive_names
from tokenroom_protocol import cards, errors
from tokenroom_protocol.cards import (
    LOADED_STATES,
    BoxReport,
    CardReport,
    CardState,
    ModelInfo,
    Rest,
)
from tokenroom_protocol.frames import Role
from tokenroom_protocol.identity import UNKNOWN, Holder, ModelIdentity
from tokenroom_protocol.interfaces import LineSpeed
from tokenroom_protocol.overview import MOST_GONE_BOXES, BoxLoad
from tokenroom_protocol.work.kinds import WorkKind


class Offer(NamedTuple):
    """What a card can do with its model. None and 0 mean that it does not say."""

    capabilities: frozenset[str] | None
    ctx: int
    features: frozenset[str]

    @classmethod
    def of(cls, report: CardReport) -> "Offer":
        known = None if report.capabilities is None else frozenset(report.capabilities)
        return cls(known, report.ctx, frozenset(report.features or ()))


@dataclass(slots=True)
class Model:
    """The cards that hold one model."""

    stats: ModelStats = field(default_factory=ModelStats)
    cards: list[Card] = field(default_factory=list)
    """The cards of live boxes that serve it, or will once they have started."""
    may_return: bool = False
    """Whether a lost box has it and is still within its grace time."""
    offers: set[Offer] = field(default_factory=set)
    """Those of the live cards, and of the cards that may return or be woken."""

    @property
    def serving_cards(self) -> list[Card]:
        return [card for card in self.cards if card.is_serving]


class Roster:
    def __init__(self) -> None:
        self.boxes: dict[tuple[str, str], Box] = {}
        """Live boxes, and lost ones for as long as they may return."""
        self.gone: dict[str, tuple[BoxLoad, float]] = {}
        """By name: the boxes that were lost lately and have not returned, and since when."""
        self.sleeping: dict[str, SleepingBox] = {}
        """By name."""
        self._live_boxes: dict[str, Box] = {}
        """By instance id."""
        self._by_address: dict[str | None, Box] = {}
        self._models: dict[str, Model] = {}
        self._listing: list[ModelInfo] | None = None
        self._exclusive_models: dict[str, ModelIdentity] = {}
        """The model that each name stands for."""
        self._has_heard_all = False
        self._library: dict[str, ModelInfo] = {}
        """The library's models, as they are listed while no card has them."""

    def set_library(self, models: dict[str, ModelInfo]) -> None:
        self._library, self._listing = models, None

    def set_sleeping(self, boxes: dict[str, SleepingBox]) -> None:
        """Call it also when one of them has changed."""
        self.sleeping = boxes
        self._index()

    def given_back(self, model: str) -> dict[str, str]:
        """Return the boxes that hold this model, or any, on a paused or yielded card, and which."""
        reports = [box.report for box in self._live_boxes.values()]
        reports += [box.paused_report for box in self.sleeping.values()]
        return {
            report.node: card.rest
            for report in reports
            for card in report.models
            if model in ("", card.model) and card.rest in (Rest.PAUSED, Rest.YIELDED) and card.rest
        }

    def may_load(self, name: str) -> bool:
        """Return whether no card serves this model, and the library could change that."""
        return name in self._library and not self.model(name).serving_cards

    def note_all_heard(self) -> None:
        """Let exclusive models keep their names. Earlier, the first to report would win them."""
        self._has_heard_all = True

    def find(self, sender: str | None, report: BoxReport) -> Box | None:
        return self.boxes.get((_address(sender, report), report.instance_id))

    def live_box(self, instance_id: str) -> Box | None:
        return self._live_boxes.get(instance_id)

    def live_box_at(self, address: str | None) -> Box | None:
        return self._by_address.get(address)

    def lost_nodes(self, model: str) -> list[str]:
        """Return the names of the boxes that were lost lately with this model, or with any."""
        return [
            node
            for node, (load, _) in self.gone.items()
            if any(model in ("", card.model) for card in load.cards)
        ]

    def update(self, sender: str | None, report: BoxReport, listened: float) -> Box:
        box = self.find(sender, report) or Box(_address(sender, report), report, listened)
        was_live = box.key in self.boxes and box.lost_at is None
        is_same = was_live and _indexed_fields(box.report) == _indexed_fields(report)
        self.boxes[box.key] = box
        box.report, box.heard_at, box.lost_at, box.last_heartbeat = report, listened, None, None
        box.line, box.may_be_redialling = _line_speed(report), False
        earlier, box.cards = box.cards, {}
        for entry in report.models:
            key = (entry.gpu, entry.model)
            box.cards[key] = earlier.get(key) or Card(box, entry)
            box.cards[key].take_report(entry)
        self._listing = None
        if not is_same:
            self._index()
        return box

    def lose(self, box: Box, listened: float) -> None:
        box.lost_at = listened
        self._index()

    def note_gone(self, load: BoxLoad, listened: float) -> None:
        self.gone[load.node] = (load, listened)
        if len(self.gone) > MOST_GONE_BOXES:
            del self.gone[next(iter(self.gone))]

    def forget(self, box: Box) -> None:
        del self.boxes[box.key]
        self._index()

    def learn_dimensions(self, card: Card, dimensions: int) -> None:
        """Note the length of a card's vectors, which may show that it must be left out."""
        reported, measured = card.report.identity or UNKNOWN, card.measured or UNKNOWN
        if not reported.dimensions and measured.dimensions != dimensions:
            card.measured = ModelIdentity(dimensions=dimensions)
            self._index()

    def model(self, name: str) -> Model:
        return self._models.get(name) or Model()

    @property
    def has_models(self) -> bool:
        return bool(self._models or self.listing())

    def default_model(self, kind: WorkKind, features: frozenset[str]) -> str:
        """Return the model that a request without a model's name means, or raise why none is."""
        hosted, own = self._hosted_and_own(kind)
        barred = hosted if own else set()  # a prompt leaves the house unasked only if it must
        listing = [entry for entry in self.listing() if entry.model not in barred]
        loaded = {entry.model: entry.capabilities for entry in listing}
        others = {n: m for n, m in self._models.items() if n not in loaded and n not in barred}
        starting = [name for name, model in others.items() if model.cards]
        lost = [n for n, m in others.items() if any(kind.suits(o.capabilities) for o in m.offers)]
        suitable = [name for name in loaded if kind.suits(loaded[name])]
        able = [m.model for m in listing if features and all(map(m.can, features))]
        best = [name for name in able if name in suitable] or able or suitable
        # Adding to the library must not take a pin from the programs that name no model.
        pinned = [name for name in best if name not in self._library]
        names = pinned or best or starting or lost or [*loaded, *others]
        if barred and not (best or starting or lost):
            names = sorted(own - barred)  # they are away, and the error will say why
            if not names:
                raise errors.hosted_model_required(barred)
        if len(names) > 1:
            raise errors.model_required(names)
        if not names:
            raise errors.model_unavailable(None, [])
        return names[0]

    def _hosted_and_own(self, kind: WorkKind) -> tuple[set[str], set[str]]:
        """Return the names that a vendor serves, and our own for this work, even if they rest."""
        reports = [card.report for card in self._all_cards()]
        for sleeping in self.sleeping.values():
            reports += sleeping.sleeper.cards + sleeping.sleeper.paused
        if not (hosted := {card.model for card in reports if card.hosted}):
            return hosted, set()
        reports += [card for box, _ in self.gone.values() for card in box.cards]
        own = {card.model for card in reports if not card.hosted and kind.suits(card.capabilities)}
        cardless = (info for info in self.listing() if not info.cards)  # the library's
        return hosted, own | {info.model for info in cardless if kind.suits(info.capabilities)}

    def listing(self) -> list[ModelInfo]:
        if self._listing is None:
            loaded = cards.list_models(
                box.report.model_copy(
                    update={"models": [*map(Card.full_report, box.cards.values())]}
                )
                for box in self._live_boxes.values()
            )
            by_name = self._library | {info.model: info for info in loaded}
            self._listing = with_sleepers(list(by_name.values()), list(self.sleeping.values()))
        return self._listing

    def _index(self) -> None:
        self._leave_out_clashing_cards()
        live = [box for box in self.boxes.values() if box.lost_at is None]
        self._live_boxes, self._listing = {box.report.instance_id: box for box in live}, None
        self._by_address = {box.address: box for box in live if not box.legacy}
        models: dict[str, Model] = {}
        for card in self._all_cards():
            report, is_lost = card.report, card.box.lost_at is not None
            if report.state in (CardState.FAILED, CardState.DRAINING) or (
                is_lost and (card.left_out or report.state not in LOADED_STATES)
            ):
                continue
            model = models.setdefault(report.model, Model(self.model(report.model).stats))
            if is_lost:
                model.may_return = True
            else:
                model.cards.append(card)
            if not card.left_out:
                model.offers.add(Offer.of(report))
            # A card can outlive its model's stats.
            model.stats.started = max(model.stats.started, card.last_used)
        for box in self.sleeping.values():
            for report in box.sleeper.cards if box.rests_until is None else ():
                model = models.setdefault(report.model, Model(self.model(report.model).stats))
                model.offers.add(Offer.of(report))
        self._models = models

    def _all_cards(self) -> list[Card]:
        return [card for box in self.boxes.values() for card in box.cards.values()]

    def _leave_out_clashing_cards(self) -> None:
        """Let only one exclusive model serve under each name. Lost boxes keep their claim."""
        everyone = self._all_cards()
        for card in everyone:
            card.left_out = None
        names = {
            card.report.model for card in everyone if card.identity and card.identity.is_exclusive
        }
        names |= self._exclusive_models.keys()
        exclusive = [card for card in everyone if card.report.model in names]
        # The oldest card comes first, so that a new bridge chooses as the last one did.
        exclusive.sort(key=lambda card: card.report.since or math.inf)
        before = self._exclusive_models if self._has_heard_all else {}
        choice = exclusive_names.choose({card: card.full_report() for card in exclusive}, before)
        self._exclusive_models = choice.serving
        for card, serving in choice.left_out.items():
            node, gpu = card.box.report.node, card.report.gpu
            holder = Holder(node=node, gpu=gpu, identity=card.identity or UNKNOWN)
            card.left_out = exclusive_names.why_left_out(card.report.model, holder, serving)


def _indexed_fields(report: BoxReport) -> list[object]:
    return [
        (
            card.gpu,
            card.model,
            card.state,
            card.identity,
            card.capabilities,
            card.features,
            card.ctx,
        )
        for card in report.models
    ]


def _line_speed(report: BoxReport) -> LineSpeed:
    if report.agent is None or (line := report.agent.line) is None:
        return LineSpeed()
    round_trip_s = None if line.round_trip_ms is None else line.round_trip_ms / 1000
    return LineSpeed(round_trip_s, line.receive_bytes_per_s or None, bool(line.whole_frames))


def _address(sender: str | None, report: BoxReport) -> str:
    return sender if sender is not None and report.agent is not None else Role.LEGACY
