"""Takes what clients send: new requests, resumed ones and cancels."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.quarantine import Quarantine
from tokenroom_bridge.jobs.request import Request, RequestKey
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_protocol import errors, messages
from tokenroom_protocol.errors import OverloadedError, RequestCancelledError
from tokenroom_protocol.frames import check_request_id
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawWork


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
        job = self._new_job(key, message.work, now)
        job.client_takes_batches = message.takes_batches
        job.client_takes_progress = message.takes_progress
        actions = self._accept(job, now)
        self._note_client_text(job, now, has_text=bool(seq))
        return actions

    def take_copy(self, message: messages.RequestCopy, now: float) -> list[Action]:
        """On a standby, accept a request that only the active bridge had."""
        key = RequestKey(message.client, message.request_id)
        if self._dispatcher.active or key in self._jobs.by_key:
            return []
        check_request_id(key.request_id, self._limits)
        return self._accept(self._new_job(key, message.work, now), now)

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
        transcript = self._jobs.finished.get(key)
        if jobs := self._jobs.by_key.get(key):
            job = jobs[-1]
            transcript, job.client_takes_progress = job.text.transcript, message.takes_progress
            job.client_takes_batches = message.takes_batches
            if job.is_untried:
                self._note_client_text(job, now, has_text=bool(seq))
        if transcript is None:
            return None
        client, request_id = key
        repeats: list[Action] = [
            messages.ClusterChunks(to=client, chunks=[chunk]) for chunk in transcript.chunks(seq)
        ]
        if outcome := transcript.outcome:
            repeats += [messages.ClusterResponse(request_id=request_id, to=client, outcome=outcome)]
        return repeats

    def _note_client_text(self, job: Job, now: float, *, has_text: bool) -> None:
        self._jobs.note_client_text(job, has_text=has_text)
        # The bridge that sent the text may have finished the answer, and can then repeat it.
        from_earlier_bridge = has_text and self._dispatcher.term > 1
        job.not_before = now + self._limits.bridge_silence_s if from_earlier_bridge else 0

    def _new_job(self, key: RequestKey, work: RawWork, now: float) -> Job:
        if self.closed:
            raise OverloadedError("The bridge is stopping. Retry soon.")
        work.size(self._limits)  # refuses a huge request before the slower validation
        job = Job.of(Request.of(key, work.read(), now, self._limits), self._limits)
        if not job.model and self._dispatcher.active and self._roster.has_models:
            job.model = self._roster.default_model(job.request.kind, job.request.features)
        return job

    def _accept(self, job: Job, now: float) -> list[Action]:
        limits, actions = self._limits, []
        if self._jobs.held_bytes + job.request.size > limits.waiting_bytes:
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
