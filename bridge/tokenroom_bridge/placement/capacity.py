"""Decides whether a card has room for a job now: a free slot, and space in its shared context."""

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.jobs.job import Job
from tokenroom_protocol.limits import Limits

_WAIT_FOR_DIRECT_LOAD_S = 5


def has_room(card: Card, job: Job, limits: Limits) -> bool:
    if not limits.window_admits(card.box.in_flight_bytes, job.request.size):
        return False
    if not card.load or not job.takes_slot:
        return True
    return has_free_slot(card) and _pool_shortfall(card, job) <= 0


def has_free_slot(card: Card) -> bool:
    return not card.report.slots or card.load < card.report.slots


def card_to_reserve(job: Job, cards: list[Card]) -> Card | None:
    """Return the card that is nearest to having room, which small jobs must not keep refilling."""
    free = filter(has_free_slot, cards)
    return min(free, key=lambda card: _pool_shortfall(card, job), default=None)


def card_to_queue_at(job: Job, cards: list[Card], now: float, limits: Limits) -> Card | None:
    """Return a full card to send the job to anyway, if only direct requests keep them all full."""
    waited_s, size = now - job.request.received_at, job.request.size
    if waited_s < _WAIT_FOR_DIRECT_LOAD_S or any(card.slot_uses for card in cards):
        return None
    fitting = [card for card in cards if limits.window_admits(card.box.in_flight_bytes, size)]
    return min(fitting, key=lambda card: card.load, default=None)


def _pool_shortfall(card: Card, job: Job) -> int:
    pool = card.report.pool
    return card.pool_used + job.pool_demand(pool) - pool if pool else 0
