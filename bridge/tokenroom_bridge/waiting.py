"""The jobs that wait for one model, and whose turn it is."""

import heapq
from collections.abc import Iterator, Mapping

from tokenroom_bridge.jobs import Job, Requester


class Queue:
    def __init__(self) -> None:
        self._ahead: dict[Job, None] = {}
        self._lanes: dict[Requester, dict[Job, None]] = {}
        """The requester that was served longest ago comes first."""
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Job]:
        return iter([*self._ahead, *(job for lane in self._lanes.values() for job in lane)])

    def rivals_of(self, job: Job) -> int:
        """A job that takes no slot does not wait for those that do."""
        return self._size if job.takes_slot else len(self._ahead)

    def add(self, job: Job, *, ahead: bool) -> None:
        self._size += 1
        (self._ahead if ahead else self._lanes.setdefault(job.requester, {}))[job] = None

    def remove(self, job: Job) -> None:
        self._size -= 1
        if job in self._ahead:
            del self._ahead[job]
            return
        del self._lanes[job.requester][job]
        if not self._lanes[job.requester]:
            del self._lanes[job.requester]

    def served(self, requester: Requester) -> None:
        if requester in self._lanes:
            self._lanes[requester] = self._lanes.pop(requester)

    def in_turn(self, running: Mapping[Requester, int]) -> Iterator[Job]:
        """Requesters with fewer jobs running go first. Each job may be removed once it is given."""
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

    def excess_over(self, requester: Requester) -> Job | None:
        """The newest job of whoever has far more waiting than this requester."""
        longest = max(self._lanes.values(), key=len, default={})
        if len(longest) <= len(self._lanes.get(requester, ())) + 1:
            return None
        return next(reversed(longest))
