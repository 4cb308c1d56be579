"""The life of a job: waiting, running, perhaps waiting again, and exactly one end."""

import itertools

from tokenroom_bridge.events import Action, RequestNote
from tokenroom_bridge.history import History
from tokenroom_bridge.jobs import (
    Attempt,
    Job,
    JobKey,
    cancel_frame,
    failure_frame,
)
from tokenroom_bridge.ledger import Ledger
from tokenroom_bridge.quarantine import Quarantine
from tokenroom_bridge.roster import Box, Card, Roster
from tokenroom_common.transcript import Transcript
from tokenroom_protocol import batch, errors
from tokenroom_protocol.answer import Delta, EmbedResult, Result, read_response
from tokenroom_protocol.errors import (
    BoxOfflineError,
    ModelNotLoadedError,
    NoModelLoadedError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.frames import Frame, Payload
from tokenroom_protocol.limits import PIECE_BYTES, Limits

# The box never started on the job, so these cost no attempt.
_REFUSALS = (ModelNotLoadedError, NoModelLoadedError, OverloadedError)
_MOST_RECEIPTS = 128  # they travel in a dispatch's envelope
_SMALL_RESPONSE_BYTES = PIECE_BYTES // 2  # a dispatch would overtake one that goes in pieces


class Scheduler(Ledger):
    """Appends to `actions`; its owner sets `now` before each call and places after it."""

    def __init__(self, roster: Roster, limits: Limits, id_prefix: str) -> None:
        super().__init__(limits)
        self.actions: list[Action] = []
        self.can_stream = False
        self.active = False
        """A standby holds every request as waiting, and sends nothing."""
        self.term = 0
        self.ended: list[JobKey] = []
        """The requests answered since the standbys were last told."""
        self.history = History()
        self.notes_successes = False
        self._roster = roster
        self._limits = limits
        self._id_prefix = id_prefix
        self._dispatches = itertools.count(1)
        self._quarantine = Quarantine(limits)
        self._owed_since: dict[Box, float] = {}
        """The boxes whose receipts wait for the next dispatch, which carries them for nothing."""

    def add(self, job: Job) -> None:
        if self.held_bytes + job.size > self._limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", self._limits.waiting_bytes)
        self._quarantine.check(job, self.now)
        queue = self.waiting.get(job.model)
        if queue and queue.rivals_of(job) >= self._limits.waiting_per_model:
            # One requester must not shut the others out by filling the queue.
            full = errors.overloaded("waiting_per_model", self._limits.waiting_per_model)
            excess = self.active and job.takes_slot and queue.excess_over(job.requester)
            if not excess:
                raise full
            self.fail(excess, full)
        self.hold(job)

    def take_chunks(self, frame: Frame) -> None:
        """What came in one frame goes on in one frame to each requester that takes that."""
        batches: dict[str | None, list[Frame]] = {}
        for payload in batch.unpack(frame):
            self._take_chunk(payload, batches)
        self.actions += map(batch.pack, batches.values())

    def _take_chunk(self, payload: Payload, batches: dict[str | None, list[Frame]]) -> None:
        job, seq = self.running.get(payload["requestId"]), payload.get("seq")
        if job is None or job.attempt is None or not job.attempt.streamed:
            return
        expected = job.transcript.next_seq
        if seq == expected:
            chunk = job.add_chunk(Delta.from_payload(payload))
            job.deadline = self.now + self._limits.deadline_s
            if not expected:
                job.first_chunk_at = self.now
            if job.takes_batches:
                batches.setdefault(chunk.to, []).append(chunk)
            else:
                self.actions.append(chunk)
        elif isinstance(seq, int) and seq > expected and job.attempt.asked_from != expected:
            job.attempt.asked_from = expected
            self._dispatch(job, resume=True)

    def take_response(self, frame: Frame) -> None:
        job = self.running.get(frame.request_id)
        if job is None or job.attempt is None:
            if self.active and frame.sender and self.gave_up(frame.request_id):
                self.actions.append(cancel_frame(frame.request_id, frame.sender, self.term))
            return
        outcome, attempt = read_response(frame.payload, job.kind), job.attempt
        if isinstance(outcome, EmbedResult):
            outcome = self._checked_vectors(job, attempt.card, outcome)
        if isinstance(outcome, Result):
            self._learn(job, attempt, outcome)
            self._end(job, job.success_frame(outcome, self.now))
        elif isinstance(outcome, (*_REFUSALS, BoxOfflineError)):
            self._take_failure(job, attempt.card, outcome)
        else:
            self._end(job, failure_frame(job.key, outcome))
        # After the response: only then may the box forget the job.
        box = attempt.card.box
        if (
            job.takes_batches
            and box.takes_late_receipts
            and 0 < job.transcript.response_bytes < _SMALL_RESPONSE_BYTES
            and len(box.receipts) < _MOST_RECEIPTS
        ):
            # Our own clients ignore a second response, which a takeover before the receipt brings.
            box.receipts.append(attempt.id)
            self._owed_since.setdefault(box, self.now)
        else:
            self._stop_engine(attempt, job.key[1])

    def _checked_vectors(
        self, job: Job, card: Card, result: EmbedResult
    ) -> EmbedResult | TokenroomError:
        """Turns the vectors of a card that is left out into a refusal, so that another answers.

        An older box does not report its model, so only its first answer shows a clash.
        """
        if result.dimensions and "dimensions" not in job.request:
            self._roster.learn_dimensions(card, result.dimensions)
        return ModelNotLoadedError(card.left_out) if card.left_out else result

    def _learn(self, job: Job, attempt: Attempt, result: Result) -> None:
        card, run, habits = attempt.card, attempt.run, self._roster.habits_of(job.model)
        if run is None or attempt.first_seq or not job.prompt:  # its times are not the whole job's
            return
        habits.learn(result, job.guess)
        seen_s = self.now - run.started_at
        card.pace.learn(result, seen_s, job.prompt, run.cached, card.sharing(run, self.now))
        card.usual_s = card.pace.seconds(habits.prompt, 0, habits.output, 1)

    def _take_failure(self, job: Job, card: Card, error: TokenroomError) -> None:
        job.needs_whole_pool |= error.details.get("poolFull") is True
        card.resting_until = self.now + self._limits.heartbeat_s  # until its next report
        if isinstance(error, _REFUSALS):
            job.attempts -= 1
        if error.details.get("suspect"):
            job.crashes += 1
            # The box may take a heartbeat to see the crash, and another to report it.
            card.resting_until += 2 * self._limits.heartbeat_s
            job.spare_until = self.now + self._limits.box_silence_s
        # If several suspects met at the second crash, each is tried apart before it is blamed.
        if job.crashes > 1 and job.attempt and not job.attempt.with_other_suspects:
            self._end(job, failure_frame(job.key, self._quarantine.add(job, self.now)))
        else:
            self._retry(job, BoxOfflineError(error.message))

    def send_again(self, box: Box | None = None) -> None:
        """Rejoins the running jobs of one box, or of all, after frames may have been lost."""
        for job in self.running.values():
            if job.attempt is not None and box in (None, job.attempt.card.box):
                self._dispatch(job, resume=True)

    def rescue(self) -> None:
        """Moves jobs off lost boxes where another card has the model. The rest wait for theirs."""
        for job in reversed(list(self.running.values())):
            box = job.attempt.card.box if job.attempt else None
            if box is None or box.lost_at is None:
                continue
            gone = BoxOfflineError(f"The box {box.report.node!r} went offline.")
            others = [card for card in self._roster.cards_of(job.model) if job.could_use(card)]
            can_move = job.attempts < self._limits.attempts and any(card.ready for card in others)
            if box.key not in self._roster.boxes and not others:
                hint = job.other_model_hint(self._roster.cards_of(job.model))
                self.fail(job, BoxOfflineError(f"{gone.message} No other could take over.{hint}"))
            elif can_move or box.key not in self._roster.boxes:
                self._stop_engine(job.attempt)
                self._retry(job, gone)

    def expire(self) -> None:
        self.finished.expire(self.now)
        for box, since in list(self._owed_since.items()):
            if self.now - since >= self._limits.heartbeat_s:
                for attempt_id in self._receipts_for(box):
                    self.actions.append(cancel_frame(attempt_id, box.address, self.term))
        for job in self.jobs():
            if job.deadline <= self.now:
                self.fail(job, errors.timed_out(self._limits.deadline_s))

    def fail(self, job: Job, error: TokenroomError) -> None:
        if not self.active:
            job.doom = error
            return
        self._stop_engine(job.attempt)
        self._end(job, failure_frame(job.key, error))

    def respond(self, response: Frame, model: str | None = None) -> None:
        payload = response.payload
        if self.notes_successes or not payload["ok"]:
            fields = {"model": model, "node": payload.get("node"), "ms": payload.get("elapsedMs")}
            outcome = payload.get("errorCode", "ok")
            self.actions.append(RequestNote(outcome, fields, request_id=response.request_id))
        self.actions.append(response)
        self.ended.append((response.to, response.request_id))

    def take_over(self, term: int, *, from_another: bool) -> None:
        self.active, self.term = True, term
        for job in self.jobs() if from_another else ():
            if job.streams and job.key[0] is not None:
                job.unsure_until = self.now + self._limits.box_silence_s

    def stand_by(self) -> None:
        """Keeps only the requests. Their boxes keep the rest, for the bridge that is active now."""
        self.active = False
        for job in self.jobs():
            if job.attempt is not None:
                self._release(job)
                self._enqueue(job)
            job.reader_has = max(job.reader_has, job.transcript.next_seq)
            job.attempts, job.transcript = 0, Transcript()
            job.start_after(None)

    def gave_up(self, attempt_id: str) -> bool:
        """Whether we dispatched this in the present term, and so have moved on from it."""
        return attempt_id.startswith(f"{self._id_prefix}-{self.term}-")

    def start(self, job: Job, card: Card, cached_share: float) -> None:
        job.attempts += 1
        attempt = Attempt(
            f"{self._id_prefix}-{self.term}-{next(self._dispatches)}",
            card,
            streamed=job.streams and self.can_stream and not card.box.legacy,
            started_at=self.now,
            first_seq=job.transcript.next_seq,
            continues=job.text_so_far(),
        )
        self.run(job, attempt, resume=False, cached=cached_share * job.prompt)

    def run(self, job: Job, attempt: Attempt, *, resume: bool, cached: float = 0) -> None:
        self._occupy(job, attempt, cached)
        job.note_writer(attempt.card)
        if job.doom:
            self.fail(job, job.doom)
        else:
            self._dispatch(job, resume=resume)

    def _dispatch(self, job: Job, *, resume: bool) -> None:
        assert job.attempt is not None
        frame = job.dispatch_frame(self.now, self._limits.deadline_s, self.term, resume=resume)
        if receipts := self._receipts_for(job.attempt.card.box):
            frame.payload["done"] = receipts
        self.actions.append(frame)

    def _receipts_for(self, box: Box) -> list[str]:
        self._owed_since.pop(box, None)
        receipts, box.receipts = box.receipts, []
        return receipts

    def _retry(self, job: Job, cause: BoxOfflineError) -> None:
        assert job.attempt is not None
        if job.attempts >= self._limits.attempts:
            why = f"That was the last try (limit attempts: {self._limits.attempts})."
            self._end(job, failure_frame(job.key, BoxOfflineError(f"{cause.message} {why}")))
            return
        node = job.attempt.card.box.report.node  # not the cause: an engine may quote the prompt
        self.actions.append(RequestNote("failover", {"node": node}, request_id=job.key[1]))
        self.history.failovers += 1
        job.note_try(cause.code, self.now)
        job.failed_on.add(job.attempt.card)
        self._release(job)
        self._enqueue(job, ahead=True)

    def _stop_engine(self, attempt: Attempt | None, follows: str | None = None) -> None:
        if attempt is not None and not attempt.card.box.legacy:
            self.actions.append(
                cancel_frame(attempt.id, attempt.card.box.address, self.term, follows)
            )

    def _end(self, job: Job, response: Frame) -> None:
        if job.takes_slot:
            self.history.add(job, response.payload, self.now)
        self.forget(job)
        job.transcript.response = response
        self.respond(response, job.model)
        self.finished.keep(job.key, job.transcript, self.now)
