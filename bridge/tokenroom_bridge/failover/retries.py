"""Retries, holds or fails a job whose box is silent or lost, or whose card fails or refuses it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenroom_bridge.boxes.card import Box
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock, FailedOver
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Attempt, Job
from tokenroom_bridge.jobs.quarantine import Quarantine
from tokenroom_bridge.jobs.states import JobState
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.placement.eligibility import eligible_cards, other_model_hint, sleepers_for
from tokenroom_protocol.cards import Rest
from tokenroom_protocol.errors import (
    BoxOfflineError,
    ContextExceededError,
    ModelNotLoadedError,
    NoModelLoadedError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.limits import Limits

_MOST_NEEDLESS_MOVES = 2  # after that, a job stays until its box is declared offline
_SLOW_LINE_BYTES_PER_S = 125_000  # assumed for a line that has not been measured
_BOXES_TO_CONFIRM = 3


class _EarlyMove(NamedTuple):
    """A job's move off a box that was only silent, or that may have been redialling."""

    box: Box
    returns_before: int

    @property
    def was_needless(self) -> bool:
        return self.box.returns > self.returns_before


@dataclass
class Retries:
    """Puts jobs back at the head of their queue. The placer then finds them another card."""

    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _quarantine: Quarantine
    _limits: Limits
    failovers: int = 0
    _early_moves: dict[Job, list[_EarlyMove]] = field(default_factory=dict)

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
            offline = f"The box {box.report.node!r} went offline."
            may_get_cards = self._roster.may_load(job.model) or sleepers_for(job, self._roster)
            if not may_return and not others and not may_get_cards:
                why = f"{offline} No other could take over.{other_model_hint(job, model)}"
                actions += self._dispatcher.fail(job, BoxOfflineError(why), now)
            elif may_return and not (self._may_move(job, box) and any(c.ready for c in others)):
                continue
            elif box.may_be_redialling:
                actions += self._move_early(job, attempt, now)
            else:
                actions += self._dispatcher.stop(attempt)
                actions += self._fail_over(job, attempt, BoxOfflineError(offline), now)
        return actions

    def move_off_resting_cards(self, now: float) -> list[Action]:
        """Move jobs off paused and yielded cards if another can take them. That is no failover."""
        actions: list[Action] = []
        resting = [
            j for j in self._jobs.running.values() if j.attempt and j.attempt.card.report.rest
        ]
        for job in reversed(resting):
            assert job.attempt is not None
            attempt, rest = job.attempt, str(job.attempt.card.report.rest)
            job.update_needs(model := self._roster.model(job.model))
            # A box falls asleep only when idle, so such a job has yet to reach it.
            if rest == Rest.ASLEEP or any(card.ready for card in eligible_cards(job, model)):
                job.attempts.excuse_last()
                job.attempts.record(attempt, rest, now)
                self._jobs.requeue(job, now, ahead=True)
                actions += self._dispatcher.stop(attempt)
        return actions

    def move_off_silent_boxes(self, clock: Clock) -> tuple[list[Action], list[Box]]:
        """Move jobs off suspected boxes. Also return the boxes that must first show that they live.

        A job moves only if another box has been heard since. Otherwise the silence may be that of
        a line which both share, or of our own.
        """
        for job in [job for job in self._early_moves if job.state is JobState.ENDED]:
            del self._early_moves[job]
        actions, to_confirm = list[Action](), list[Box]()
        for job in reversed(self._jobs_of_suspected_boxes()):
            assert job.attempt is not None
            attempt, box = job.attempt, job.attempt.card.box
            silent_s = clock.listened - box.heard_at
            if not self._may_move(job, box) or _is_worth_waiting(job, attempt, silent_s, clock.now):
                continue
            job.update_needs(model := self._roster.model(job.model))
            others = [card.box for card in eligible_cards(job, model) if card.ready]
            lately = max(box.suspected_at or 0, clock.listened - self._limits.box_suspect_s)
            if any(other.heard_at >= lately for other in others):
                actions += self._move_early(job, attempt, clock.now)
            else:
                to_confirm += others[:_BOXES_TO_CONFIRM]
        return actions, to_confirm

    def _jobs_of_suspected_boxes(self) -> list[Job]:
        return [
            job
            for job in self._jobs.running.values()
            if job.attempt
            and job.attempt.card.box.suspected_at is not None
            and not job.attempt.card.box.is_offline
        ]

    def _may_move(self, job: Job, box: Box) -> bool:
        """Return whether a job may leave a box that could still return.

        Moves that may yet prove right count here, or a request could take down every box in turn.
        """
        moves = self._early_moves.get(job, [])
        needless = sum(move.was_needless for move in moves)
        if job.attempts.count + len(moves) - needless >= self._limits.attempts:
            return False
        return box.is_offline or needless < _MOST_NEEDLESS_MOVES

    def _move_early(self, job: Job, attempt: Attempt, now: float) -> list[Action]:
        """Queue a job again without blaming it or its card, to which it may even go back."""
        box = attempt.card.box
        self._early_moves.setdefault(job, []).append(_EarlyMove(box, box.returns))
        self.failovers += 1
        job.attempts.excuse_last()
        job.attempts.record(attempt, BoxOfflineError.code, now)
        self._jobs.requeue(job, now, ahead=True)
        moved = FailedOver(job.request.key.request_id, box.report.node)
        return [*self._dispatcher.stop(attempt), moved]

    def _take_crash(
        self, job: Job, attempt: Attempt, error: BoxOfflineError, now: float
    ) -> list[Action]:
        job.attempts.crashes += 1
        job.attempts.spare_last_card_until = now + self._limits.box_silence_s
        # The box may take one heartbeat to see the crash, and another to report it.
        attempt.card.paused_until += 2 * self._limits.heartbeat_s
        if self._is_to_blame(job, attempt, error):
            return self._dispatcher.end(job, self._quarantine.add(job, now), now)
        return self._fail_over(job, attempt, error, now)

    def _is_to_blame(self, job: Job, attempt: Attempt, error: BoxOfflineError) -> bool:
        """Return whether the crashes so far show that the request causes them."""
        attempts = job.attempts
        # If several suspects met at the second crash, each is tried alone before it is blamed.
        if attempts.crashes < 2 or attempt.ran_beside_other_suspects:
            return False
        # A hung engine is given requests until the hang is noticed, so a job that flees one
        # fault can run into a second. It gets one more try, if it has one left.
        if attempts.crashes == 2 and error.engine_hung and attempt.card not in attempts.failed_on:
            return attempts.count >= self._limits.attempts
        return True

    def _fail_over(
        self, job: Job, attempt: Attempt, cause: BoxOfflineError, now: float
    ) -> list[Action]:
        moves = self._early_moves.get(job, [])
        boxes_lost = sum(move.box.is_offline and not move.was_needless for move in moves)
        if job.attempts.count + boxes_lost >= self._limits.attempts:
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


def _is_worth_waiting(job: Job, attempt: Attempt, silent_s: float, now: float) -> bool:
    """Return whether a move would still throw away more than the silence has cost."""
    if job.text.next_seq > attempt.first_seq:
        return False  # another card continues from the text
    age_s = now - attempt.started_at
    rate = attempt.card.box.line.receive_bytes_per_s or _SLOW_LINE_BYTES_PER_S
    may_be_on_its_way = age_s < job.request.size / rate
    return may_be_on_its_way or silent_s < (age_s - silent_s) / 2
