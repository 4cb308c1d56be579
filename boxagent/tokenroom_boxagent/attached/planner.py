"""PinKeeper on an engine that others share, as a pure function: `plan(facts) -> steps`."""

from dataclasses import dataclass, field

from tokenroom_boxagent.engines.base import LoadedModel


@dataclass(frozen=True)
class WantedModel:
    name: str
    ctx: int | None = None
    size: int = 0


@dataclass(frozen=True)
class OwnedModel:
    """A model that this agent loaded."""

    asked_ctx: int = 0
    got_ctx: int = 0
    """Engines round and cap a context, so drift is measured against this."""


@dataclass(frozen=True)
class PlanInput:
    wanted: list[WantedModel]
    loaded: list[LoadedModel]
    owned: dict[str, OwnedModel] = field(default_factory=dict)
    busy: frozenset[str] = frozenset()
    capacity: int | None = None
    free_bytes: int | None = None
    newcomer: str | None = None
    """The pin that the operator is making now. Only it may displace another pin."""


@dataclass(frozen=True)
class Load:
    name: str
    ctx: int | None = None


@dataclass(frozen=True)
class Unload:
    name: str


@dataclass(frozen=True)
class Wait:
    """This model is to go, but has a request running."""

    name: str


@dataclass(frozen=True)
class WillNotFit:
    name: str
    reason: str


Step = Load | Unload | Wait | WillNotFit


def plan(facts: PlanInput) -> list[Step]:
    wanted = {pin.name: pin for pin in facts.wanted}
    present = {resident.name: resident for resident in facts.loaded}
    ours = [r for r in facts.loaded if r.name in facts.owned and not r.pinned_by_other]
    # While the operator waits, only their pin moves: whatever it displaces must be restorable.
    movers = [wanted[facts.newcomer]] if facts.newcomer else facts.wanted
    room = _Room(facts)
    steps: list[Step] = []
    for resident in () if facts.newcomer else ours:
        if resident.name not in wanted:
            steps += room.release([resident])
    for pin in movers:
        if pin.name not in present:
            others = sorted(ours, key=lambda r: (r.name in wanted, r.name in facts.busy))
            steps += room.admit(pin, others if facts.newcomer else [])
        elif present[pin.name] in ours and _drifted(pin, present[pin.name], facts.owned[pin.name]):
            steps += room.reload(pin, present[pin.name])
    return steps


def _drifted(pin: WantedModel, resident: LoadedModel, owned: OwnedModel) -> bool:
    changed_ctx = bool(owned.got_ctx and resident.ctx and resident.ctx != owned.got_ctx)
    return resident.expires or changed_ctx or (pin.ctx or 0) != owned.asked_ctx


class _Room:
    """The engine's places and memory, as the steps so far would leave them."""

    def __init__(self, facts: PlanInput) -> None:
        self._facts = facts
        self._count = len(facts.loaded)
        self._free = facts.free_bytes

    def release(self, residents: list[LoadedModel]) -> list[Step]:
        if busy := [r.name for r in residents if r.name in self._facts.busy]:
            return [Wait(name) for name in busy]
        self._take(-len(residents), -sum(resident.size for resident in residents))
        return [Unload(resident.name) for resident in residents]

    def reload(self, pin: WantedModel, resident: LoadedModel) -> list[Step]:
        """A larger context needs room too."""
        if self._count > 1 and self._free is not None and pin.size > self._free + resident.size:
            return [WillNotFit(pin.name, f"it would grow to {pin.size / 1e9:.1f} GB")]
        if pin.name in self._facts.busy:
            return [Wait(pin.name)]
        self._take(0, pin.size - resident.size)
        return [Unload(pin.name), Load(pin.name, pin.ctx)]

    def admit(self, pin: WantedModel, evictable: list[LoadedModel]) -> list[Step]:
        for number in range(len(evictable) + 1):
            victims = evictable[:number]
            if (reason := self._objection(pin, victims)) is None:
                steps = self.release(victims)
                if any(isinstance(step, Wait) for step in steps):
                    return steps
                self._take(1, pin.size)
                return [*steps, Load(pin.name, pin.ctx)]
        assert reason is not None
        return [WillNotFit(pin.name, reason)]

    def _take(self, places: int, size: int) -> None:
        self._count += places
        self._free = None if self._free is None else self._free - size

    def _objection(self, pin: WantedModel, victims: list[LoadedModel]) -> str | None:
        capacity, staying = self._facts.capacity, self._count - len(victims)
        if capacity is not None and staying >= capacity:
            return f"the engine holds {capacity} at once"
        # Alone on the engine, a model that is too large only spills; nobody is pushed out.
        if staying and self._free is not None:
            free = self._free + sum(victim.size for victim in victims)
            if pin.size > free:
                return f"it needs {pin.size / 1e9:.1f} GB and {max(free, 0) / 1e9:.1f} GB are free"
        return None
