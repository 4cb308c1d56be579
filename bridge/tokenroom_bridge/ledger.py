"""Where each job is, waiting or running, and what it takes up there. It sends nothing."""

from collections import Counter

from tokenroom_bridge.jobs import Attempt, Job, JobKey, Requester, digest
from tokenroom_bridge.roster import Run
from tokenroom_bridge.waiting import Queue
from tokenroom_common.transcript import FinishedJobs
from tokenroom_protocol.limits import Limits


class Ledger:
    def __init__(self, limits: Limits) -> None:
        self.now = 0.0
        self.by_digest: dict[str, JobKey] = {}
        self.by_key: dict[JobKey, list[Job]] = {}
        self.running: dict[str, Job] = {}
        self.waiting: dict[str, Queue] = {}
        self.shares: dict[str, Counter[Requester]] = {}
        """For each model, how many slots each requester has."""
        self.held_bytes = 0
        self.finished = FinishedJobs(limits)

    def jobs(self) -> list[Job]:
        return [job for jobs in self.by_key.values() for job in jobs]

    def hold(self, job: Job) -> None:
        self.held_bytes += job.size
        self.by_digest[digest(job.key)] = job.key
        self.finished.forget(job.key)
        self.by_key.setdefault(job.key, []).append(job)
        self._enqueue(job)

    def name(self, job: Job, model: str) -> None:
        self._dequeue(job)
        job.model = model
        self._enqueue(job)

    def forget(self, job: Job) -> None:
        if job.attempt is None:
            self._dequeue(job)
        else:
            self._release(job)
        self.held_bytes -= job.size
        self.by_key[job.key].remove(job)
        if not self.by_key[job.key]:
            del self.by_key[job.key]
            self.by_digest.pop(digest(job.key), None)

    def _occupy(self, job: Job, attempt: Attempt, cached: float) -> None:
        self._dequeue(job)
        job.unsure_until = 0
        job.attempt, job.model = attempt, attempt.card.report.model
        if job.takes_slot:
            card = attempt.card
            expected_s = card.pace.seconds(job.prompt, cached, job.output, card.load + 1)
            tokens = job.pool_demand(card.report.pool) if card.report.pool else 0
            attempt.run = Run(self.now, expected_s, tokens, cached)
            card.begin(attempt.run)
            self._count_share(job, 1)
        attempt.card.box.in_flight_bytes += job.size
        self.running[attempt.id] = job
        if job.crashes:
            attempt.card.suspects[attempt.id] = job.crashes
            for other in attempt.card.suspects if len(attempt.card.suspects) > 1 else ():
                if running := self.running[other].attempt:
                    running.with_other_suspects = True

    def _release(self, job: Job) -> None:
        assert job.attempt is not None
        del self.running[job.attempt.id]
        if job.attempt.run is not None:
            job.attempt.card.end(job.attempt.run, self.now)
            self._count_share(job, -1)
        job.attempt.card.suspects.pop(job.attempt.id, None)
        job.attempt.card.box.in_flight_bytes -= job.size
        job.attempt = None

    def _count_share(self, job: Job, change: int) -> None:
        shares = self.shares.get(job.model) or self.shares.setdefault(job.model, Counter())
        shares[job.requester] += change
        if not shares[job.requester]:
            del shares[job.requester]
        if not shares:
            del self.shares[job.model]
        if queue := self.waiting.get(job.model):
            queue.served(job.requester)

    def _enqueue(self, job: Job, *, ahead: bool = False) -> None:
        self.waiting.setdefault(job.model, Queue()).add(job, ahead=ahead or not job.takes_slot)

    def _dequeue(self, job: Job) -> None:
        self.waiting[job.model].remove(job)
        if not self.waiting[job.model]:
            del self.waiting[job.model]
