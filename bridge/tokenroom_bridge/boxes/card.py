"""The bridge's record of a box and its cards: their last report and the jobs sent to them."""

import math
from dataclasses import dataclass, field

from tokenroom_bridge.boxes.speed import CardSpeed
from tokenroom_common.delays import Delays
from tokenroom_protocol.cards import LOADED_STATES, BoxReport, CardReport, CardState
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.interfaces import LineSpeed
from tokenroom_protocol.overview import BoxLoad, CardLoad
from tokenroom_protocol.payloads import Raw


@dataclass(eq=False, slots=True)
class SlotUse:
    """One job's use of one of a card's slots."""

    started_at: float
    expected_s: float
    pool_tokens: int
    cached_tokens: float
    load_seconds_before: float = 0.0


@dataclass(eq=False, slots=True)
class Card:
    box: "Box"
    report: CardReport
    ready: bool = False
    load: int = 0
    """The slots in use: by our jobs, and by requests that reached its box directly."""
    slot_uses: set[SlotUse] = field(default_factory=set)
    started: int = 0
    """How many jobs it has been given."""
    cache_lost_at: int = 0
    """The value of `started` when its engine last went down."""
    last_used: int = 0
    """The value of its model's `ModelStats.started` when it last got a job."""
    paused_until: float = 0.0
    """After a failure it gets no jobs until its box has had time to report."""
    crash_suspects: dict[str, int] = field(default_factory=dict)
    """By attempt id: how many crashes each running request is suspected of."""
    speed: CardSpeed = field(default_factory=CardSpeed)
    usual_s: float = 0.0
    """How long its model's average request takes here; 0 until it has answered."""
    measured: ModelIdentity | None = None
    """The length of its vectors, learned from an answer if its box does not report it."""
    left_out: str | None = None
    """Why it gets no requests: its model's name stands for another card's exclusive model."""
    held: bool = False
    """Whether it gets no new jobs, because it is about to give way to a library model."""
    freed_at: float = -math.inf
    """When its last job ended."""
    _load_seconds: float = 0.0
    _counted_at: float = 0.0

    @property
    def pool_used(self) -> int:
        return sum(use.pool_tokens for use in self.slot_uses) + (self.report.direct_tokens or 0)

    @property
    def is_serving(self) -> bool:
        """Whether it serves its model, or will once it has started."""
        return self.report.state in (CardState.LOADING, *LOADED_STATES) and not self.left_out

    @property
    def identity(self) -> ModelIdentity | None:
        reported = self.report.identity
        if reported is None or self.measured is None:
            return reported or self.measured
        return reported.completed_by(self.measured)

    def full_report(self) -> CardReport:
        """Return its box's report, with what the bridge knows besides."""
        state = CardState.FAILED if self.left_out else self.report.state
        return self.report.model_copy(update={"identity": self.identity, "state": state})

    def take_report(self, report: CardReport) -> None:
        self.report = report
        self.update_ready()
        self.load = len(self.slot_uses) + (report.direct or 0)
        if report.state in (CardState.LOADING, CardState.RESTARTING, CardState.FAILED):
            self.cache_lost_at = self.started
            self.measured = None  # it may come back with another model

    def hold(self, held: bool) -> None:
        self.held = held
        self.update_ready()

    def update_ready(self) -> None:
        may_get_jobs = not self.held and self.box.suspected_at is None
        self.ready = may_get_jobs and self.report.state == CardState.READY

    def take_slot(self, use: SlotUse) -> None:
        self._count_load(use.started_at)
        use.load_seconds_before = self._load_seconds
        self.slot_uses.add(use)
        self.load += 1
        self.started += 1

    def free_slot(self, use: SlotUse, now: float) -> None:
        self._count_load(now)
        self.slot_uses.remove(use)
        self.load -= 1
        self.freed_at = now

    def concurrency(self, use: SlotUse, now: float) -> float:
        """Return how many requests the card has had, on average, since this one began."""
        self._count_load(now)
        ran_s = now - use.started_at
        return max((self._load_seconds - use.load_seconds_before) / ran_s, 1) if ran_s else 1

    def _count_load(self, now: float) -> None:
        self._load_seconds += self.load * (now - self._counted_at)
        self._counted_at = now


@dataclass(eq=False)
class Box:
    address: str
    """Where its messages go: its own address, or `legacy` for a box of the base protocol."""
    report: BoxReport
    heard_at: float
    member: str | None = None
    probed_at: float | None = None
    """When it was asked for the sign of life that it still owes."""
    suspected_at: float | None = None
    """Set while it is silent for longer than usual, or lost. It then gets no new jobs."""
    lost_at: float | None = None
    """Set once it has disconnected, or has been silent for very long."""
    may_be_redialling: bool = False
    """Whether it has disconnected so lately that it is not yet declared offline."""
    forget_at: float = math.inf
    returns: int = 0
    """How often it was heard again after a suspicion."""
    delays: Delays = field(default_factory=Delays)
    last_heartbeat: Raw | None = None
    """Most heartbeats repeat the last one, and then need not be validated."""
    in_flight_bytes: int = 0
    cards: dict[tuple[str, str], Card] = field(default_factory=dict)
    """By `gpu` and model."""
    line: LineSpeed = field(default_factory=LineSpeed)
    """Its line to the relay, as it last reported it."""

    @property
    def legacy(self) -> bool:
        """Whether it speaks only the base protocol."""
        return self.report.agent is None

    @property
    def key(self) -> tuple[str, str]:
        return self.address, self.report.instance_id

    @property
    def is_offline(self) -> bool:
        return self.lost_at is not None and not self.may_be_redialling

    def suspect(self, since: float | None) -> None:
        """Begin a suspicion, or end it with None."""
        self.suspected_at = since
        for card in self.cards.values():
            card.update_ready()

    def take_load(self, report: BoxReport) -> bool:
        """Take the report if only its direct load has changed, as it may 50 times a second."""
        load = {"models": {"__all__": {"direct", "direct_tokens"}}}
        if report.model_dump(exclude=load) != self.report.model_dump(exclude=load):
            return False
        self.report = report
        for entry in report.models:
            self.cards[entry.gpu, entry.model].take_report(entry)
        return True

    def describe(self) -> BoxLoad:
        cards = [
            CardLoad(
                **dict(card.full_report()),
                left_out=card.left_out,
                running=card.load,
                reads_per_s=card.speed.reading.tokens_per_s,
                writes_per_s=card.speed.writing.tokens_per_s,
            )
            for card in self.cards.values()
        ]
        line = self.report.agent.line if self.report.agent else None
        return BoxLoad(
            node=self.report.node,
            online=self.lost_at is None,
            cards=cards,
            line=line,
            rest=self.report.rest,
            energy=self.report.energy,
        )
