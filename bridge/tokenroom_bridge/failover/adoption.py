"""Asks boxes which jobs they hold, and carries on with those that another bridge started."""

from dataclasses import dataclass, field
from weakref import WeakSet

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Attempt, Job
from tokenroom_bridge.jobs.request import Request, RequestKey
from tokenroom_bridge.jobs.states import JobEvent
from tokenroom_bridge.jobs.streamed_text import Agreement, StreamedText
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
    _answered: WeakSet[Box] = field(default_factory=WeakSet)
    """The boxes that have listed their jobs in this term. They hold nothing unknown to us."""
    _asked_at: float = 0.0

    def is_complete(self, clock: Clock) -> bool:
        """Return whether the boxes have answered. Until then, any waiting job may be running."""
        return not self._unanswered or clock.listened - self._asked_at >= self._limits.box_silence_s

    def may_start_jobs(self, clock: Clock) -> bool:
        """Return whether jobs have waited long enough. Running one twice costs only work."""
        if not self._unanswered or clock.listened - self._asked_at >= self._limits.heartbeat_s:
            return True
        boxes = map(self._roster.live_box_at, self._unanswered)
        return all(box is not None and box.suspected_at is not None for box in boxes)

    def begin_term(self) -> None:
        self._answered.clear()

    def ask_all(self, clock: Clock) -> list[Action]:
        # A box that has only just left may be on its way to another relay, with its jobs.
        recently = clock.listened - self._limits.box_silence_s
        boxes = [b for b in self._roster.boxes.values() if b.heard_at > recently and not b.legacy]
        self._unanswered.clear()
        for box in boxes:
            self._wait_for(box, clock)
        self._asked_at_takeover = set(self._unanswered)
        return [messages.ListJobs(to=Role.BOXES, term=self._dispatcher.term)]

    def ask(self, box: Box, clock: Clock) -> list[Action]:
        if box.legacy:
            return []
        if self.is_complete(clock):
            self._unanswered.clear()
        self._wait_for(box, clock)
        return [messages.ListJobs(to=box.address, term=self._dispatcher.term)]

    def _wait_for(self, box: Box, clock: Clock) -> None:
        """Give a box no jobs until it answers: it may be dead, or full of jobs unknown to us."""
        if box not in self._answered:
            self._unanswered.add(box.address)
            self._asked_at = clock.listened
            _pause(box, clock.now + self._limits.box_silence_s)

    def box_lost(self, box: Box, *, may_be_redialling: bool) -> None:
        if not (may_be_redialling and box.address in self._asked_at_takeover):
            self._unanswered.discard(box.address)

    def take_end_of_jobs(self, message: messages.EndOfJobs) -> None:
        self._unanswered.discard(message.sender or "")
        self._asked_at_takeover.discard(message.sender or "")
        if (box := self._roster.live_box_at(message.sender)) and box not in self._answered:
            self._answered.add(box)
            _pause(box, 0)

    def take_held_job(self, held: messages.HeldJob, now: float) -> list[Action]:
        """Adopt a job that a box holds, or tell the box to drop it if it is stale."""
        attempt_id, info, jobs = held.request_id, held.job, self._jobs
        box = next((b for b in self._roster.boxes.values() if b.address == held.sender), None)
        if box is None or attempt_id in jobs.running:
            return []
        drop: list[Action] = [self._dispatcher.drop(attempt_id, box.address)]
        if self._dispatcher.is_ours(attempt_id):
            return drop
        key = RequestKey(info.reply_to, info.request_id)
        same, request = jobs.by_key.get(key, []), None
        if not held.recalled:
            work = RawWork(held.work.fields | {"requester": info.requester})
            request = Request.of(key, work.read(), now, self._limits, info.member)
            # Programs reuse ids, so only the same input makes it the same request.
            same = [job for job in same if job.request.work.has_same_input(request.work)]
        text = StreamedText(key.request_id, info.first_seq, info.continues, info.written_by)
        if (job := next((j for j in same if self._can_use(j, info, text)), None)) is None:
            if same or request is None or jobs.finished.get(key):
                return drop
            jobs.add(job := Job.of(request, self._limits))
        return self._adopt(job, held, box, text, now)

    def _can_use(self, job: Job, info: JobInfo, text: StreamedText) -> bool:
        """Return whether a reported attempt is the best that we know of for this job."""
        received = job.received
        if received and (
            info.attempt < received.attempt or text.compare(received) is Agreement.DIFFERS
        ):
            return False
        # We may have adopted an attempt from which the last bridge had already moved on.
        return job.is_untried or (
            self._dispatcher.is_adopted(job) and job.attempts.total < info.attempt
        )

    def _adopt(
        self, job: Job, held: messages.HeldJob, box: Box, text: StreamedText, now: float
    ) -> list[Action]:
        info, model = held.job, held.work.model or "?"
        if actions := self._dispatcher.stop(job.attempt):
            self._jobs.requeue(job, now, ahead=True)
        job.deadline = now + min(info.deadline_ms / 1000, self._limits.deadline_s)
        job.attempts.count, job.attempts.excused = 1, max(info.attempt - 1, 0)
        job.text = text
        job.update_needs(self._roster.model(model))
        card = box.cards.get((held.gpu, model)) or Card(box, CardReport(model=model, gpu=held.gpu))
        streamed = held.work.fields.get("stream") is True and job.request.streams
        attempt = Attempt(held.request_id, card, streamed, now, info.first_seq, info.continues)
        self._jobs.start(job, JobEvent.ADOPT, attempt)
        if job.pending_error:
            return actions + self._dispatcher.fail(job, job.pending_error, now)
        return [*actions, self._dispatcher.box_request(job, now, resume=True)]


def _pause(box: Box, until: float) -> None:
    for card in box.cards.values():
        card.paused_until = until
