"""The ways to choose among a job's cards. An instance lasts for one pass over one queue."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from tokenroom_bridge.admission import has_room
from tokenroom_bridge.jobs import Job
from tokenroom_bridge.roster import Card
from tokenroom_protocol.limits import Limits

_ALIKE = 1.2  # speeds within this factor count as equal, so that noise does not pick a favourite
_WORTH_WAITING = 0.8  # a busy card must promise this much of a free one's time
_NEIGHBOUR_COST = 0.1
_RETRY_AFTER_TURNS = 50
_RETRY_AT_THE_COST_OF_A_CACHE = 200  # a long system prompt makes every request a warm one
_SHORTLIST = 8


@dataclass
class Policy:
    now: float
    limits: Limits

    def choose(self, job: Job, cards: list[Card], cached: Mapping[Card, float]) -> Card | None:
        """None if no card has room. A card without room is one to wait for."""
        raise NotImplementedError


class LeastInFlight(Policy):
    def choose(self, job: Job, cards: list[Card], cached: Mapping[Card, float]) -> Card | None:
        tied = _least_loaded(job, cards, self.limits)
        if len(tied) > 1 and (warm := [card for card in cached if card in tied]):
            most = max(cached[card] for card in warm)
            tied = [card for card in warm if cached[card] == most]
        if len(tied) < 2:
            return tied[0] if tied else None
        if untried := _untried(tied, cards, warm=False):
            return untried
        quick_s = min(map(_USUAL_S, tied)) * _ALIKE
        return min((card for card in tied if card.usual_s <= quick_s), key=_LAST_USED)


@dataclass
class EarliestFinish(Policy):
    _free_in: dict[Card, list[float]] = field(default_factory=dict)
    """For each busy card, when its slots come free, counting the jobs that wait for it."""

    def choose(self, job: Job, cards: list[Card], cached: Mapping[Card, float]) -> Card | None:
        least = _least_loaded(job, cards, self.limits)
        if len(cards) == 1 or not least or not job.takes_slot:
            return least[0] if least else None
        if untried := _untried(least, cards, warm=bool(cached)):
            return untried
        if len(cards) > 3 * _SHORTLIST:
            quick = [heapq.nsmallest(_SHORTLIST, some, key=_USUAL_S) for some in (least, cards)]
            cards = list(dict.fromkeys([*quick[0], *quick[1], *filter(cards.__contains__, cached)]))
        unknown = [card for card in cards if not card.pace.answers]
        if len(unknown) == len(cards):
            return LeastInFlight(self.now, self.limits).choose(job, cards, cached)
        # Until it has answered, a card is taken to be as slow as the slowest.
        stand_in = max(cards, key=_USUAL_S).pace
        options = []
        for card in cards:
            free = has_room(card, job, self.limits)
            pace = card.pace if card.pace.answers else stand_in
            sharing = card.load + free
            had = cached.get(card, 0) * job.prompt
            run_s = pace.seconds(job.prompt, had, job.output, max(sharing, 1))
            cost = run_s * (1 + _NEIGHBOUR_COST * (sharing - 1))
            if not free:
                cost = (self._slots_free_in(card)[0] + cost) / _WORTH_WAITING
            options.append((cost, card.last_used, free, run_s, card))
        _, _, free, run_s, card = min(options, key=lambda option: option[:2])
        if not free:
            heapq.heapreplace(self._free_in[card], self._free_in[card][0] + run_s)
        return card

    def _slots_free_in(self, card: Card) -> list[float]:
        if card not in self._free_in:
            waits = []
            for run in card.runs:
                # One that overruns is likely to go on for a while, which ends the wait for it.
                ran_s = self.now - run.started_at
                waits.append(max(run.expected_s - ran_s, ran_s - run.expected_s, ran_s / 10))
            self._free_in[card] = sorted(waits) or [math.inf]
        return self._free_in[card]


POLICIES: dict[str, type[Policy]] = {
    "least-in-flight": LeastInFlight,
    "earliest-finish": EarliestFinish,
}
_LOAD, _LAST_USED, _USUAL_S = attrgetter("load"), attrgetter("last_used"), attrgetter("usual_s")


def _least_loaded(job: Job, cards: list[Card], limits: Limits) -> list[Card]:
    if idle := [card for card in cards if not card.load and not card.box.in_flight_bytes]:
        return idle
    free = [card for card in cards if has_room(card, job, limits)]
    fewest = min(map(_LOAD, free), default=0)
    return [card for card in free if card.load == fewest]


def _untried(free: list[Card], cards: list[Card], *, warm: bool) -> Card | None:
    """An idle card whose speed is unknown, or was measured so long ago that it may be wrong."""
    oldest = min(free, key=_LAST_USED)
    passed_over = max(map(_LAST_USED, cards)) - oldest.last_used
    tries, turns = (1, _RETRY_AT_THE_COST_OF_A_CACHE) if warm else (2, _RETRY_AFTER_TURNS)
    is_due = oldest.started < tries or passed_over > turns * len(cards)
    return oldest if is_due and not oldest.load else None
