"""A request as the bridge holds it, and the frames that it gives rise to."""

import hashlib
from dataclasses import dataclass, field

from tokenroom_bridge.pace import Habits
from tokenroom_bridge.prefixes import Marks, marks_of
from tokenroom_bridge.roster import Card, Run
from tokenroom_common.transcript import Transcript
from tokenroom_protocol.answer import ChatResult, CountResult, Delta, EmbedResult, Result
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import OverloadedError, RequestTimeoutError, TokenroomError
from tokenroom_protocol.frames import Frame, Payload, Type
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.jobs import Continuation, TextSum, needs_to_continue
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.request import (
    BYTES_PER_TOKEN,
    ChatRequest,
    estimate_tokens,
    pool_demand,
    weigh,
)
from tokenroom_protocol.work import CountRequest, EmbedRequest, Work, capabilities_for

_CLUSTER_CHUNK = Type.CLUSTER_CHUNK
_KEPT_TRIES = 8  # refusals cost no attempt, so there can be many
_RESULT_OF: dict[type[Work], type[Result]] = {
    ChatRequest: ChatResult,
    EmbedRequest: EmbedResult,
    CountRequest: CountResult,
}

JobKey = tuple[str | None, str]
"""The requester's address, if it gave one, and its requestId."""
Requester = tuple[str | None, str | None]
"""That address, and who it asks for: a gateway has many callers."""


def milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 0)


def digest(key: JobKey) -> str:
    return hashlib.blake2b(f"{key[0] or ''}\0{key[1]}".encode(), digest_size=8).hexdigest()


def _guess(work: Work) -> int:
    if isinstance(work, EmbedRequest):
        return sum(map(len, work.texts)) // BYTES_PER_TOKEN
    return estimate_tokens(work) if isinstance(work, ChatRequest) else 0


def cancel_frame(attempt_id: str, box: str, term: int, follows: str | None = None) -> Frame:
    """Stops a job, or acknowledges its end. It rides on a type that plain relays pass."""
    payload = {"requestId": attempt_id, "cancel": True, "term": term}
    return Frame(Type.RESPONSE, payload, to=box, follows=follows)


def failure_frame(key: JobKey, error: TokenroomError) -> Frame:
    sender, request_id = key
    if sender is None and isinstance(error, OverloadedError):
        error = RequestTimeoutError(error.message)  # the base protocol has no `overloaded`
    return Frame(Type.CLUSTER_RESPONSE, error.to_payload() | {"requestId": request_id}, to=sender)


@dataclass(eq=False)
class Attempt:
    id: str
    card: Card
    streamed: bool
    started_at: float
    first_seq: int = 0
    continues: Continuation | None = None
    run: Run | None = None
    """None for a job that takes no slot."""
    with_other_suspects: bool = False
    asked_from: int | None = None
    """The seq from which missing chunks were last asked for."""


@dataclass(eq=False)
class Job:
    key: JobKey
    model: str
    """Empty until the scheduler knows which one is meant."""
    request: Payload
    size: int
    received_at: float
    deadline: float
    kind: type[Result]
    needs: frozenset[str]
    """The capabilities that its card should have."""
    requester: Requester
    marks: Marks
    guess: int
    """Its prompt's tokens, judged by length alone."""
    prompt: float = 0
    output: float = 0
    needs_whole_pool: bool = False
    takes_batches: bool = False
    attempt: Attempt | None = None
    attempts: int = 0
    failed_on: set[Card] = field(default_factory=set)
    tries: list[Payload] = field(default_factory=list)
    first_chunk_at: float | None = None
    lost_a_box: bool = False
    """Whether a box with its model went while it waited: that decides how it fails."""
    transcript: Transcript = field(default_factory=Transcript)
    written_by: ModelIdentity | None = None
    """The model that wrote the text so far."""
    reader_has: int = 0
    """The chunks that its reader got from another bridge. It must then be adopted, not started."""
    unsure_until: float = 0.0
    """After a takeover: until when its reader may yet say that it has chunks."""
    crashes: int = 0
    spare_until: float = 0.0
    missed_beats: int = 0
    doom: TokenroomError | None = None
    """How it must end if this standby takes over."""
    _before: Continuation | None = None
    _sum: TextSum = field(default_factory=TextSum)
    _has_reasoning: bool = False

    @classmethod
    def of(cls, key: JobKey, work: Work, now: float, limits: Limits) -> "Job":
        request = work.to_payload()
        return cls(
            key,
            work.model or "",
            request,
            size=weigh(request, limits),
            received_at=now,
            deadline=now + limits.deadline_s,
            kind=_RESULT_OF[type(work)],
            needs=capabilities_for(work),
            requester=(key[0], work.requester),
            marks=marks_of(request),
            guess=_guess(work),
        )

    def expect(self, habits: Habits) -> None:
        """Sets how many tokens it will probably have read and written."""
        self.prompt = self.guess * habits.tokens_per_guess + self.transcript.next_seq
        limit = self.request.get("max_tokens", -1)
        self.output = min(habits.output, limit) if limit > 0 else habits.output

    def pool_demand(self, pool: int) -> int:
        if self.needs_whole_pool:
            return pool
        return pool_demand(self.prompt, self.request.get("max_tokens"), pool, self.output)

    @property
    def takes_slot(self) -> bool:
        return self.kind is not CountResult

    def note_try(self, outcome: str, now: float) -> None:
        if attempt := self.attempt:
            card, ms = attempt.card, milliseconds(now - attempt.started_at)
            place = {"node": card.box.report.node, "gpu": card.report.gpu}
            self.tries = [*self.tries[-_KEPT_TRIES:], place | {"outcome": outcome, "ms": ms}]

    def asks_the_same_as(self, other: "Job") -> bool:
        fields = ("messages", "embed", "count")
        return all(self.request.get(name) == other.request.get(name) for name in fields)

    def start_after(self, text: Continuation | None) -> None:
        """Sets the text that precedes the transcript."""
        self._before, self._sum = text, TextSum()
        self._sum.add(text or Continuation())
        self._has_reasoning = bool(text and text.reasoning)

    def text_so_far(self) -> Continuation | None:
        if not self.transcript.next_seq:
            return None
        deltas: list[Delta | Continuation] = [self._before or Continuation()]
        deltas += [Delta.from_payload(chunk) for chunk in self.transcript.chunks()]
        return Continuation(
            content="".join(delta.content for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
        )

    def could_use(self, card: Card) -> bool:
        """Returns whether the card could start this job, or go on with the text sent so far.

        Starting afresh after the reader has seen text would be a second answer.
        """
        if not self.transcript.next_seq:
            return True
        if self._is_by_another_model(card):
            return False
        if card.report.state == CardState.LOADING:
            return True
        response_type = self.request.get("response_format", {}).get("type")
        return needs_to_continue(self._has_reasoning, response_type) <= set(card.report.continues)

    def other_model_hint(self, cards: list[Card]) -> str:
        """Returns a sentence for an error if a card's model is why it cannot continue, else ''."""
        if self.transcript.next_seq and any(map(self._is_by_another_model, cards)):
            return f" Another card has a different model as {self.model!r}; see `tokenroom status`."
        return ""

    def _is_by_another_model(self, card: Card) -> bool:
        identity = card.identity
        return bool(self.written_by and identity and self.written_by.differs_from(identity))

    def note_writer(self, card: Card) -> None:
        """Records the model of the card that is about to write."""
        earlier = self.written_by if self.transcript.next_seq else None
        identity = card.identity
        both = earlier and identity and earlier.completed_by(identity)
        self.written_by = both or earlier or identity

    @property
    def streams(self) -> bool:
        return bool(self.request.get("stream"))

    def dispatch_frame(self, now: float, deadline_s: float, term: int, *, resume: bool) -> Frame:
        assert self.attempt is not None
        attempt, card = self.attempt, self.attempt.card
        # A Dispatch, written by hand: validating our own values would slow every request.
        job: Payload = {
            "requestId": self.key[1],
            "attempt": self.attempts,
            "deadlineMs": milliseconds(self.deadline - now),
            "chunkDeadlineMs": milliseconds(deadline_s),
            "firstSeq": attempt.first_seq,
        }
        if self.key[0] is not None:
            job["replyTo"] = self.key[0]
        if attempt.continues is not None:
            job["continues"] = attempt.continues.to_payload()
            if self.written_by is not None:
                job["writtenBy"] = self.written_by.to_payload()
        payload = self.request | {
            "requestId": attempt.id,
            "model": self.model,
            "stream": attempt.streamed,
            "targetInstance": card.box.report.instance_id,
            "gpu": card.report.gpu,
            "job": job,
            "term": term,
            "batches": True,
        }
        if resume:
            payload["resumeFrom"] = self.transcript.next_seq
        return Frame(Type.REQUEST, payload, to=card.box.address)

    def add_chunk(self, delta: Delta) -> Frame:
        payload = delta.to_payload()
        payload["attempt"], payload["after"] = self.attempts, self._sum.value
        self._sum.add(delta)
        if delta.reasoning:
            self._has_reasoning = True
        self.transcript.add(payload, self.key[1])
        return Frame(_CLUSTER_CHUNK, payload, self.key[0])

    def success_frame(self, result: Result, now: float) -> Frame:
        assert self.attempt is not None
        card = self.attempt.card
        began_ms = milliseconds(self.attempt.started_at - self.received_at)
        payload = result.to_payload() | {
            "requestId": self.key[1],
            "ok": True,
            "model": self.model,
            "node": card.box.report.node,
            "gpu": result.gpu or card.report.gpu,
            "attempts": self.attempts,
            "elapsedMs": milliseconds(now - self.received_at),
            "queueMs": max(began_ms - sum(failed["ms"] for failed in self.tries), 0),
        }
        if self.attempt.first_seq and self.first_chunk_at is not None:
            payload["firstTokenMs"] = milliseconds(self.first_chunk_at - self.received_at)
        elif result.first_token_ms is not None:
            payload["firstTokenMs"] = began_ms + result.first_token_ms
        if not payload.get("tool_calls"):
            payload.pop("tool_calls", None)
        return Frame(Type.CLUSTER_RESPONSE, payload, to=self.key[0])
