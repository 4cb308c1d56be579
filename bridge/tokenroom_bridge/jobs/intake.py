"""Takes what clients send: new requests, resumed ones and cancels."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.quarantine import Quarantine
from tokenroom_bridge.jobs.request import Request, RequestKey
from tokenroom_bridge.jobs.streamed_text import Agreement
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_common.transcript import Transcript
from tokenroom_protocol import errors, messages
from tokenroom_protocol.errors import OverloadedError, RequestCancelledError
from tokenroom_protocol.frames import check_request_id
from tokenroom_protocol.jobs import ReceivedText, begins_with
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawWork
from tokenroom_protocol.work.base import Result


@dataclass
class Intake:
    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _quarantine: Quarantine
    _limits: Limits
    closed: bool = False
    """Set while the bridge is stopping. It then refuses new requests."""
    _away_since: dict[str, float] = field(default_factory=dict)
    """The clients that have disconnected while they had jobs."""

    def take_request(self, message: messages.ClusterRequest, now: float) -> list[Action]:
        """Accept or resume a request. Raise a TokenroomError to refuse it."""
        key, seq = RequestKey(message.sender, message.request_id), message.resume_from
        check_request_id(key.request_id, self._limits)
        if message.error:
            raise message.error
        if seq is not None and (repeats := self._resume(key, seq, message, now)) is not None:
            return repeats
        work, received = message.work, message.received
        if received and not work.model:
            work = RawWork(work.fields | {"model": received.model})
        job = self._new_job(key, work, message.member, now)
        return self._accept(job, now) + self._follow_client(job, message, now)

    def take_copy(self, message: messages.RequestCopy, now: float) -> list[Action]:
        """On a standby, accept a request that only the active bridge had."""
        key = RequestKey(message.client, message.request_id)
        if self._dispatcher.active or key in self._jobs.by_key:
            return []
        check_request_id(key.request_id, self._limits)
        return self._accept(self._new_job(key, message.work, message.for_member, now), now)

    def take_cancel(self, message: messages.ClusterCancel, now: float) -> list[Action]:
        jobs = self._jobs.by_key.get(RequestKey(message.sender, message.request_id), [])
        return self._cancel(jobs.copy(), "The request was cancelled.", now)

    def heard_from(self, address: str | None) -> None:
        self._away_since.pop(address or "", None)

    def peer_left(self, address: str, clock: Clock) -> None:
        if any(key.client == address for key in self._jobs.by_key):
            self._away_since[address] = clock.listened

    def tick(self, clock: Clock) -> list[Action]:
        """Cancel the jobs of clients that have stayed away."""
        timeout_s = self._limits.resume_s
        gone = {a for a, since in self._away_since.items() if clock.listened - since >= timeout_s}
        for address in gone:
            del self._away_since[address]
        jobs = [job for job in self._jobs.all() if job.request.key.client in gone] if gone else []
        why = f"The requester stayed away (limit resume_s: {timeout_s:g})."
        return self._cancel(jobs, why, clock.now)

    def _cancel(self, jobs: list[Job], why: str, now: float) -> list[Action]:
        error = RequestCancelledError(why)
        return [action for job in jobs for action in self._dispatcher.fail(job, error, now)]

    def _resume(
        self, key: RequestKey, seq: int, message: messages.ClusterRequest, now: float
    ) -> list[Action] | None:
        """Return what the client lacks from `seq` on, or None if we do not know the request."""
        if jobs := self._jobs.by_key.get(key):
            actions = self._follow_client(jobs[-1], message, now)
            return actions + _repeat(key, jobs[-1].text.transcript, seq)
        transcript = self._jobs.finished.get(key)
        if transcript is None or _is_another_answer(transcript, message):
            return None
        return _repeat(key, transcript, seq)

    def _follow_client(
        self, job: Job, message: messages.ClusterRequest, now: float
    ) -> list[Action]:
        """Take what a request says about its client, and about the chunks that it has."""
        job.client_takes_batches = message.takes_batches
        job.client_takes_progress = message.takes_progress
        seq, received, actions = message.resume_from or 0, message.received, []
        if received and self._may_continue(job, received):
            actions = self._take_received(job, received, now)
        if job.is_untried:
            self._jobs.note_client_chunks(job, seq)
            # An earlier bridge may have finished the answer, which can then be repeated.
            from_earlier_bridge = seq and self._dispatcher.term > 1
            job.not_before = now + self._limits.bridge_silence_s if from_earlier_bridge else 0
        return actions

    def _may_continue(self, job: Job, received: ReceivedText) -> bool:
        """Return whether to go on from this text. A standby is told again when it takes over."""
        if not (self._dispatcher.active and job.request.streams and self._limits.attempts > 1):
            return False
        # A frozen relay may deliver an older message late.
        is_outdated = job.received is not None and received.chunks < job.received.chunks
        return not is_outdated and self._jobs.held.has_room_for(
            job.request.requester, received.size
        )

    def _take_received(self, job: Job, received: ReceivedText, now: float) -> list[Action]:
        """Make the job go on from its client's text. Whatever we have, that cannot be undone."""
        if (agreement := job.text.compare(received)) is Agreement.COVERS:
            return []
        self._jobs.set_received(job, received)
        if (attempt := job.attempt) is None:
            job.go_on_from_client()
            if received.model and not job.model:
                self._jobs.set_model(job, received.model)
            return []
        is_writer = self._dispatcher.is_adopted(job) and job.attempts.total >= received.attempt
        if agreement is Agreement.LAGS and is_writer:
            return []  # its box is about to repeat those chunks
        job.attempts.excuse_last()
        job.attempts.record(attempt, RequestCancelledError.code, now)
        self._jobs.requeue(job, now, ahead=True)
        return self._dispatcher.stop(attempt)

    def _new_job(self, key: RequestKey, work: RawWork, member: str | None, now: float) -> Job:
        if self.closed:
            raise OverloadedError("The bridge is stopping. Retry soon.")
        work.size(self._limits)  # refuses a huge request before the slower validation
        job = Job.of(Request.of(key, work.read(), now, self._limits, member), self._limits)
        if not job.model and self._dispatcher.active and self._roster.has_models:
            job.model = self._roster.default_model(job.request.kind, job.request.features)
        return job

    def _accept(self, job: Job, now: float) -> list[Action]:
        limits, actions = self._limits, []
        if not self._jobs.held.has_room_for(job.request.requester, job.request.size):
            raise errors.overloaded("waiting_bytes", limits.waiting_bytes)
        self._quarantine.check(job, now)
        queue = self._jobs.waiting.get(job.model)
        if queue and queue.length_for(job) >= limits.waiting_per_model:
            # One requester must not shut the others out by filling the queue.
            full = errors.overloaded("waiting_per_model", limits.waiting_per_model)
            may_evict = self._dispatcher.active and job.takes_slot
            if not (evicted := may_evict and queue.job_to_evict_for(job.request.requester)):
                raise full
            actions = self._dispatcher.fail(evicted, full, now)
        self._jobs.add(job)
        return actions


def _repeat(key: RequestKey, transcript: Transcript, seq: int) -> list[Action]:
    client, request_id = key
    repeats: list[Action] = [
        messages.ClusterChunks(to=client, chunks=[chunk]) for chunk in transcript.chunks(seq)
    ]
    if outcome := transcript.outcome:
        repeats += [messages.ClusterResponse(request_id=request_id, to=client, outcome=outcome)]
    return repeats


def _is_another_answer(finished: Transcript, message: messages.ClusterRequest) -> bool:
    """Return whether a finished answer does not begin with the text that its client has."""
    if message.received is None or finished.outcome is None:
        return False
    result = finished.outcome.read(message.work.kind.result)
    return isinstance(result, Result) and not begins_with(result.as_delta(), message.received)
