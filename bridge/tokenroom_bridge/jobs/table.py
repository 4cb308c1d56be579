"""Holds every job, changes its state, and counts what it takes up on its card. It sends nothing."""

from collections import Counter

from tokenroom_bridge.boxes.card import SlotUse
from tokenroom_bridge.jobs.held_bytes import HeldBytes
from tokenroom_bridge.jobs.job import Attempt, Job
from tokenroom_bridge.jobs.queue import Queue
from tokenroom_bridge.jobs.request import Requester, RequestKey
from tokenroom_bridge.jobs.states import JobEvent
from tokenroom_common.transcript import FinishedTranscripts
from tokenroom_protocol.jobs import ReceivedText
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Message


class JobTable:
    def __init__(self, limits: Limits) -> None:
        self.by_key: dict[RequestKey, list[Job]] = {}
        self.by_digest: dict[str, RequestKey] = {}
        self.running: dict[str, Job] = {}
        """By the id of their attempt."""
        self.waiting: dict[str, Queue] = {}
        """By model. Orphaned jobs are here too."""
        self.slots_used: dict[str, Counter[Requester]] = {}
        """For each model, how many slots each requester has."""
        self.held = HeldBytes(limits.waiting_bytes)
        self.finished = FinishedTranscripts(limits)
        self._new_orphans: dict[Job, None] = {}

    @property
    def held_bytes(self) -> int:
        return self.held.total

    def all(self) -> list[Job]:
        return [job for jobs in self.by_key.values() for job in jobs]

    def answered_by(self, message: Message, attempt_id: str) -> Job | None:
        """Return an attempt's job, unless the message is from a member whose box is another."""
        job = self.running.get(attempt_id)
        if message.member is None or job is None or job.attempt is None:
            return job
        return job if job.attempt.card.box.member == message.member else None

    def add(self, job: Job) -> None:
        key = job.request.key
        self.held.add(job.request.requester, job.request.size)
        self.by_digest[job.request.digest] = key
        self.finished.forget(key)
        self.by_key.setdefault(key, []).append(job)
        self._enqueue(job)

    def set_model(self, job: Job, model: str) -> None:
        self._dequeue(job)
        job.model = model
        self._enqueue(job)

    def note_client_chunks(self, job: Job, chunks: int) -> None:
        """Note how many chunks of a job that is not running its client has from elsewhere."""
        lacks_text = chunks > job.text.next_seq
        job.change(JobEvent.LACK_CLIENT_TEXT if lacks_text else JobEvent.HAVE_CLIENT_TEXT)
        if chunks:
            self._new_orphans[job] = None

    def pop_orphans(self) -> list[Job]:
        """Return the jobs that have been found to have such chunks since the last call."""
        orphans, self._new_orphans = self._new_orphans, {}
        return list(orphans)

    def set_received(self, job: Job, received: ReceivedText | None) -> None:
        size_before, job.received = job.received.size if job.received else 0, received
        self.held.add(job.request.requester, (received.size if received else 0) - size_before)

    def start(self, job: Job, event: JobEvent, attempt: Attempt, cached_tokens: float = 0) -> None:
        job.change(event)
        self._new_orphans.pop(job, None)
        self._dequeue(job)
        card, needs = attempt.card, job.needs
        job.attempt, job.model, job.not_before = attempt, card.report.model, 0
        job.text.note_writer(card.identity)
        self.running[attempt.id] = job
        card.box.in_flight_bytes += job.request.size
        if job.takes_slot:
            expected_s = card.speed.seconds(
                needs.prompt_tokens, cached_tokens, needs.output_tokens, card.load + 1
            )
            tokens = job.pool_demand(card.report.pool) if card.report.pool else 0
            attempt.slot = SlotUse(attempt.started_at, expected_s, tokens, cached_tokens)
            card.take_slot(attempt.slot)
            self._count_slot(job, 1)
        if job.attempts.crashes:
            card.crash_suspects[attempt.id] = job.attempts.crashes
            for other in card.crash_suspects if len(card.crash_suspects) > 1 else ():
                if running := self.running[other].attempt:
                    running.ran_beside_other_suspects = True

    def requeue(self, job: Job, now: float, *, ahead: bool) -> None:
        job.change(JobEvent.REQUEUE)
        self._release(job, now)
        job.go_on_from_client()  # an adopted attempt may end before it has repeated its chunks
        self._enqueue(job, ahead=ahead)

    def end(self, job: Job, now: float) -> None:
        job.change(JobEvent.END)
        self._new_orphans.pop(job, None)
        if job.attempt is None:
            self._dequeue(job)
        else:
            self._release(job, now)
        key = job.request.key
        if job.received:
            self.set_received(job, None)
        self.held.add(job.request.requester, -job.request.size)
        self.by_key[key].remove(job)
        if not self.by_key[key]:
            del self.by_key[key]
            self.by_digest.pop(job.request.digest, None)

    def _release(self, job: Job, now: float) -> None:
        attempt, job.attempt = job.attempt, None
        assert attempt is not None
        del self.running[attempt.id]
        if attempt.slot is not None:
            attempt.card.free_slot(attempt.slot, now)
            self._count_slot(job, -1)
        attempt.card.crash_suspects.pop(attempt.id, None)
        attempt.card.box.in_flight_bytes -= job.request.size

    def _count_slot(self, job: Job, change: int) -> None:
        requester = job.request.requester
        used = self.slots_used.get(job.model) or self.slots_used.setdefault(job.model, Counter())
        used[share := requester.share] += change
        if not used[share]:
            del used[share]
        if not used:
            del self.slots_used[job.model]
        if queue := self.waiting.get(job.model):
            queue.move_to_back(requester)

    def _enqueue(self, job: Job, *, ahead: bool = False) -> None:
        self.waiting.setdefault(job.model, Queue()).add(job, ahead=ahead or not job.takes_slot)

    def _dequeue(self, job: Job) -> None:
        self.waiting[job.model].remove(job)
        if not self.waiting[job.model]:
            del self.waiting[job.model]
