"""A job is a request that the bridge has accepted. An attempt is one try of it on one card."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.card import Card, SlotUse
from tokenroom_bridge.boxes.roster import Model
from tokenroom_bridge.jobs.needs import Needs
from tokenroom_bridge.jobs.request import Request
from tokenroom_bridge.jobs.states import TRANSITIONS, JobEvent, JobState
from tokenroom_bridge.jobs.streamed_text import Agreement, StreamedText
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.jobs import Continuation, ReceivedText
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import Try
from tokenroom_protocol.work.generation import pool_demand

_KEPT_TRIES = 8  # refusals cost no attempt, so there can be many


def milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 0)


@dataclass(eq=False, slots=True)
class Attempt:
    id: str
    """The box knows the job by this id."""
    card: Card
    streamed: bool
    started_at: float
    first_seq: int = 0
    continues: Continuation | None = None
    slot: SlotUse | None = None
    """None for work that takes no slot."""
    ran_beside_other_suspects: bool = False
    asked_again_from: int | None = None
    """The seq from which missing chunks were last asked for."""


@dataclass(slots=True)
class AttemptLog:
    """What a job's attempts have come to so far."""

    count: int = 0
    """The attempts that count towards the limit."""
    excused: int = 0
    """Those that do not: an earlier bridge's, and those that we stopped though nothing failed."""
    tries: list[Try] = field(default_factory=list)
    failed_on: set[Card] = field(default_factory=set)
    crashes: int = 0
    """How often an engine crashed while it was reading this request."""
    spare_last_card_until: float = 0.0
    lost_a_box: bool = False
    """Whether a box with its model went offline while it waited. That decides its error."""

    @property
    def total(self) -> int:
        return self.count + self.excused

    def excuse_last(self) -> None:
        self.count, self.excused = self.count - 1, self.excused + 1

    def record(self, attempt: Attempt, outcome: str, now: float) -> None:
        node, gpu = attempt.card.box.report.node, attempt.card.report.gpu
        ended = Try(node=node, gpu=gpu, outcome=outcome, ms=milliseconds(now - attempt.started_at))
        self.tries = [*self.tries, ended][-_KEPT_TRIES:]


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    model: str
    """Empty until the bridge knows which model an unnamed request means."""
    deadline: float
    text: StreamedText
    state: JobState = JobState.WAITING
    attempt: Attempt | None = None
    """Set exactly while it is running."""
    attempts: AttemptLog = field(default_factory=AttemptLog)
    needs: Needs = field(default_factory=Needs)
    client_takes_batches: bool = False
    client_takes_progress: bool = False
    received: ReceivedText | None = None
    """What its client last said that it has, if that was not in `text` then."""
    not_before: float = 0.0
    """After a takeover, a stream waits until then for its client to say whether it has text.
    If it has and no card can continue it, it waits once more, for a finished answer to be found."""
    pending_error: TokenroomError | None = None
    """On a standby: the error that ends the job if this bridge takes over."""

    @classmethod
    def of(cls, request: Request, limits: Limits) -> "Job":
        deadline = request.received_at + limits.deadline_s
        return cls(
            request, request.work.model or "", deadline, StreamedText(request.key.request_id)
        )

    @property
    def is_untried(self) -> bool:
        """Whether this bridge has neither started nor adopted it."""
        return self.attempt is None and not self.attempts.count and not self.attempts.tries

    @property
    def takes_slot(self) -> bool:
        return self.request.kind.takes_slot

    def change(self, event: JobEvent) -> None:
        """Move to the next state. Only `JobTable` calls this, to keep its indexes right."""
        self.state = TRANSITIONS[self.state, event]

    def go_on_from_client(self) -> None:
        """Let the next attempt continue the client's text, unless ours has that already."""
        if not (received := self.received) or self.text.compare(received) is Agreement.COVERS:
            return
        before = Continuation(
            content=received.content, reasoning=received.reasoning, logprobs=received.logprobs
        )
        request_id = self.request.key.request_id
        self.text = StreamedText(request_id, received.chunks, before, received.written_by)
        self.attempts.excused += max(received.attempt - self.attempts.total, 0)

    def update_needs(self, model: Model) -> None:
        self.needs.update(self.request, model, self.text.next_seq)

    def pool_demand(self, pool: int) -> int:
        """Return how many tokens to reserve for it in a shared context of this size."""
        needs, max_tokens = self.needs, self.request.demand.max_tokens
        if needs.whole_pool:
            return pool
        return pool_demand(needs.prompt_tokens, max_tokens, pool, needs.output_tokens)
