"""The boxes that the bridge knows, their cards, and how busy each is."""

import math
from dataclasses import dataclass, field

from tokenroom_bridge.pace import Habits, Pace
from tokenroom_common import embedding_names
from tokenroom_protocol import cards, errors
from tokenroom_protocol.cards import LOADED_STATES, BoxReport, CardReport, CardState, ModelInfo
from tokenroom_protocol.frames import Payload, Role
from tokenroom_protocol.identity import UNKNOWN, Holder, ModelIdentity


@dataclass(eq=False, slots=True)
class Run:
    """One job's use of a slot."""

    started_at: float
    expected_s: float
    pool_tokens: int
    cached: float
    load_seconds_before: float = 0.0


@dataclass(eq=False, slots=True)
class Card:
    box: "Box"
    report: CardReport
    ready: bool = False
    load: int = 0
    """Our runs, and the requests that reached its box directly."""
    runs: set[Run] = field(default_factory=set)
    started: int = 0
    cache_lost_at: int = 0
    """The value of `started` when its engine last went down."""
    last_used: int = 0
    """The last of its model's turns that it got."""
    resting_until: float = 0.0
    suspects: dict[str, int] = field(default_factory=dict)
    """Its running attempts whose requests have been at a crash, and at how many."""
    pace: Pace = field(default_factory=Pace)
    usual_s: float = 0.0
    """What its model's usual request takes here; 0 until it has answered."""
    measured: ModelIdentity | None = None
    """The length of its vectors, learned from an answer if its box does not report it."""
    left_out: str | None = None
    """Why it gets no requests: its name stands for another card's embedding model."""
    _load_seconds: float = 0.0
    _counted_at: float = 0.0

    @property
    def pool_used(self) -> int:
        return sum(run.pool_tokens for run in self.runs) + (self.report.direct_tokens or 0)

    @property
    def identity(self) -> ModelIdentity | None:
        reported = self.report.identity
        if reported is None or self.measured is None:
            return reported or self.measured
        return reported.completed_by(self.measured)

    def shown(self) -> CardReport:
        """Returns its box's report, with what the bridge knows besides."""
        state = CardState.FAILED if self.left_out else self.report.state
        return self.report.model_copy(update={"identity": self.identity, "state": state})

    def may_have(self, needs: frozenset[str]) -> bool:
        return self.report.capabilities is None or needs.issubset(self.report.capabilities)

    def take_report(self, report: CardReport) -> None:
        self.report, self.ready = report, report.state == CardState.READY
        self.load = len(self.runs) + (report.direct or 0)
        if report.state in (CardState.LOADING, CardState.RESTARTING, CardState.FAILED):
            self.cache_lost_at = self.started
            self.measured = None  # it may come back with another model

    def begin(self, run: Run) -> None:
        self._count_load(run.started_at)
        run.load_seconds_before = self._load_seconds
        self.runs.add(run)
        self.load += 1
        self.started += 1

    def sharing(self, run: Run, now: float) -> float:
        """How many requests the card has had, on average, since this one began."""
        self._count_load(now)
        ran_s = now - run.started_at
        return max((self._load_seconds - run.load_seconds_before) / ran_s, 1) if ran_s else 1

    def end(self, run: Run, now: float) -> None:
        self._count_load(now)
        self.runs.remove(run)
        self.load -= 1

    def _count_load(self, now: float) -> None:
        self._load_seconds += self.load * (now - self._counted_at)
        self._counted_at = now


@dataclass(eq=False)
class Box:
    address: str
    """Where its frames go: its own address, or `legacy` for a box of the base protocol."""
    report: BoxReport
    heard_at: float
    lost_at: float | None = None
    heartbeat: Payload | None = None
    """The last one, as it came: most are the same again, and need no reading."""
    receipts: list[str] = field(default_factory=list)
    """The attempts whose end it has yet to be told that we have."""
    in_flight_bytes: int = 0
    cards: dict[tuple[str, str], Card] = field(default_factory=dict)

    @property
    def legacy(self) -> bool:
        return self.report.agent is None

    @property
    def takes_late_receipts(self) -> bool:
        return self.report.agent is not None and self.report.agent.version >= 2

    @property
    def key(self) -> tuple[str, str]:
        return self.address, self.report.instance_id

    def take_load(self, report: BoxReport) -> bool:
        """False if more has changed than its direct load, which may do so 50 times a second."""
        if _without_load(report) != _without_load(self.report):
            return False
        self.report = report
        for entry in report.models:
            self.cards[entry.gpu, entry.model].take_report(entry)
        return True


class Roster:
    def __init__(self) -> None:
        self.boxes: dict[tuple[str, str], Box] = {}
        """Live boxes, and lost ones for as long as they may return."""
        self._by_name: dict[str, Box] = {}
        self._by_model: dict[str, list[Card]] = {}
        self._awaited: set[str] = set()
        self._listing: list[ModelInfo] | None = None
        self._habits: dict[str, Habits] = {}
        self._embedding_models: dict[str, ModelIdentity] = {}
        """The model that each name stands for."""
        self.has_heard_boxes = False
        """False in a new bridge, so that no model gets a name just by being reported first."""

    def find(self, sender: str | None, report: BoxReport) -> Box | None:
        return self.boxes.get((_address(sender, report), report.instance_id))

    def holder_of(self, instance_id: str) -> Box | None:
        """The live box with this name."""
        return self._by_name.get(instance_id)

    def update(self, sender: str | None, report: BoxReport, now: float) -> Box:
        box = self.find(sender, report) or Box(_address(sender, report), report, now)
        was_listed = box.key in self.boxes and box.lost_at is None
        is_same = was_listed and _outline(box.report) == _outline(report)
        self.boxes[box.key] = box
        box.report, box.heard_at, box.lost_at = report, now, None
        earlier, box.cards = box.cards, {}
        for entry in report.models:
            key = (entry.gpu, entry.model)
            box.cards[key] = earlier.get(key) or Card(box, entry)
            box.cards[key].take_report(entry)
        self._listing = None
        if not is_same:
            self._index()
        return box

    def lose(self, box: Box, now: float) -> None:
        box.lost_at = now
        self._index()

    def forget(self, box: Box) -> None:
        del self.boxes[box.key]
        self._index()

    def learn_dimensions(self, card: Card, dimensions: int) -> None:
        """Notes the length of a card's vectors, which may show that it must be left out."""
        reported, measured = card.report.identity or UNKNOWN, card.measured or UNKNOWN
        if not reported.dimensions and measured.dimensions != dimensions:
            card.measured = ModelIdentity(dimensions=dimensions)
            self._index()

    def cards_of(self, model: str) -> list[Card]:
        """The live cards that serve this model, or will once they have started."""
        return self._by_model.get(model, [])

    def awaits(self, model: str) -> bool:
        """Whether a lost box that may still return has this model."""
        return model in self._awaited

    def loaded_names(self) -> list[str]:
        return [entry.model for entry in self.listing()]

    def default_candidates(self) -> list[str]:
        """The models that a request without a name could mean."""
        return self.loaded_names() or sorted(self._by_model) or sorted(self._awaited)

    def default_model(self) -> str:
        candidates = self.default_candidates()
        if len(candidates) > 1:
            raise errors.model_required(candidates)
        if not candidates:
            raise errors.model_unavailable(None, [])
        return candidates[0]

    def habits_of(self, model: str) -> Habits:
        return self._habits.get(model) or Habits()

    def listing(self) -> list[ModelInfo]:
        if self._listing is None:
            self._listing = cards.list_models(
                box.report.model_copy(update={"models": [c.shown() for c in box.cards.values()]})
                for box in self._by_name.values()
            )
        return self._listing

    def _index(self) -> None:
        self._by_name, self._by_model, self._awaited, self._listing = {}, {}, set(), None
        self._leave_out_clashing_cards()
        for box in self.boxes.values():
            admitted = [card for card in box.cards.values() if not card.left_out]
            if box.lost_at is not None:
                self._awaited |= {
                    c.report.model for c in admitted if c.report.state in LOADED_STATES
                }
                continue
            self._by_name[box.report.instance_id] = box
            for card in admitted:
                if card.report.state not in (CardState.FAILED, CardState.DRAINING):
                    self._by_model.setdefault(card.report.model, []).append(card)
        self._habits = {m: self.habits_of(m) for m in self._by_model.keys() | self._awaited}
        for model, holders in self._by_model.items():  # a card can outlive its model's habits
            habits = self._habits[model]
            habits.turns = max(habits.turns, *(card.last_used for card in holders))

    def _leave_out_clashing_cards(self) -> None:
        """Lets only one embedding model serve under each name. Lost boxes keep their claim."""
        everyone = [card for box in self.boxes.values() for card in box.cards.values()]
        for card in everyone:
            card.left_out = None
        names = {card.report.model for card in everyone if card.identity and card.identity.embeds}
        names |= self._embedding_models.keys()
        embedders = [card for card in everyone if card.report.model in names]
        # The oldest card comes first, so that a new bridge chooses as the last one did.
        embedders.sort(key=lambda card: card.report.since or math.inf)
        before = self._embedding_models if self.has_heard_boxes else {}
        choice = embedding_names.choose({card: card.shown() for card in embedders}, before)
        self._embedding_models = choice.serving
        for card, serving in choice.left_out.items():
            node, gpu = card.box.report.node, card.report.gpu
            holder = Holder(node=node, gpu=gpu, identity=card.identity or UNKNOWN)
            card.left_out = embedding_names.why_left_out(card.report.model, holder, serving)


def _without_load(report: BoxReport) -> Payload:
    return report.model_dump(exclude={"models": {"__all__": {"direct", "direct_tokens"}}})


def _outline(report: BoxReport) -> list[tuple[str, str, str, ModelIdentity | None]]:
    return [(card.gpu, card.model, card.state, card.identity) for card in report.models]


def _address(sender: str | None, report: BoxReport) -> str:
    return sender if sender is not None and report.agent is not None else Role.LEGACY
