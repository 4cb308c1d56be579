"""Runs jobs on boxes: sends each attempt, passes its chunks on, and ends the job."""

import itertools

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action
from tokenroom_bridge.jobs import responses
from tokenroom_bridge.jobs.history import History
from tokenroom_bridge.jobs.job import Attempt, Job, milliseconds
from tokenroom_bridge.jobs.states import JobEvent
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_protocol import errors, features, messages
from tokenroom_protocol.errors import ModelNotLoadedError, TokenroomError
from tokenroom_protocol.frames import WHOLE_FRAME_BYTES
from tokenroom_protocol.jobs import Dispatch, JobInfo
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.base import Result
from tokenroom_protocol.work.embed import EmbedResult

_MOST_UNACKNOWLEDGED = 128  # their ids must fit into the envelope of a dispatch
_ENVELOPE_BYTES = 128  # of a response's frame, without the id and the addresses


class Dispatcher:
    def __init__(self, address: str, jobs: JobTable, roster: Roster, limits: Limits) -> None:
        self.history = History()
        self.active = False
        """False on a standby, which holds requests but sends nothing for them."""
        self.term = 0
        self.relay_passes_chunks = False
        self._address = address
        self._jobs = jobs
        self._roster = roster
        self._limits = limits
        self._attempt_numbers = itertools.count(1)
        self._unacknowledged: dict[Box, tuple[float, list[str]]] = {}
        """For each box: the finished attempts that we have not yet acknowledged, and since when."""

    def start(self, job: Job, card: Card, cached_share: float, now: float) -> list[Action]:
        """Begin a new attempt. If the client already has text, the card continues that."""
        job.attempts.count += 1
        attempt = Attempt(
            f"{self._address}-{self.term}-{next(self._attempt_numbers)}",
            card,
            streamed=job.request.streams and self.relay_passes_chunks and not card.box.legacy,
            started_at=now,
            first_seq=job.text.next_seq,
            continues=job.text.so_far(),
        )
        self._jobs.start(job, JobEvent.DISPATCH, attempt, cached_share * job.needs.prompt_tokens)
        return [self.box_request(job, now, resume=False)]

    def box_request(self, job: Job, now: float, *, resume: bool) -> messages.BoxRequest:
        """Return the message that starts a job's attempt, or asks for the rest of its output."""
        attempt, key = job.attempt, job.request.key
        assert attempt is not None
        box = attempt.card.box
        info = JobInfo(
            reply_to=key.client,
            request_id=key.request_id,
            requester=job.request.requester.caller or "",
            member=job.request.requester.member,
            attempt=job.attempts.total,
            deadline_ms=milliseconds(job.deadline - now),
            chunk_deadline_ms=milliseconds(self._limits.deadline_s),
            first_seq=attempt.first_seq,
            continues=attempt.continues,
            written_by=job.text.written_by if attempt.continues else None,
        )
        _, done = self._unacknowledged.pop(box, (now, None))
        return messages.BoxRequest(
            request_id=attempt.id,
            to=box.address,
            target=box.report.instance_id,
            work=job.request.work.with_options(job.model, stream=attempt.streamed),
            dispatch=Dispatch(gpu=attempt.card.report.gpu, job=info, term=self.term, done=done),
            resume_from=job.text.next_seq if resume else None,
            takes_batches=True,
            takes_progress=True,
        )

    def send_again(self, now: float, box: Box | None = None) -> list[Action]:
        """Resume the running jobs of one box, or of all, after messages may have been lost."""
        return [
            self.box_request(job, now, resume=True)
            for job in self._jobs.running.values()
            if job.attempt is not None and box in (None, job.attempt.card.box)
        ]

    def take_chunks(self, message: messages.BoxChunks, now: float) -> list[Action]:
        """Pass chunks on in order. Those that came together stay together where they can."""
        actions: list[Action] = []
        batches: dict[str | None, list[messages.Chunk]] = {}
        for chunk in message.chunks:
            job = self._jobs.answered_by(message, chunk.request_id)
            if job is None or job.attempt is None or not job.attempt.streamed:
                continue
            expected, client = job.text.transcript.next_seq, job.request.key.client
            if chunk.seq == expected:
                job.deadline = now + self._limits.deadline_s
                passed = job.text.add(chunk.delta, job.attempts.total, now)
                if job.client_takes_batches:
                    batches.setdefault(client, []).append(passed)
                else:
                    actions.append(messages.ClusterChunks(to=client, chunks=[passed]))
            elif chunk.seq > expected and job.attempt.asked_again_from != expected:
                job.attempt.asked_again_from = expected
                actions.append(self.box_request(job, now, resume=True))
        actions += [messages.ClusterChunks(to=to, chunks=chunks) for to, chunks in batches.items()]
        return actions

    def take_progress(self, message: messages.BoxProgress, now: float) -> list[Action]:
        if job := self._jobs.answered_by(message, message.request_id):
            job.deadline = now + self._limits.deadline_s
            if job.client_takes_progress:
                client, request_id = job.request.key
                return [messages.ClusterProgress(request_id=request_id, to=client)]
        return []

    def read_outcome(self, job: Job, card: Card, raw: RawOutcome) -> Result | TokenroomError:
        """Validate a box's response. Vectors of the wrong model turn into a refusal."""
        outcome = raw.read(job.request.kind.result)
        if isinstance(outcome, EmbedResult):
            # An older box does not report its model, so only its first answer shows a clash.
            if outcome.dimensions and job.request.wants_whole_vectors:
                self._roster.learn_dimensions(card, outcome.dimensions)
            if card.left_out:
                return ModelNotLoadedError(card.left_out)
        return outcome

    def succeed(self, job: Job, attempt: Attempt, result: Result, now: float) -> list[Action]:
        card, slot, prompt = attempt.card, attempt.slot, job.needs.prompt_tokens
        # A continuation wrote only a part of the answer, so it would skew the averages.
        if slot is not None and prompt and not attempt.first_seq:
            stats, waited_s = self._roster.model(job.model).stats, now - slot.started_at
            stats.learn(result, job.request.demand.prompt_tokens)
            concurrency = card.concurrency(slot, now)
            card.speed.learn(result, waited_s, prompt, slot.cached_tokens, concurrency)
            card.usual_s = card.speed.seconds(stats.prompt, 0, stats.output, 1)
        return self.end(job, responses.complete_result(job, result, now), now)

    def fail(self, job: Job, error: TokenroomError, now: float) -> list[Action]:
        """End a job with an error, and stop its engine. A standby only remembers the error."""
        if not self.active:
            job.pending_error = error
            return []
        return self.stop(job.attempt) + self.end(job, error, now)

    def end(self, job: Job, outcome: Result | TokenroomError, now: float) -> list[Action]:
        key = job.request.key
        if isinstance(outcome, TokenroomError):
            outcome = responses.error_for(key, outcome)
            # A gateway names them itself, since its caller's key may hide some models.
            if job.request.requester.caller is None and features.lacking(outcome):
                outcome = features.with_alternatives(outcome, self._roster.listing())
        if job.takes_slot:
            self.history.add(job, outcome, now)
        self._jobs.end(job, now)
        response, ended = responses.respond(key, outcome, job.model)
        job.text.transcript.finish(response.outcome)
        self._jobs.finished.keep(key, job.text.transcript, now)
        return [response, ended]

    def acknowledge(self, job: Job, attempt: Attempt, now: float) -> list[Action]:
        """Let the box forget an attempt whose response has arrived.

        Where it is safe, this waits for the next dispatch, which carries it for free. A takeover
        in between repeats the response, which only clients that take batches know to ignore.
        """
        box, agent = attempt.card.box, attempt.card.box.report.agent
        if job.client_takes_batches and self._left_whole(job) and agent and agent.version >= 2:
            _, attempt_ids = self._unacknowledged.setdefault(box, (now, []))
            if len(attempt_ids) < _MOST_UNACKNOWLEDGED:
                attempt_ids.append(attempt.id)
                return []
        return self.stop(attempt, follows=job.request.key.request_id)

    def _left_whole(self, job: Job) -> bool:
        """Return whether the job's response is so small that no later frame can overtake it."""
        (client, request_id), size = job.request.key, job.text.transcript.outcome_bytes
        names = f"{self._address}{client}{request_id}".encode()
        return 0 < size <= WHOLE_FRAME_BYTES - _ENVELOPE_BYTES - len(names)

    def stop(self, attempt: Attempt | None, follows: str | None = None) -> list[Action]:
        if attempt is None or attempt.card.box.legacy:
            return []
        return [self.drop(attempt.id, attempt.card.box.address, follows)]

    def drop(self, attempt_id: str, box: str, follows: str | None = None) -> messages.DropAttempt:
        return messages.DropAttempt(request_id=attempt_id, to=box, term=self.term, follows=follows)

    def is_ours(self, attempt_id: str) -> bool:
        """Return whether this bridge began the attempt, in its present term."""
        return attempt_id.startswith(f"{self._address}-{self.term}-")

    def is_adopted(self, job: Job) -> bool:
        return job.attempt is not None and not self.is_ours(job.attempt.id)

    def expire(self, now: float) -> list[Action]:
        """End the jobs that are past their deadline, and send acknowledgements that are overdue."""
        self._jobs.finished.expire(now)
        actions: list[Action] = []
        for box, (since, attempt_ids) in list(self._unacknowledged.items()):
            if now - since >= self._limits.heartbeat_s:
                del self._unacknowledged[box]
                actions += [self.drop(attempt_id, box.address) for attempt_id in attempt_ids]
        for job in self._jobs.all():
            if job.deadline <= now:
                actions += self.fail(job, errors.timed_out(self._limits.deadline_s), now)
        return actions
