"""Which cards may have a job at all, and which have room for it now."""

from tokenroom_bridge.jobs import Job
from tokenroom_bridge.roster import Card
from tokenroom_protocol.limits import Limits

_DIRECT_PATIENCE_S = 5


def usable(job: Job, cards: list[Card]) -> list[Card]:
    """If no card has what it needs, any will do: the box then words the refusal."""
    if job.reader_has:
        return []
    if job.transcript.next_seq:
        cards = [card for card in cards if job.could_use(card)]
    if job.needs:
        cards = [card for card in cards if card.may_have(job.needs)] or cards
    return cards


def candidates(job: Job, cards: list[Card], now: float) -> list[Card]:
    """The usable cards that it should go to, now or once they have room."""
    if not job.failed_on:
        return [card for card in cards if card.ready and card.resting_until <= now]
    if job.crashes and _would_risk_the_last_card(job, cards, now):
        return []
    ready = [card for card in cards if card.ready]
    # A card that fails at once always looks idle, so a busy untried one is worth waiting for.
    return [
        card
        for card in [card for card in ready if card not in job.failed_on] or ready
        if card.resting_until <= now
        and not (job.crashes and any(max(job.crashes, n) > 1 for n in card.suspects.values()))
    ]


def has_room(card: Card, job: Job, limits: Limits) -> bool:
    if not limits.window_admits(card.box.in_flight_bytes, job.size):
        return False
    if not card.load or not job.takes_slot:
        return True
    report = card.report
    if report.slots and card.load >= report.slots:
        return False
    return not report.pool or card.pool_used + job.pool_demand(report.pool) <= report.pool


def has_slot(card: Card) -> bool:
    return not card.report.slots or card.load < card.report.slots


def nearest_to_room(job: Job, cards: list[Card]) -> Card | None:
    """Of cards without room for it, the one to keep clear: small jobs would refill it for ever."""

    def lacking(card: Card) -> int:
        pool = card.report.pool
        return card.pool_used + job.pool_demand(pool) - pool if pool else 0

    return min(filter(has_slot, cards), key=lacking, default=None)


def behind_direct_load(job: Job, cards: list[Card], now: float, limits: Limits) -> Card | None:
    """Direct requests can keep every slot full for ever. In the end a job joins their line."""
    if now - job.received_at < _DIRECT_PATIENCE_S or any(card.runs for card in cards):
        return None
    fitting = [card for card in cards if limits.window_admits(card.box.in_flight_bytes, job.size)]
    return min(fitting, key=lambda card: card.load, default=None)


def _would_risk_the_last_card(job: Job, cards: list[Card], now: float) -> bool:
    """A request that may have crashed an engine waits for it to return, if only one is left.

    An engine that may just as well have been killed is not waited for long.
    """
    down = [card for card in cards if not card.ready or card.resting_until > now]
    crashed = [card for card in down if card in job.failed_on]
    worth_waiting = now < job.spare_until or any(card.report.crashed for card in crashed)
    return bool(crashed) and len(cards) - len(down) == 1 and worth_waiting
