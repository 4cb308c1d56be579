"""The jobs that wait for one model. Requesters take turns, so that none can starve the others."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.request import Requester

# A client names its callers itself. Without this bound, it could invent one for every request.
_TURNS_PER_CLIENT = 64

_Lane = OrderedDict[Job, None]  # a dict would get slow as its first entries are removed


@dataclass(slots=True)
class _Party:
    """One member's or client's part of a queue."""

    most_turns: int = _TURNS_PER_CLIENT
    jobs: int = 0
    in_turn: dict[Requester, _Lane] = field(default_factory=dict)
    parked: OrderedDict[Requester, _Lane] = field(default_factory=OrderedDict)
    """Its further callers. They join the turns one by one, as the others are served."""

    def longest_lane(self) -> _Lane:
        """Return the lane with the most jobs. Among equals, the newest parked one comes first."""
        lanes = itertools.chain(reversed(self.parked.values()), self.in_turn.values())
        if self.jobs == len(self.parked) + len(self.in_turn):  # one job each, so none is longer
            return next(lanes, _Lane())
        return max(lanes, key=len)


class Queue:
    def __init__(self) -> None:
        self._ahead = _Lane()
        """Jobs that skip the turns: those that are retried, and those that take no slot."""
        self._lanes: dict[Requester, _Lane] = {}
        self._turns: dict[Requester, None] = {}
        """The requester that was served longest ago comes first."""
        self._parties: dict[Requester, _Party] = {}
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
        if ahead:
            self._ahead[job] = None
            return
        requester = job.request.requester
        if (party := self._parties.get(requester.party)) is None:
            party = self._parties[requester.party] = _Party(1) if requester.member else _Party()
        party.jobs += 1
        if requester not in self._lanes:
            self._lanes[requester] = party.parked[requester] = _Lane()
            self._fill_turns(party)
        self._lanes[requester][job] = None

    def remove(self, job: Job) -> None:
        self._size -= 1
        if job in self._ahead:
            del self._ahead[job]
            return
        requester = job.request.requester
        party, lane = self._parties[requester.party], self._lanes[requester]
        del lane[job]
        party.jobs -= 1
        if not party.jobs:
            del self._parties[requester.party]
        if not lane:
            del self._lanes[requester]
            if party.parked.pop(requester, None) is None:
                del party.in_turn[requester], self._turns[requester]
                self._fill_turns(party)

    def move_to_back(self, requester: Requester) -> None:
        if requester in self._turns:
            party = self._parties[requester.party]
            del self._turns[requester]
            party.parked[requester] = party.in_turn.pop(requester)
            self._fill_turns(party)

    def _fill_turns(self, party: _Party) -> None:
        if party.parked and len(party.in_turn) < party.most_turns:
            requester, lane = party.parked.popitem(last=False)
            party.in_turn[requester], self._turns[requester] = lane, None

    def in_turn(self, running: Mapping[Requester, int]) -> Iterator[Job]:
        """Yield the jobs, first of those with the fewest running. A yielded job may be removed."""
        if self._ahead:
            yield from _each_once(self._ahead, reversed)
        rest: dict[Requester, Iterator[Job]] = {}
        requesters = list(self._turns)
        while requesters:
            turns = [(running.get(who.share, 0), rank, who) for rank, who in enumerate(requesters)]
            heapq.heapify(turns)
            while turns:
                share, rank, who = heapq.heappop(turns)
                if who not in rest:
                    rest[who] = _each_once(self._lanes[who], iter)
                if job := next(rest[who], None):
                    yield job
                    heapq.heappush(turns, (share + 1, rank, who))
            parked = (who for who in self._lanes if who not in rest)
            requesters = list(itertools.islice(parked, len(rest)))

    def job_to_evict_for(self, requester: Requester) -> Job | None:
        """Return the newest job of whoever has more than their share: a party, else a caller."""
        own = self._parties.get(requester.party) or _Party()
        largest = max(self._parties.values(), key=lambda party: party.jobs, default=own)
        is_other_party = largest.jobs > own.jobs + 1
        party = largest if is_other_party else own
        longest = party.longest_lane()
        if is_other_party or len(longest) > len(self._lanes.get(requester, ())) + 1:
            return next(reversed(longest))
        return None


def _each_once(lane: _Lane, order: Callable[[_Lane], Iterable[Job]]) -> Iterator[Job]:
    """Yield a lane's jobs, which may be removed meanwhile. It copies only about as many as used."""
    seen: set[Job] = set()
    while jobs := [j for j in itertools.islice(order(lane), 2 * len(seen) + 1) if j not in seen]:
        seen.update(jobs)
        yield from jobs
