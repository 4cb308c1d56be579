"""Runs the planner when something has changed, and turns its plan into messages to the boxes."""

import itertools

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, LogEntry
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.request import RequestKey
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.library import listing
from tokenroom_bridge.library.documents import Documents
from tokenroom_bridge.library.facts import Fetch, Load, Obstacle, Plan, Unload
from tokenroom_bridge.library.observer import Observer
from tokenroom_bridge.library.options import Survey
from tokenroom_bridge.library.planner import plan
from tokenroom_bridge.placement.eligibility import sleepers_for
from tokenroom_bridge.placement.resting import resting_error
from tokenroom_protocol import errors, messages
from tokenroom_protocol.cards import ModelInfo, ModelState, instance_id
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.library import KeepLoaded, Step, StepAction
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.count import CountRequest


class LibraryManager:
    def __init__(
        self, address: str, jobs: JobTable, dispatcher: Dispatcher, roster: Roster, limits: Limits
    ) -> None:
        self.documents = Documents(limits)
        self.unloadable: set[str] = set()
        """The models with requests for which the last plan has found no place."""
        self._jobs = jobs
        self._dispatcher = dispatcher
        self._roster = roster
        self._limits = limits
        self._observer = Observer(jobs, roster)
        self._step_ids = (f"{address}-{number}" for number in itertools.count(1))
        self._unconfirmed: dict[str, tuple[str, float]] = {}
        """By node: the last step that it was sent and has not reported on, and when."""
        self._last_steps: dict[tuple[str, str | None], tuple[object, float]] = {}
        """By node and card: the last step, and when it was sent. Old ones are dropped."""
        self._held: set[Card] = set()
        self._planned_for: set[str] = set()
        """What `_lacking` gave at the last step."""
        self._awaited: list[Card] = []
        """The busy cards that those wait for."""
        self._listing: list[ModelInfo] | None = None
        self._waits: dict[str, str] = {}
        self._reasons: dict[tuple[str, str, str], str] = {}

    def follow_boxes(self, now: float) -> list[Action]:
        """Take note of the boxes' reports. A standby does so too, to be ready for a takeover."""
        documents, before, self._listing = self.documents, self.documents.digest, None
        live = [box for box in self._roster.boxes.values() if box.lost_at is None]
        actions = documents.follow(live, now, may_offer=self._dispatcher.active)
        if documents.digest != before:
            entries = documents.library.by_name
            self._observer.set_entries(entries)
            self._roster.set_library({n: listing.unloaded(e) for n, e in entries.items()})
            if not entries:
                self._hold(set())
            actions.append(LogEntry("library", {"version": documents.library.version}))
        if not self._dispatcher.active and documents.digest:
            self._hold(set())
            self._observer.observe(documents.digest, now)
        return actions

    def note_request(self, request: messages.ClusterRequest, now: float) -> None:
        if not self._observer.entries:
            return
        for job in self._jobs.by_key.get(RequestKey(request.sender, request.request_id), ()):
            if job.takes_slot and (use := self._observer.uses.get(job.model)):
                use.asked_at, self._listing = now, None
                if job.request.keep_alive_s is not None:
                    use.keep_alive_s = job.request.keep_alive_s

    def note_wish(self, wish: KeepLoaded, now: float) -> None:
        if use := self._observer.uses.get(wish.model):
            is_ready = any(card.ready for card in self._roster.model(wish.model).cards)
            is_over = is_ready or wish.seconds == 0
            use.wanted_until = now if is_over else now + self._limits.box_silence_s
            use.asked_at, self._listing = now, None
            if wish.seconds is not None:
                use.keep_alive_s = wish.seconds

    @property
    def cannot_wait(self) -> bool:
        """Whether to plan before the next tick. In a large room, each request is too often."""
        is_new = not self._lacking() <= self._planned_for
        return is_new or any(not card.load for card in self._awaited)

    def step(self, now: float, *, expect_boxes: bool) -> list[Action]:
        """Plan, and carry the plan out. With `expect_boxes`, no request is refused yet."""
        if not self._observer.entries:
            return []
        actions: list[Action] = []
        self._listing, self._awaited = None, []
        self._planned_for = self._lacking()
        facts = self._observer.observe(self.documents.digest, now)
        # With some boxes' cards out of sight, a load could be planned twice, or refused in vain.
        if self._awaits_reports(now) or self.documents.is_spreading:
            return actions
        planned = plan(facts, self._limits)
        self._waits, self.unloadable = planned.waits, set(planned.refusals)
        cards = (self._card(hold.place.node, hold.place.gpu, hold.model) for hold in planned.holds)
        self._hold({*filter(None, cards), *self._cards_leaving_in(planned)})
        users = (self._card(place.node, place.gpu, model) for model, place in planned.awaited)
        self._awaited = [card for card in users if card and card.load]
        self._reasons = {key: why for key, why in self._reasons.items() if self._card(*key)}
        since = now - self._limits.heartbeat_s
        self._last_steps = {key: last for key, last in self._last_steps.items() if last[1] > since}
        for step in planned.steps:
            actions += self._send(step, now)
        boxes = self._roster.boxes.values()
        if not expect_boxes and not any(b.lost_at is not None and b.report.library for b in boxes):
            for name, obstacle in planned.refusals.items():
                for job in self._jobs.waiting.get(name, ()):
                    if not sleepers_for(job, self._roster):
                        error = resting_error(job, self._roster) or self._error(job, obstacle)
                        actions += self._dispatcher.fail(job, error, now)
        return actions

    def expire(self, now: float) -> list[Action]:
        """End the requests that have waited for a load until their deadline, and say for what."""
        late = errors.timed_out(self._limits.deadline_s).message
        return [
            action
            for name, wait in self._waits.items()
            for job in (self._jobs.waiting.get(name, ()) if self._roster.may_load(name) else ())
            if job.deadline <= now
            for action in self._dispatcher.fail(
                job, errors.RequestTimeoutError(f"{late} {name!r} is not loaded yet: {wait}"), now
            )
        ]

    def listing(self, now: float) -> list[ModelInfo]:
        models, observer = self._roster.listing(), self._observer
        if not observer.entries:
            return models
        if self._listing is not None:
            return self._listing
        survey = Survey(observer.observe(self.documents.digest, now), self._limits)

        def describe(info: ModelInfo) -> ModelInfo:
            if (model := survey.facts.models.get(name := info.model)) is None:
                return info
            if not info.is_loaded:
                info = listing.unloaded(observer.entries[name], observer.uses[name].last_report)
            info = listing.with_state(info, model, survey, self._waits.get(name), self._reasons)
            boxes = self._roster.sleeping.values()
            sleeping = (box.node for box in boxes if box.has(name) and box.rests_until is None)
            if info.state == ModelState.UNAVAILABLE and (node := min(sleeping, default=None)):
                return listing.asleep(info, node)
            return info

        self._listing = list(map(describe, models))
        return self._listing

    def answer_without_loading(self, now: float) -> list[Action]:
        """End the requests that are not worth a load: token counts, and those sure to fail."""
        actions: list[Action] = []
        for name in sorted(self._lacking()):
            capabilities = self._observer.entries[name].traits.capabilities
            for job in self._jobs.waiting[name]:
                kind, demand = job.request.kind, job.request.demand
                if job.pending_error:
                    actions += self._dispatcher.fail(job, job.pending_error, now)
                elif kind.takes_slot and not kind.suits(capabilities):
                    actions += self._dispatcher.fail(job, unsupported(name, [kind.name]), now)
                elif "vision" in demand.capabilities and "vision" not in capabilities:
                    actions += self._dispatcher.fail(job, unsupported(name, ["vision"]), now)
                elif kind.request is CountRequest:
                    count = CountRequest.from_payload(job.request.work.fields | {"model": name})
                    actions += self._dispatcher.end(job, count.estimate(), now)
        return actions

    def _lacking(self) -> set[str]:
        """Return the library's models that have requests and no card."""
        return set(filter(self._roster.may_load, self._jobs.waiting))

    def _awaits_reports(self, now: float) -> bool:
        for node, (step_id, sent_at) in list(self._unconfirmed.items()):
            box = self._roster.live_box(instance_id(node))
            report = box and box.report.library
            is_overdue = now - sent_at >= self._limits.box_silence_s
            if not report or report.last_step == step_id or is_overdue:
                del self._unconfirmed[node]
        return bool(self._unconfirmed)

    def _cards_leaving_in(self, planned: Plan) -> list[Card]:
        """These must get no request before their box has reported that they are leaving."""
        leaving = [
            self._card(step.place.node, step.place.gpu, model)
            for step in planned.steps
            if not isinstance(step, Fetch)
            for model in (step.evict if isinstance(step, Load) else [step.model])
        ]
        return list(filter(None, leaving))

    def _hold(self, cards: set[Card]) -> None:
        for card in self._held ^ cards:
            card.hold(card in cards)
        self._held = cards

    def _card(self, node: str, gpu: str, model: str) -> Card | None:
        box = self._roster.live_box(instance_id(node))
        return box.cards.get((gpu, model)) if box else None

    def _send(self, planned: Fetch | Load | Unload, now: float) -> list[Action]:
        evict: tuple[str, ...] = ()
        match planned:
            case Fetch():
                action, node, gpu = StepAction.FETCH, planned.node, None
            case Load():
                action, node, gpu = StepAction.LOAD, planned.place.node, planned.place.gpu
                evict = planned.evict
                self._reasons[node, planned.place.gpu, planned.model] = planned.reason
            case Unload():
                action, node, gpu = StepAction.UNLOAD, planned.place.node, planned.place.gpu
        if (box := self._roster.live_box(instance_id(node))) is None:
            return []
        # A step that had no effect would otherwise be repeated as fast as the box can report.
        content, last = (action, planned.model, evict), self._last_steps.get((node, gpu))
        if last and last[0] == content:
            return []
        self._last_steps[node, gpu] = content, now
        step = Step(
            id=next(self._step_ids),
            term=self._dispatcher.term,
            digest=self.documents.digest,
            action=action,
            model=planned.model,
            gpu=gpu,
            evict=list(evict),
        )
        self._unconfirmed[node] = step.id, now
        entry = LogEntry(f"library_{action}", {"model": step.model, "node": node, "gpu": gpu})
        return [messages.LibraryStep(to=box.address, step=step), entry]

    def _error(self, job: Job, obstacle: Obstacle) -> errors.TokenroomError:
        message = f"The model {job.model!r} cannot be loaded. {obstacle.reason}"
        if job.text.next_seq or job.attempts.count:
            return errors.BoxOfflineError(f"The answer broke off. {message}")
        if obstacle.is_failure:
            return errors.ModelError(message)
        loaded = [info.model for info in self._roster.listing() if info.is_loaded]
        return errors.ModelUnavailableError(message, {"available": loaded})
