"""The jobs that wait for one model. Requesters take turns, so that none can starve the others."""

import heapq
from collections.abc import Iterator, Mapping

from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.request import Requester


class Queue:
    def __init__(self) -> None:
        self._ahead: dict[Job, None] = {}
        """Jobs that skip the turns: those that are retried, and those that take no slot."""
        self._lanes: dict[Requester, dict[Job, None]] = {}
        """The requester that was served longest ago comes first."""
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Job]:
        return iter([*self._ahead, *(job for lane in self._lanes.values() for job in lane)])

    def length_for(self, job: Job) -> int:
        """Return how many jobs this one would wait with. One without a slot passes the lanes."""
        return self._size if job.takes_slot else len(self._ahead)

    def add(self, job: Job, *, ahead: bool) -> None:
        self._size += 1
        (self._ahead if ahead else self._lanes.setdefault(job.request.requester, {}))[job] = None

    def remove(self, job: Job) -> None:
        self._size -= 1
        if job in self._ahead:
            del self._ahead[job]
            return
        requester = job.request.requester
        del self._lanes[requester][job]
        if not self._lanes[requester]:
            del self._lanes[requester]

    def move_to_back(self, requester: Requester) -> None:
        if requester in self._lanes:
            self._lanes[requester] = self._lanes.pop(requester)

    def in_turn(self, running: Mapping[Requester, int]) -> Iterator[Job]:
        """Yield the jobs, first of those with the fewest running. A yielded job may be removed."""
        yield from reversed(list(self._ahead))
        turns = [(running.get(who, 0), rank, who) for rank, who in enumerate(self._lanes)]
        heapq.heapify(turns)
        rest: dict[Requester, Iterator[Job]] = {}
        while turns:
            share, rank, who = heapq.heappop(turns)
            if who not in rest:
                rest[who] = iter(list(self._lanes[who]))
            if job := next(rest[who], None):
                yield job
                heapq.heappush(turns, (share + 1, rank, who))

    def job_to_evict_for(self, requester: Requester) -> Job | None:
        """Return the newest job of the requester with the most, if that has more than its share."""
        longest = max(self._lanes.values(), key=len, default={})
        if len(longest) <= len(self._lanes.get(requester, ())) + 1:
            return None
        return next(reversed(longest))
