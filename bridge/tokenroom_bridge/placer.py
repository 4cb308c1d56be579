"""Goes through the waiting jobs: starts those that can start, and ends those that never will."""

from tokenroom_bridge import admission
from tokenroom_bridge.jobs import Job
from tokenroom_bridge.policies import Policy
from tokenroom_bridge.prefixes import Prefixes
from tokenroom_bridge.roster import Card, Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_bridge.waiting import Queue
from tokenroom_protocol import errors
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.limits import Limits

_MOST_PASSED = 32  # bounds the work for one event


class Placer:
    def __init__(
        self, scheduler: Scheduler, roster: Roster, policy: type[Policy], limits: Limits
    ) -> None:
        self._scheduler = scheduler
        self._roster = roster
        self._policy = policy
        self._limits = limits
        self._prefixes = Prefixes()

    def place(self, *, expect_boxes: bool) -> None:
        waiting = self._scheduler.waiting
        if "" in waiting and (not expect_boxes or self._roster.default_candidates()):
            self._name_unnamed()
        for model, queue in list(waiting.items()):
            hopeful = expect_boxes or self._roster.awaits(model)
            if self._roster.cards_of(model) or not hopeful:
                self._place_queue(model, queue, hopeful)

    def _name_unnamed(self) -> None:
        for job in self._scheduler.waiting[""]:
            try:
                self._scheduler.name(job, self._roster.default_model())
            except TokenroomError as error:
                self._scheduler.fail(job, error)

    def _place_queue(self, model: str, queue: Queue, hopeful: bool) -> None:
        scheduler, cards = self._scheduler, self._roster.cards_of(model)
        policy, passed = self._policy(scheduler.now, self._limits), 0
        for job in queue.in_turn(scheduler.shares.get(model, {})):
            usable = admission.usable(job, cards)
            if job.unsure_until > scheduler.now and not job.doom:
                continue
            if job.doom or not (usable or hopeful):
                scheduler.fail(job, job.doom or self._no_card_for(job))
                continue
            if not usable:
                continue
            job.expect(self._roster.habits_of(model))
            cached = self._prefixes.shares(job.marks) if len(cards) > 1 else {}
            card = policy.choose(job, admission.candidates(job, usable, scheduler.now), cached)
            if card is not None and admission.has_room(card, job, self._limits):
                self._start(job, card, cached.get(card, 0))
                continue
            # What holds up only this job need not hold up the rest.
            is_alone = card is not None or job.failed_on or len(usable) < len(cards)
            if not is_alone or (passed := passed + 1) >= _MOST_PASSED:
                return

    def _start(self, job: Job, card: Card, cached_share: float) -> None:
        self._scheduler.start(job, card, cached_share)
        self._prefixes.note(card, job.marks)

    def _no_card_for(self, job: Job) -> TokenroomError:
        if job.reader_has or job.transcript.next_seq:
            return BoxOfflineError("The answer broke off, and no card can continue it.")
        if job.lost_a_box or job.attempts:
            return BoxOfflineError(f"The last card with {job.model!r} went offline.")
        return errors.model_unavailable(job.model, self._roster.loaded_names())
