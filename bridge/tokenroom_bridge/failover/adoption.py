"""Asks boxes which jobs they hold, and carries on with those that another bridge started."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Attempt, Job
from tokenroom_bridge.jobs.request import Request, RequestKey
from tokenroom_bridge.jobs.states import JobEvent
from tokenroom_bridge.jobs.streamed_text import StreamedText
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_protocol import messages
from tokenroom_protocol.cards import CardReport
from tokenroom_protocol.frames import Role
from tokenroom_protocol.jobs import JobInfo
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawWork


@dataclass
class Adoption:
    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _limits: Limits
    _unanswered: set[str] = field(default_factory=set)
    """The addresses of the boxes whose lists of jobs are still to come."""
    _asked_at_takeover: set[str] = field(default_factory=set)
    """Those that we keep waiting for after a disconnect, since they may be redialling."""
    _asked_at: float = 0.0

    def is_complete(self, clock: Clock) -> bool:
        """Return whether the boxes have answered. Until then, any waiting job may be running."""
        return not self._unanswered or clock.listened - self._asked_at >= self._limits.box_silence_s

    def ask_all(self, clock: Clock) -> list[Action]:
        # A box that has only just left may be on its way to another relay, with its jobs.
        recently = clock.listened - self._limits.box_silence_s
        boxes = [b for b in self._roster.boxes.values() if b.heard_at > recently and not b.legacy]
        self._unanswered, self._asked_at = {box.address for box in boxes}, clock.listened
        self._asked_at_takeover = set(self._unanswered)
        return [messages.ListJobs(to=Role.BOXES, term=self._dispatcher.term)]

    def ask(self, box: Box, clock: Clock) -> list[Action]:
        if box.legacy:
            return []
        if self.is_complete(clock):
            self._unanswered.clear()
        self._unanswered.add(box.address)
        self._asked_at = clock.listened
        return [messages.ListJobs(to=box.address, term=self._dispatcher.term)]

    def box_lost(self, box: Box, *, may_be_redialling: bool) -> None:
        if not (may_be_redialling and box.address in self._asked_at_takeover):
            self._unanswered.discard(box.address)

    def take_end_of_jobs(self, message: messages.EndOfJobs) -> None:
        self._unanswered.discard(message.sender or "")
        self._asked_at_takeover.discard(message.sender or "")

    def take_held_job(self, held: messages.HeldJob, now: float) -> list[Action]:
        """Adopt a job that a box holds, or tell the box to drop it if it is stale."""
        attempt_id, info, jobs = held.request_id, held.job, self._jobs
        box = next((b for b in self._roster.boxes.values() if b.address == held.sender), None)
        if box is None or attempt_id in jobs.running:
            return []
        key = RequestKey(info.reply_to, info.request_id)
        work = RawWork(held.work.fields | {"requester": info.requester})
        request = Request.of(key, work.read(), now, self._limits)
        # Programs reuse ids, so only the same input makes it the same request.
        same = [j for j in jobs.by_key.get(key, []) if j.request.work.has_same_input(request.work)]
        job = next((j for j in same if j.is_untried or self._runs_older_attempt(j, info)), None)
        if job is None:
            if same or jobs.finished.get(key) or self._dispatcher.is_ours(attempt_id):
                return [self._dispatcher.drop(attempt_id, box.address)]
            jobs.add(job := Job.of(request, self._limits))
        if actions := self._dispatcher.stop(job.attempt):
            jobs.requeue(job, now, ahead=True)
        model = request.work.model or "?"
        job.deadline = now + min(info.deadline_ms / 1000, self._limits.deadline_s)
        job.attempts.count, job.attempts.excused = 1, max(info.attempt - 1, 0)
        job.text = StreamedText(key.request_id, info.first_seq, info.continues, info.written_by)
        job.update_needs(self._roster.model(model))
        card = box.cards.get((held.gpu, model)) or Card(box, CardReport(model=model, gpu=held.gpu))
        attempt = Attempt(attempt_id, card, request.streams, now, info.first_seq, info.continues)
        jobs.start(job, JobEvent.ADOPT, attempt)
        if job.pending_error:
            return actions + self._dispatcher.fail(job, job.pending_error, now)
        return [*actions, self._dispatcher.box_request(job, now, resume=True)]

    def _runs_older_attempt(self, job: Job, info: JobInfo) -> bool:
        """Return whether we adopted an attempt from which the last bridge had already moved on."""
        is_adopted = job.attempt is not None and not self._dispatcher.is_ours(job.attempt.id)
        return is_adopted and job.attempts.total < info.attempt
