"""Keeps a standby bridge's copies of requests in step with the active bridge's jobs."""

from tokenroom_bridge.events import Action
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.states import JobState
from tokenroom_bridge.jobs.streamed_text import StreamedText
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_protocol.jobs import BridgeStatus
from tokenroom_protocol.limits import KIB, Limits
from tokenroom_protocol.messages import RequestCopy

_COPIES_PER_HEARTBEAT = 256
_SLOW_LINE_BYTES_PER_S = 32 * KIB


class Standby:
    def __init__(self, jobs: JobTable, limits: Limits) -> None:
        self._jobs = jobs
        self._limits = limits
        self._missed_once: set[Job] = set()
        """The copies that were not on the active bridge's last list of jobs."""
        self._copies_due: dict[tuple[str, str], float] = {}
        """By standby and digest: when a copy that we sent should have arrived on a slow line."""

    def step_down(self, now: float) -> None:
        """Keep only the requests. The boxes keep the output, for the bridge that is active now."""
        for job in self._jobs.all():
            if job.attempt is not None:
                self._jobs.requeue(job, now, ahead=False)
            chunks, job.text = job.text.next_seq, StreamedText(job.request.key.request_id)
            job.attempts.count, job.attempts.excused, job.attempts.tries = 0, 0, []
            self._jobs.set_received(job, None)
            if chunks:
                self._jobs.note_client_chunks(job, chunks)

    def take_over(self, now: float) -> None:
        """After a takeover, give the clients of streams time to say whether they have text."""
        self._missed_once.clear()
        for job in self._jobs.all():
            if job.request.streams and job.request.key.client is not None:
                job.not_before = now + self._limits.box_silence_s
                # We have not seen its chunks, each of which renewed the deadline.
                job.deadline = now + self._limits.deadline_s

    def follow(self, active: BridgeStatus, now: float) -> list[str]:
        """Drop the copies that the active bridge no longer holds. Return the digests we lack."""
        jobs = self._jobs
        for digest in active.done:
            if key := jobs.by_digest.get(digest):
                jobs.end(jobs.by_key[key][0], now)
        if active.holds is None:
            return []
        held = set(active.holds)
        # A newer request may still be on its way to the active bridge.
        older = [j for j in jobs.all() if now - j.request.received_at > self._limits.heartbeat_s]
        missed = [job for job in older if job.request.digest not in held]
        for job in filter(self._missed_once.__contains__, missed):
            jobs.end(job, now)
        self._missed_once = set(missed)
        return sorted(held - jobs.by_digest.keys())[:_COPIES_PER_HEARTBEAT]

    def drop_answered(self, digests: list[str], now: float) -> None:
        """On the active bridge: drop the orphaned jobs whose answers a standby has repeated."""
        for key in filter(None, map(self._jobs.by_digest.get, digests)):
            job = self._jobs.by_key[key][-1]
            if job.state is JobState.ORPHANED or (job.received and job.is_untried):
                self._jobs.end(job, now)

    def copies_for(self, standby: str, lacks: list[str], now: float) -> list[Action]:
        """On the active bridge: return the requests that a standby missed by starting later."""
        copies: list[Action] = []
        size = 0
        self._copies_due = {sent: due for sent, due in self._copies_due.items() if due > now}
        for key in filter(None, map(self._jobs.by_digest.get, lacks[:_COPIES_PER_HEARTBEAT])):
            job = self._jobs.by_key[key][0]
            request = job.request
            is_on_its_way = (standby, request.digest) in self._copies_due
            if not is_on_its_way and self._limits.window_admits(size, request.size):
                size += request.size
                self._copies_due[standby, request.digest] = now + size / _SLOW_LINE_BYTES_PER_S
                copy = RequestCopy(
                    request_id=key.request_id,
                    to=standby,
                    client=key.client,
                    work=request.work.with_options(job.model or None, stream=request.streams),
                    requester=request.requester.caller,
                    for_member=request.requester.member,
                )
                copies.append(copy)
        return copies
