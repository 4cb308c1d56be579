"""Retries, holds or fails a job whose box is lost, or whose card fails or refuses it."""

from dataclasses import dataclass

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, FailedOver
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Attempt, Job
from tokenroom_bridge.jobs.quarantine import Quarantine
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.placement.eligibility import eligible_cards, other_model_hint
from tokenroom_protocol.errors import (
    BoxOfflineError,
    ContextExceededError,
    ModelNotLoadedError,
    NoModelLoadedError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.limits import Limits


@dataclass
class Retries:
    """Puts jobs back at the head of their queue. The placer then finds them another card."""

    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _quarantine: Quarantine
    _limits: Limits
    failovers: int = 0

    def take_error(
        self, job: Job, attempt: Attempt, error: TokenroomError, now: float
    ) -> list[Action]:
        """Handle the error with which a box has answered an attempt."""
        card = attempt.card
        match error:
            case BoxOfflineError():
                card.paused_until = now + self._limits.heartbeat_s
                job.needs.whole_pool |= error.pool_was_full
                if error.may_have_crashed_engine:
                    return self._take_crash(job, attempt, error, now)
                return self._fail_over(job, attempt, error, now)
            case ModelNotLoadedError() | NoModelLoadedError() | OverloadedError():
                card.paused_until = now + self._limits.heartbeat_s
            case ContextExceededError():
                too_small = max(card.report.ctx, error.ctx, job.needs.min_ctx)
                job.needs.min_ctx = max(error.prompt_tokens, too_small + 1)
                if not too_small or job.needs.min_ctx > job.needs.largest_ctx_seen:
                    return self._dispatcher.end(job, error, now)
            case _:
                return self._dispatcher.end(job, error, now)
        # A refusal is no failover. It is no attempt either, unless the card wrote some text first.
        if job.text.next_seq == attempt.first_seq:
            job.attempts.count -= 1
        self._requeue(job, attempt, error, now)
        return []

    def move_off_lost_boxes(self, now: float) -> list[Action]:
        """Move jobs off lost boxes. A job that no other card can take waits for its box."""
        actions: list[Action] = []
        for job in reversed(list(self._jobs.running.values())):
            if (attempt := job.attempt) is None or attempt.card.box.lost_at is None:
                continue
            box, model = attempt.card.box, self._roster.model(job.model)
            job.update_needs(model)
            others = eligible_cards(job, model)
            may_return = box.key in self._roster.boxes
            has_attempts = job.attempts.count < self._limits.attempts
            offline = f"The box {box.report.node!r} went offline."
            if not may_return and not others and not self._roster.may_load(job.model):
                why = f"{offline} No other could take over.{other_model_hint(job, model)}"
                actions += self._dispatcher.fail(job, BoxOfflineError(why), now)
            elif not may_return or (has_attempts and any(card.ready for card in others)):
                actions += self._dispatcher.stop(attempt)
                actions += self._fail_over(job, attempt, BoxOfflineError(offline), now)
        return actions

    def _take_crash(
        self, job: Job, attempt: Attempt, error: BoxOfflineError, now: float
    ) -> list[Action]:
        job.attempts.crashes += 1
        job.attempts.spare_last_card_until = now + self._limits.box_silence_s
        # The box may take one heartbeat to see the crash, and another to report it.
        attempt.card.paused_until += 2 * self._limits.heartbeat_s
        # If several suspects met at the second crash, each is tried alone before it is blamed.
        if job.attempts.crashes > 1 and not attempt.ran_beside_other_suspects:
            return self._dispatcher.end(job, self._quarantine.add(job, now), now)
        return self._fail_over(job, attempt, error, now)

    def _fail_over(
        self, job: Job, attempt: Attempt, cause: BoxOfflineError, now: float
    ) -> list[Action]:
        if job.attempts.count >= self._limits.attempts:
            why = f"That was the last try (limit attempts: {self._limits.attempts})."
            return self._dispatcher.end(job, BoxOfflineError(f"{cause.message} {why}"), now)
        self.failovers += 1
        self._requeue(job, attempt, cause, now)
        # The cause stays out of the log, because an engine may quote the prompt in it.
        return [FailedOver(job.request.key.request_id, attempt.card.box.report.node)]

    def _requeue(self, job: Job, attempt: Attempt, cause: TokenroomError, now: float) -> None:
        job.attempts.record(attempt, cause.code, now)
        job.attempts.failed_on.add(attempt.card)
        self._jobs.requeue(job, now, ahead=True)
