"""Lists the places that could take a model, with what would have to give way on each."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tokenroom_bridge.library.facts import Facts, ModelFacts, Obstacle, PlaceFacts, Resident
from tokenroom_protocol.limits import Limits

_TURN_IN_LOADS = 4  # so that a contested card spends at most a fifth of its time on loading
# A program's next request follows its last answer within moments. That is worth a short wait.
_LINGER_IN_LOADS, _LONGEST_LINGER_S = 0.1, 1
_MOST_SEARCHES = 3  # how many boxes look for files that none reports


class Option(NamedTuple):
    """One way to load a model."""

    place: PlaceFacts
    victims: tuple[Resident, ...]
    on_disk: bool
    is_protected: bool
    """Whether a victim still has its turn."""
    crowds: bool
    """Whether two chat models would compete for the card's time."""
    has_old_copy: bool
    """Whether a copy of the same model has yet to leave the card."""

    @property
    def must_wait(self) -> bool:
        is_busy = any(victim.running for victim in self.victims)
        return is_busy or self.is_protected or self.has_old_copy or self.place.is_changing

    @property
    def drawbacks(self) -> tuple[bool, bool, bool]:
        """The gravest comes first."""
        return self.place.is_cpu, bool(self.victims), self.crowds

    @property
    def tie_breakers(self) -> tuple[float, float, str, str]:
        """Take from the longest idle, and then the fastest card. An unmeasured one gets a try."""
        idle_s = min((victim.idle_s for victim in self.victims), default=math.inf)
        return -idle_s, -(self.place.speed or math.inf), self.place.node, self.place.gpu


class Survey:
    """Answers questions about one set of facts."""

    def __init__(self, facts: Facts, limits: Limits) -> None:
        self.facts = facts
        self._limits = limits
        self.copies: dict[str, list[tuple[PlaceFacts, Resident]]] = defaultdict(list)
        """Each model's residents, but for those that are leaving."""
        self.fetching: dict[str, str] = {}
        """A box that fetches each model."""
        for place in facts.places:
            self.fetching |= dict.fromkeys(place.fetching, place.node)
            for resident in place.residents:
                if not resident.leaving:
                    self.copies[resident.model].append((place, resident))
        self.kept = {
            (place, name)
            for name, model in facts.models.items()
            if model.copies
            for place in self._places_to_keep(model)
        }
        """The residents that `--copies` keeps. They never give way."""

    def nodes_of(self, model: ModelFacts) -> list[str]:
        """Return the node of each of a model's copies, pinned or not."""
        return [*model.pinned_on, *(place.node for place, _ in self.copies[model.name])]

    def options(self, model: ModelFacts) -> Iterator[Option]:
        name = model.name
        for place in self.facts.places:
            if name not in place.needs or name in place.failures:
                continue
            if any(r.model == name and not r.leaving for r in place.residents):
                continue
            if (victims := self._victims(place, model)) is not None:
                stay = (r for r in place.residents if r not in victims and not r.leaving)
                yield Option(
                    place,
                    victims,
                    on_disk=name in place.on_disk,
                    is_protected=any(self._has_turn(victim, model) for victim in victims),
                    crowds=model.chats and any(self._model_of(r).chats for r in stay),
                    has_old_copy=any(resident.model == name for resident in place.residents),
                )

    def obstacle(self, model: ModelFacts) -> Obstacle | None:
        """Return why a model can get no further copy, or None if it can."""
        name, places = model.name, self.facts.places
        has_option = any(self.options(model))
        if has_option and model.has_source:
            return None
        failures = {p.node: p.failures[name] for p in places if name in p.failures}
        # No box reports the files, but one that has just started may yet find them.
        if has_option and len(failures) < _MOST_SEARCHES:
            return None
        if failures:
            node, cause = next(iter(failures.items()))
            return Obstacle(f"It failed on {node!r}: {cause}", is_failure=True)
        if not places:
            return Obstacle(
                "No card is free for the library. Each has a pin, or its box is offline, paused, "
                "drained or too old. `tokenroom status` shows which, and `unload` frees a pin."
            )
        if not any(name in place.needs for place in places):
            largest = max(place.capacity for place in places)
            needs = "more memory than that, says the engine"
            if model.least_memory > largest:
                needs = f"{model.least_memory / 1024:.1f} GiB or more"
            return Obstacle(
                f"It fits no card without a pin. The largest has {largest / 1024:.1f} GiB, and it "
                f"needs {needs}. `tokenroom fit` has the details."
            )
        if all(any(r.model == name for r in p.residents) for p in places if name in p.needs):
            return Obstacle("Every card that it fits has a copy already.")
        return Obstacle(
            "The cards that it fits are taken by copies that `--copies` keeps. Lower that number "
            "with `tokenroom library add`."
        )

    def _places_to_keep(self, model: ModelFacts) -> list[PlaceFacts]:
        """Choose the copies that count for `--copies`: first one on each box, the oldest first."""
        nodes, firsts, others = set(model.pinned_on), [], []
        for place, _ in sorted(self.copies[model.name], key=lambda copy: -copy[1].loaded_s):
            if place.node in nodes:
                others.append(place)
            else:
                firsts.append(place)
            nodes.add(place.node)
        firsts = firsts[: max(model.copies - len(set(model.pinned_on)), 0)]
        return firsts + others[: max(model.copies - len(model.pinned_on) - len(firsts), 0)]

    def _victims(self, place: PlaceFacts, model: ModelFacts) -> tuple[Resident, ...] | None:
        """Return who must give way, the least recently used first. None if that is not enough."""
        stay = [resident for resident in place.residents if not resident.leaving]
        movable = [r for r in stay if (place, r.model) not in self.kept]
        # Those that are held come before other busy ones, or the choice would keep changing.
        movable.sort(key=lambda r: (self._has_turn(r, model), r.running > 0, not r.held, -r.idle_s))
        victims = []
        while not fits_beside(place, model.name, stay):
            if not movable:
                return None
            victims.append(movable.pop(0))
            stay.remove(victims[-1])
        # A small model need not go if a large one goes anyway.
        for victim in reversed(victims.copy()):
            if fits_beside(place, model.name, [*stay, victim]):
                stay.append(victim)
                victims.remove(victim)
        return tuple(victims)

    def _has_turn(self, resident: Resident, rival: ModelFacts) -> bool:
        """Return whether a resident may stay for now: it is new, and still has requests."""
        model = self._model_of(resident)
        if resident.loading:
            return True
        if resident.loaded_s >= max(self._limits.library_turn_s, _TURN_IN_LOADS * model.load_s):
            return False
        if resident.running or model.queued_s is not None:
            return True
        return resident.idle_s < min(_LINGER_IN_LOADS * model.load_s, _LONGEST_LINGER_S) and (
            (rival.waiting_s or 0) > resident.idle_s  # or its own client has turned to the rival
        )

    def _model_of(self, resident: Resident) -> ModelFacts:
        """A resident that is not in the library is the starter model."""
        return self.facts.models.get(resident.model) or ModelFacts(resident.model, chats=False)


def fits_beside(place: PlaceFacts, model: str, others: list[Resident]) -> bool:
    used = sum(resident.memory for resident in others)
    has_room = len(others) < place.most_models and used + place.needs[model] <= place.capacity
    return has_room or not others
