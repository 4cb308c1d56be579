"""The policies that choose one of a job's cards. docs/placement.md describes them."""

import heapq
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.boxes.speed import CardSpeed, TokenTime
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.placement.capacity import has_room
from tokenroom_bridge.placement.line_delay import NOTICEABLE_S, LineDelay, usual_seconds
from tokenroom_protocol.limits import Limits

_SIMILAR_SPEED = 1.2  # speeds within this factor count as equal, so that noise picks no favourite
_WORTH_WAITING = 0.8  # a busy card must promise to finish in this share of a free card's time
_NEIGHBOUR_COST = 0.1  # for slowing down each request that already runs on the card
_REMEASURE_AFTER_JOBS = 50  # for each card of the model
_REMEASURE_DESPITE_CACHE = 200  # with a long system prompt, every request has a cached prefix
_SHORTLIST = 8
_WORTH_MEASURING_S = 0.25  # how much more time on the line a job may spend to try out a card
_ASSUMED_SPEED = CardSpeed(reading=TokenTime(0.001), writing=TokenTime(0.02))

_LOAD, _LAST_USED, _USUAL_S = attrgetter("load"), attrgetter("last_used"), attrgetter("usual_s")


@dataclass
class Policy:
    """An instance lasts for one pass over one queue."""

    now: float
    limits: Limits

    def choose(
        self, job: Job, cards: list[Card], cached: Mapping[Card, float], line: LineDelay
    ) -> Card | None:
        """Return a card, or None if none has room. The job waits for a card without room.

        `cached` has the share of the prompt that a card should have in its cache.
        """
        raise NotImplementedError


class LeastInFlight(Policy):
    """Chooses the card with the fewest requests. Ties go by line, cached prompt and speed."""

    def choose(
        self, job: Job, cards: list[Card], cached: Mapping[Card, float], line: LineDelay
    ) -> Card | None:
        tied = _least_loaded(job, cards, self.limits)
        if len(tied) > 1 and line.may_differ(tied):
            has_cache = any(card in cached for card in tied)
            near = _near_enough_to_measure(tied, tied, line)
            if not has_cache and (unmeasured := _card_to_measure(near, cards, has_cache=False)):
                return unmeasured
            tied = _without_slow_lines(job, tied, cached, line)
        if len(tied) > 1 and (warm := [card for card in cached if card in tied]):
            most = max(cached[card] for card in warm)
            tied = [card for card in warm if cached[card] == most]
        if len(tied) < 2:
            return tied[0] if tied else None
        if unmeasured := _card_to_measure(tied, cards, has_cache=False):
            return unmeasured
        times = usual_seconds(tied)
        quick_s = min(times) * _SIMILAR_SPEED
        quick = (card for card, usual_s in zip(tied, times, strict=True) if usual_s <= quick_s)
        return min(quick, key=_LAST_USED)


@dataclass
class EarliestFinish(Policy):
    """Chooses the card that should finish first, even if the job must wait for it."""

    _free_in: dict[Card, list[float]] = field(default_factory=dict)
    """For each busy card, when its slots come free, counting the jobs that wait for it."""

    def choose(
        self, job: Job, cards: list[Card], cached: Mapping[Card, float], line: LineDelay
    ) -> Card | None:
        least = _least_loaded(job, cards, self.limits)
        if len(cards) == 1 or not least:
            return least[0] if least else None
        lines_differ = line.may_differ(cards)
        if not job.takes_slot:
            return min(least, key=line.seconds) if lines_differ else least[0]
        near = _near_enough_to_measure(least, cards, line) if lines_differ else least
        if near and (unmeasured := _card_to_measure(near, cards, has_cache=bool(cached))):
            return unmeasured
        if len(cards) > 3 * _SHORTLIST:
            quick = [heapq.nsmallest(_SHORTLIST, some, key=_USUAL_S) for some in (least, cards)]
            quick.append(
                heapq.nsmallest(_SHORTLIST, cards, key=line.seconds) if lines_differ else []
            )
            cards = list(dict.fromkeys(itertools.chain(*quick, filter(cards.__contains__, cached))))
        if not any(card.speed.answers for card in cards):
            return LeastInFlight(self.now, self.limits).choose(job, cards, cached, line)
        # Until it has answered, a card is taken to be as slow as the slowest.
        slowest, prompt = max(cards, key=_USUAL_S).speed, job.needs.prompt_tokens
        options = []
        for card in cards:
            free = has_room(card, job, self.limits)
            speed, concurrency = card.speed if card.speed.answers else slowest, card.load + free
            had = cached.get(card, 0) * prompt
            run_s = speed.seconds(prompt, had, job.needs.output_tokens, max(concurrency, 1))
            run_s += line.beyond_measured(card, speed)
            cost = run_s * (1 + _NEIGHBOUR_COST * (concurrency - 1))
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
            for use in card.slot_uses:
                # A job that overruns is likely to go on for a while, so we stop waiting for it.
                ran_s = self.now - use.started_at
                waits.append(max(use.expected_s - ran_s, ran_s - use.expected_s, ran_s / 10))
            self._free_in[card] = sorted(waits) or [math.inf]
        return self._free_in[card]


POLICIES: dict[str, type[Policy]] = {
    "least-in-flight": LeastInFlight,
    "earliest-finish": EarliestFinish,
}


def _least_loaded(job: Job, cards: list[Card], limits: Limits) -> list[Card]:
    if idle := [card for card in cards if not card.load and not card.box.in_flight_bytes]:
        return idle
    free = [card for card in cards if has_room(card, job, limits)]
    fewest = min(map(_LOAD, free), default=0)
    return [card for card in free if card.load == fewest]


def _without_slow_lines(
    job: Job, cards: list[Card], cached: Mapping[Card, float], line: LineDelay
) -> list[Card]:
    """Return the card that should finish first, and all whose line is about as quick as its own."""
    slowest = max(cards, key=_USUAL_S).speed
    assumed, needs = slowest if slowest.answers else _ASSUMED_SPEED, job.needs

    def whole_s(card: Card) -> float:
        speed = card.speed if card.speed.answers else assumed
        had = cached.get(card, 0) * needs.prompt_tokens
        run_s = speed.seconds(needs.prompt_tokens, had, needs.output_tokens, card.load + 1)
        return run_s + line.beyond_measured(card, speed)

    most_s = line.seconds(min(cards, key=whole_s)) + NOTICEABLE_S
    return [card for card in cards if line.seconds(card) <= most_s]


def _near_enough_to_measure(free: list[Card], cards: list[Card], line: LineDelay) -> list[Card]:
    """Return the free cards whose line is quick enough to try them out with this job."""
    most_s = min(map(line.seconds, cards)) + _WORTH_MEASURING_S
    return [card for card in free if line.seconds(card) <= most_s]


def _card_to_measure(free: list[Card], cards: list[Card], *, has_cache: bool) -> Card | None:
    """Return an idle card whose speed is unknown, or was measured too long ago to be trusted."""
    oldest = min(free, key=_LAST_USED)
    passed_over = max(map(_LAST_USED, cards)) - oldest.last_used
    tries, jobs = (1, _REMEASURE_DESPITE_CACHE) if has_cache else (2, _REMEASURE_AFTER_JOBS)
    is_due = oldest.started < tries or passed_over > jobs * len(cards)
    return oldest if is_due and not oldest.load else None
