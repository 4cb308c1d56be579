"""Decides which cards can serve a job at all, and which of those it should go to."""

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.boxes.roster import Model, Roster
from tokenroom_bridge.boxes.sleeping_box import SleepingBox
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.states import JobState
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.work.base import Continues


def can_serve(job: Job, card: Card) -> bool:
    """Return whether the card can serve the job, however busy it is.

    This is the only place that decides it. What a card does not report counts in its favour,
    but for features: an older box would ignore an option that it does not know.
    """
    needs, report, text = job.needs, card.report, job.text
    if card.left_out or job.state is JobState.ORPHANED:
        return False
    if report.capabilities is not None and not needs.capabilities.issubset(report.capabilities):
        return False
    if 0 < report.ctx < needs.ctx:
        return False
    is_loading = report.state == CardState.LOADING
    # A box learns what a card can do only once it has loaded.
    may_get_features = is_loading and report.features is not None
    if not (may_get_features or job.request.features.issubset(report.features or ())):
        return False
    if report.ctx < needs.min_ctx and (report.ctx or not is_loading):
        return False
    if not text.next_seq:
        return True
    # The client has text, so the card must continue it. A fresh start would be a second answer.
    if text.is_by_another_model(card.identity):
        return False
    abilities = list(Continues) if is_loading else report.continues
    return job.request.demand.can_be_continued_by(abilities, has_reasoning=text.has_reasoning)


def eligible_cards(job: Job, model: Model) -> list[Card]:
    return [card for card in model.cards if can_serve(job, card)]


def sleepers_for(job: Job, roster: Roster) -> list[SleepingBox]:
    """Return the sleeping boxes that could serve the job once they are woken."""

    def could_serve(box: SleepingBox) -> bool:
        if cards := [card for card in box.cards if card.report.model == job.model]:
            return any(can_serve(job, card) for card in cards)
        info = box.loadable.get(job.model)
        return info is not None and job.request.kind.suits(info.capabilities)

    return [box for box in roster.sleeping.values() if box.rests_until is None and could_serve(box)]


def other_model_hint(job: Job, model: Model) -> str:
    """Return a sentence for an error if a card cannot continue the job because of its weights."""
    if any(job.text.is_by_another_model(card.identity) for card in model.cards):
        return f" Another card has a different model as {job.model!r}; see `tokenroom status`."
    return ""


def preferred_cards(job: Job, eligible: list[Card], now: float) -> list[Card]:
    """Return the ready cards that the job should go to, now or once they have room."""
    failed_on, crashes = job.attempts.failed_on, job.attempts.crashes
    if len(eligible) > 1 and any(card.report.hosted for card in eligible):  # the last resort
        local = [card for card in eligible if not card.report.hosted]
        eligible = local if any(card.ready for card in local) else eligible
    if not failed_on:
        return [card for card in eligible if card.ready and card.paused_until <= now]
    if crashes and _would_risk_the_last_card(job, eligible, now):
        return []
    ready = [card for card in eligible if card.ready]
    # A card that fails at once always looks idle, so a busy untried card is worth waiting for.
    return [
        card
        for card in [card for card in ready if card not in failed_on] or ready
        if card.paused_until <= now
        # Suspects of a second crash run apart, so that a third crash shows which is to blame.
        and not (crashes and any(max(crashes, n) > 1 for n in card.crash_suspects.values()))
    ]


def _would_risk_the_last_card(job: Job, cards: list[Card], now: float) -> bool:
    """Return whether a job that may have crashed an engine should wait for that engine's return.

    It waits if only one card is left, but not for long if the engine may have been killed.
    """
    down = [card for card in cards if not card.ready or card.paused_until > now]
    crashed = [card for card in down if card in job.attempts.failed_on]
    is_certain = any(card.report.crashed for card in crashed)
    worth_waiting = is_certain or now < job.attempts.spare_last_card_until
    return bool(crashed) and len(cards) - len(down) == 1 and worth_waiting
