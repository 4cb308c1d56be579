"""Goes through the waiting jobs: starts those that can start, and ends those that never will."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.boxes.roster import Model, Roster
from tokenroom_bridge.events import Action
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.states import JobState
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.placement import capacity, eligibility
from tokenroom_bridge.placement.line_contents import LineContents
from tokenroom_bridge.placement.line_delay import LineDelay
from tokenroom_bridge.placement.policies import LeastInFlight, Policy
from tokenroom_bridge.placement.prefix_cache import PrefixCache
from tokenroom_bridge.placement.resting import resting_error
from tokenroom_protocol import errors
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.limits import Limits

# Once this many jobs are skipped, the rest take any free card, or cards would stay idle.
_MOST_WAITING_BY_CHOICE = 32
_MOST_SKIPPED = 48  # bounds the work for one event
# A pass goes past more jobs than this only now and then, or a flood would cost a pass per request.
_SHORT_PASS_JOBS = 64
_PAUSE_PER_JOB_S = 0.0002
_UPGRADE_ADVICE = "A box that holds it runs an older release. Upgrade tokenroom there."


@dataclass
class Placer:
    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _policy: type[Policy]
    _limits: Limits
    _prefix_cache: PrefixCache = field(default_factory=PrefixCache)
    _line_contents: LineContents = field(init=False)
    _long_pass_at: dict[str, float] = field(default_factory=dict)
    """By model: when its queue was last gone through to its end."""

    def __post_init__(self) -> None:
        self._line_contents = LineContents(self._limits)

    def place(self, now: float, *, expect_boxes: bool) -> list[Action]:
        """Place what can be placed. With `expect_boxes`, a job without a card keeps waiting."""
        actions: list[Action] = []
        if "" in self._jobs.waiting and (self._roster.has_models or not expect_boxes):
            for job in self._jobs.waiting[""]:
                try:
                    default = self._roster.default_model(job.request.kind, job.request.features)
                    self._jobs.set_model(job, default)
                except errors.ModelUnavailableError:
                    error = resting_error(job, self._roster) or self._unavailable("")
                    actions += self._dispatcher.fail(job, error, now)
                except TokenroomError as refusal:
                    actions += self._dispatcher.fail(job, refusal, now)
        for name in list(self._jobs.waiting):
            model = self._roster.model(name)
            may_get_cards = expect_boxes or model.may_return or self._roster.may_load(name)
            if model.cards or not may_get_cards:
                actions += self._place_queue(name, model, now, may_get_cards=may_get_cards)
        return actions

    def _place_queue(
        self, name: str, model: Model, now: float, *, may_get_cards: bool
    ) -> list[Action]:
        actions: list[Action] = []
        policy, skipped = self._policy(now, self._limits), 0
        reserved: set[Card] = set()  # for earlier jobs that need more room
        blocked: set[object] = set()  # the needs whose cards are all busy
        for job in self._in_turn(name, model, now):
            if job.pending_error:
                actions += self._dispatcher.fail(job, job.pending_error, now)
                continue
            job.update_needs(model)
            needs = (job.request.features, job.needs.capabilities, job.needs.ctx)
            if job.not_before > now or (needs in blocked and job.takes_slot):
                continue
            if not (eligible := eligibility.eligible_cards(job, model)):
                if not may_get_cards and not eligibility.sleepers_for(job, self._roster):
                    actions += self._dispatcher.fail(job, self._no_card_error(job, model), now)
                continue
            cards = eligibility.preferred_cards(job, eligible, now)
            if reserved and job.takes_slot:
                cards = [card for card in cards if card not in reserved]
            choice, started = self._try_to_start(job, model, cards, policy)
            if started:
                actions += started
                continue
            # What holds up this job need not hold up the jobs behind it.
            if card := capacity.card_to_reserve(job, [choice] if choice else cards):
                reserved.add(card)
            elif not choice and not job.attempts.failed_on and job.takes_slot:
                blocked.add(needs)
                if eligible == model.cards or not any(map(capacity.has_free_slot, model.cards)):
                    break
            if (skipped := skipped + 1) == _MOST_SKIPPED:
                break
            policy = (
                LeastInFlight(now, self._limits) if skipped == _MOST_WAITING_BY_CHOICE else policy
            )
        return actions

    def _in_turn(self, name: str, model: Model, now: float) -> Iterator[Job]:
        """Yield a model's waiting jobs. Soon after a long pass, only the first and the newest."""
        queue, passed = self._jobs.waiting[name], 0
        for job in queue.in_turn(self._jobs.slots_used.get(name, {})):
            length = len(queue)
            yield job
            if len(queue) < length or (passed := passed + 1) != _SHORT_PASS_JOBS:
                continue
            last = self._long_pass_at.get(name, -math.inf)
            is_recent = now - last < length * _PAUSE_PER_JOB_S
            if is_recent and all(card.freed_at < last for card in model.cards):
                newest = next(reversed(self._jobs.by_key.values()))[-1]
                if newest.attempt is None and newest.model == name:
                    yield newest
                return
            waiting = self._jobs.waiting
            self._long_pass_at = {m: at for m, at in self._long_pass_at.items() if m in waiting}
            self._long_pass_at[name] = now

    def _try_to_start(
        self, job: Job, model: Model, cards: list[Card], policy: Policy
    ) -> tuple[Card | None, list[Action]]:
        """Return the policy's choice, and the actions that start the job if that card has room."""
        prefixes, now = job.request.prefixes, policy.now
        cached = self._prefix_cache.shares(prefixes) if len(model.cards) > 1 else {}
        card = policy.choose(job, cards, cached, LineDelay(job, self._line_contents, now))
        if card and not capacity.has_room(card, job, self._limits):
            return card, []
        if not (card := card or capacity.card_to_queue_at(job, cards, now, self._limits)):
            return None, []
        if job.takes_slot:
            card.last_used = model.stats.started = model.stats.started + 1
        actions = self._dispatcher.start(job, card, cached.get(card, 0), now)
        self._prefix_cache.note(card, prefixes)
        if len(model.cards) > 1:
            self._line_contents.note(job.request, card.box, now)
        return card, actions

    def _no_card_error(self, job: Job, model: Model) -> TokenroomError:
        has_begun = job.state is JobState.ORPHANED or job.text.next_seq
        if (has_begun or not model.cards) and (error := resting_error(job, self._roster)):
            return error
        if has_begun:
            hint = eligibility.other_model_hint(job, model)
            return BoxOfflineError(f"The answer broke off, and no card can continue it.{hint}")
        if model.offers and not job.needs.features_seen:
            missing = min((job.request.features - o.features for o in model.offers), key=len)
            is_old = any(card.report.features is None for card in model.cards)
            return unsupported(job.model, missing, _UPGRADE_ADVICE if is_old else "")
        if model.cards:
            return BoxOfflineError(f"No card with {job.model!r} that suits this request is online.")
        if job.attempts.lost_a_box or job.attempts.count:
            return BoxOfflineError(f"The last card with {job.model!r} went offline.")
        return self._unavailable(job.model)

    def _unavailable(self, name: str) -> TokenroomError:
        loaded = [info.model for info in self._roster.listing() if not info.rest]
        return errors.model_unavailable(name, loaded, self._roster.lost_nodes(name))
