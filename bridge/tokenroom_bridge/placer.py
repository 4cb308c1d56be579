"""Goes through the waiting jobs: starts those that can start, and ends those that never will."""

from tokenroom_bridge import admission
from tokenroom_bridge.jobs import Job
from tokenroom_bridge.pace import Habits
from tokenroom_bridge.policies import LeastInFlight, Policy
from tokenroom_bridge.prefixes import Prefixes
from tokenroom_bridge.roster import Card, Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_bridge.waiting import Queue
from tokenroom_protocol import errors
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.limits import Limits

_LONGEST_LINE = 32  # behind it no job waits for a better card, or overload would leave cards idle
_MOST_PASSED = 48  # bounds the work for one event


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
        scheduler, limits, cards = self._scheduler, self._limits, self._roster.cards_of(model)
        now, habits = scheduler.now, self._roster.habits_of(model)
        policy, passed = self._policy(now, limits), 0
        kept: set[Card] = set()  # for earlier jobs that need more room
        taken: set[frozenset[str]] = set()  # the capabilities whose cards are all busy
        for job in queue.in_turn(scheduler.shares.get(model, {})):
            if not job.doom and (job.unsure_until > now or (job.needs in taken and job.takes_slot)):
                continue
            usable = admission.usable(job, cards)
            if job.doom or not (usable or hopeful):
                scheduler.fail(job, job.doom or self._no_card_for(job))
                continue
            if not usable:
                continue
            job.expect(habits)
            cached = self._prefixes.shares(job.marks) if len(cards) > 1 else {}
            options = admission.candidates(job, usable, now)
            if kept and job.takes_slot:
                options = [card for card in options if card not in kept]
            card = policy.choose(job, options, cached)
            if (card and admission.has_room(card, job, limits)) or (
                not card and (card := admission.behind_direct_load(job, options, now, limits))
            ):
                self._start(job, card, habits, cached.get(card, 0))
                continue
            # What holds up only this job need not hold up the rest.
            if draining := admission.nearest_to_room(job, [card] if card else options):
                kept.add(draining)
            elif not card and not job.failed_on and job.takes_slot:
                if len(usable) == len(cards) or not any(map(admission.has_slot, cards)):
                    return
                taken.add(job.needs)
            passed += 1
            if passed == _LONGEST_LINE:
                policy = LeastInFlight(now, limits)
            elif passed == _MOST_PASSED:
                return

    def _start(self, job: Job, card: Card, habits: Habits, cached_share: float) -> None:
        if job.takes_slot:
            card.last_used = habits.turns = habits.turns + 1
        self._scheduler.start(job, card, cached_share)
        self._prefixes.note(card, job.marks)

    def _no_card_for(self, job: Job) -> TokenroomError:
        if job.reader_has or job.transcript.next_seq:
            hint = job.other_model_hint(self._roster.cards_of(job.model))
            return BoxOfflineError(f"The answer broke off, and no card can continue it.{hint}")
        if job.lost_a_box or job.attempts:
            return BoxOfflineError(f"The last card with {job.model!r} went offline.")
        return errors.model_unavailable(job.model, self._roster.loaded_names())
