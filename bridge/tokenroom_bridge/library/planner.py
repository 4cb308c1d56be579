"""The planner: `plan(facts)` says what to fetch, load and unload. It has no state and no clock.

It sees only places without a pin, so it cannot touch one. docs/library.md explains its rules.
"""

from tokenroom_bridge.library.facts import (
    Facts,
    Fetch,
    Hold,
    Load,
    ModelFacts,
    PlaceFacts,
    Plan,
    Resident,
    Unload,
)
from tokenroom_bridge.library.options import Option, Survey, fits_beside
from tokenroom_protocol.limits import Limits


def plan(facts: Facts, limits: Limits) -> Plan:
    planner, models = _Planner(Survey(facts, limits), limits), facts.models.values()
    waiting = [model for model in models if model.waiting_s is not None]
    for model in sorted(waiting, key=lambda model: -(model.waiting_s or 0)):
        planner.serve_requests(model)
    others = [model for model in models if model.waiting_s is None]
    for rule in (planner.keep_copies, planner.add_copy_for_queue, planner.unload_unused):
        for model in others:
            rule(model)
    return planner.plan


class _Planner:
    def __init__(self, survey: Survey, limits: Limits) -> None:
        self.plan = Plan()
        self._survey = survey
        self._limits = limits
        self._changed: set[PlaceFacts] = set()
        """The places that this plan has a step for. A box changes one thing on each at a time."""
        self._promised: dict[PlaceFacts, list[Resident]] = {}
        """For each place that a model waits for: who will be on it then."""

    def serve_requests(self, model: ModelFacts) -> None:
        """Load a model that has requests and no card, where it can answer soonest."""
        if obstacle := self._survey.obstacle(model):
            self.plan.refusals[model.name] = obstacle
            return
        options = list(self._survey.options(model))

        def rank(option: Option) -> tuple[object, ...]:
            must_wait = option.must_wait or not self._is_open(option, model)
            is_held = any(victim.held for victim in option.victims)
            # A chat model is so much slower on the CPU that a GPU is worth waiting for.
            is_slow = model.chats and option.place.is_cpu
            return is_slow, must_wait, not is_held, option.drawbacks, option.tie_breakers

        now = min((option for option in options if option.on_disk), key=rank, default=None)
        later = min((option for option in options if not option.on_disk), key=rank, default=None)
        # Do not make a request wait for a copy. But have the files on the better card next time.
        if later and (
            now is None or (later.drawbacks < now.drawbacks and not later.place.fetching)
        ):
            self._fetch(model, later)
        if now:
            self._take(model, now, "It was asked for.")

    def keep_copies(self, model: ModelFacts) -> None:
        """Restore `--copies`, and spread them over boxes. Only idle models give way to that."""
        if not model.copies or self._is_loading(model):
            return
        nodes = self._survey.nodes_of(model)
        if len(set(nodes)) + model.lost_copies >= model.copies:
            return
        lacks_one = len(nodes) + model.lost_copies < model.copies
        options = [
            option
            for option in self._survey.options(model)
            if (lacks_one or option.place.node not in nodes) and self._harms_nobody(option)
        ]
        if options:
            best = min(options, key=lambda option: (option.place.node in nodes, _rank(option)))
            self._add_copy(model, best, f"`--copies {model.copies}` keeps it.")
        elif lacks_one:
            obstacle = self._survey.obstacle(model)
            self.plan.waits[model.name] = obstacle.reason if obstacle else "The cards are in use."

    def add_copy_for_queue(self, model: ModelFacts) -> None:
        """Add a copy on an idle card, once a queue has lasted longer than a load takes."""
        if model.queued_s is None or any(step.model == model.name for step in self.plan.steps):
            return
        copies = self._survey.copies[model.name]
        lasted_s = min([model.queued_s, *(resident.loaded_s for _, resident in copies)])
        if lasted_s < max(self._limits.extra_copy_after_s, model.load_s):
            return
        # A copy on the CPU would make some of a GPU's requests slower than waiting does.
        may_use_cpu = any(place.is_cpu for place, _ in copies) or all(
            place.is_cpu for place in self._survey.facts.places
        )
        options = [
            option
            for option in self._survey.options(model)
            if (may_use_cpu or not option.place.is_cpu) and self._harms_nobody(option)
            if not any(resident.running for resident in option.place.residents)
            if all(victim.idle_s >= self._limits.library_turn_s for victim in option.victims)
        ]
        if options:
            self._add_copy(model, min(options, key=_rank), "It is an extra copy, for a queue.")

    def unload_unused(self, model: ModelFacts) -> None:
        """Unload what has been idle for its time, and an extra copy whose queue has ended."""
        survey = self._survey
        copies = survey.copies.get(model.name)
        if not copies or model.queued_s is not None or self._is_loading(model):
            return
        movable = [(p, r) for p, r in copies if (p, model.name) not in survey.kept]
        limit_s = model.idle_limit_s
        unused = [
            (place, resident)
            for place, resident in movable
            if limit_s is not None and resident.idle_s >= limit_s and not resident.running
        ]
        has_extra = len(survey.nodes_of(model)) > max(model.copies, 1)
        if not unused and has_extra and model.calm_s >= self._limits.extra_copy_calm_s:
            unused = sorted(movable, key=lambda c: (not c[1].held, not c[0].is_cpu, c[1].loaded_s))
            del unused[1:]
        for place, resident in unused:
            if resident.running:
                self.plan.holds.append(Hold(model.name, place))
            elif place not in self._changed and not place.is_changing:
                self._changed.add(place)
                self.plan.steps.append(Unload(model.name, place))

    def _add_copy(self, model: ModelFacts, option: Option, reason: str) -> None:
        if option.on_disk:
            self._take(model, option, reason)
        elif model.has_source:
            self._fetch(model, option)
        else:
            self.plan.waits[model.name] = "No box that is online has its files."

    def _take(self, model: ModelFacts, option: Option, reason: str) -> None:
        """Load the model, or else wait for the place and have its residents finish."""
        name, place, victims = model.name, option.place, option.victims
        is_open = self._is_open(option, model)
        if is_open:
            now = [resident for resident in place.residents if resident not in victims]
            self._promised[place] = [
                *self._promised.get(place, now),
                Resident(name, place.needs[name]),
            ]
        if is_open and not option.must_wait:
            self._changed.add(place)
            evict = tuple(r.model for r in place.residents if r in victims or r.leaving)
            self.plan.steps.append(Load(name, place, evict, f"{reason} {_why_there(option)}"))
            return
        if is_open and not option.is_protected:
            self.plan.holds += [Hold(victim.model, place) for victim in victims]
        self.plan.awaited += [(victim.model, place) for victim in victims]
        users = ", ".join(repr(victim.model) for victim in victims) or "another load"
        self.plan.waits[name] = f"It waits for {users} on card {place.gpu} of {place.node!r}."

    def _fetch(self, model: ModelFacts, option: Option) -> None:
        if model.name not in self._survey.fetching:
            self.plan.steps.append(Fetch(model.name, option.place.node))
        node = self._survey.fetching.get(model.name, option.place.node)
        self.plan.waits[model.name] = f"{node!r} is fetching its files."

    def _is_open(self, option: Option, model: ModelFacts) -> bool:
        """Return whether a load would leave room for the models that have waited longer."""
        place = option.place
        if place not in self._promised:
            return place not in self._changed
        is_in_the_way = option.victims or not fits_beside(place, model.name, self._promised[place])
        return not (place in self._changed or is_in_the_way)

    def _harms_nobody(self, option: Option) -> bool:
        """Return whether the models that would give way have no requests."""
        models = self._survey.facts.models
        return not option.is_protected and not any(
            victim.running or (victim.model in models and models[victim.model].queued_s is not None)
            for victim in option.victims
        )

    def _is_loading(self, model: ModelFacts) -> bool:
        return any(resident.loading for _, resident in self._survey.copies[model.name])


def _rank(option: Option) -> tuple[object, ...]:
    """Order the places for a copy that no request waits for."""
    return option.drawbacks, not option.on_disk, option.tie_breakers


def _why_there(option: Option) -> str:
    if option.victims:
        return f"It took the place of {', '.join(repr(v.model) for v in option.victims)}."
    if others := [repr(r.model) for r in option.place.residents]:
        return f"It fitted beside {', '.join(others)}."
    return "The card was empty, and its box had the files."
