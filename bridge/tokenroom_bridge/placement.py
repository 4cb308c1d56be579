"""Which card a job should go to."""

from tokenroom_bridge.jobs import Job
from tokenroom_bridge.roster import Card
from tokenroom_protocol.limits import Limits


def least_in_flight(job: Job, cards: list[Card], now: float, limits: Limits) -> Card | None:
    """None means wait: every card that should have the job is busy, resting or starting."""
    ready = [card for card in cards if card.ready]
    if job.crashes and _would_risk_the_last_card(job, cards, now):
        return None
    # A card that fails at once always looks idle, so a busy untried one is worth waiting for.
    candidates = [card for card in ready if card not in job.failed_on] or ready
    free = [
        card
        for card in candidates
        if (card.has_free_slot or not job.takes_slot)
        and card.resting_until <= now
        and not (job.crashes and any(max(job.crashes, n) > 1 for n in card.suspects.values()))
        and limits.window_admits(card.box.in_flight_bytes, job.size)
    ]
    return min(free, key=lambda card: (card.in_flight, card.last_used), default=None)


def _would_risk_the_last_card(job: Job, cards: list[Card], now: float) -> bool:
    """A request that may have crashed an engine waits for it to return, if only one is left.

    An engine that may just as well have been killed is not waited for long.
    """
    down = [card for card in cards if not card.ready or card.resting_until > now]
    crashed = [card for card in down if card in job.failed_on]
    worth_waiting = now < job.spare_until or any(card.report.crashed for card in crashed)
    return bool(crashed) and len(cards) - len(down) == 1 and worth_waiting
