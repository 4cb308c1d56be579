"""Decides which models to load and unload on an engine that others share. It does no I/O."""

from dataclasses import dataclass, field

from tokenroom_boxagent.engines.base import LoadedModel


@dataclass(frozen=True)
class WantedModel:
    """A pinned model, with an estimate of the bytes that it needs."""

    name: str
    ctx: int | None = None
    size: int = 0


@dataclass(frozen=True)
class OwnedModel:
    """A model that this agent loaded. Engines round and cap the context that we ask for."""

    asked_ctx: int = 0
    got_ctx: int = 0


@dataclass(frozen=True)
class PlanInput:
    wanted: list[WantedModel]
    loaded: list[LoadedModel]
    owned: dict[str, OwnedModel] = field(default_factory=dict)
    busy: frozenset[str] = frozenset()
    capacity: int | None = None
    free_bytes: int | None = None
    new_pin: str | None = None
    """The pin that the operator is making now. Only it may displace another pin."""
    unload_others: bool = True
    """False if `wanted` may be incomplete, so that our other models have to stay."""


@dataclass(frozen=True)
class Step:
    name: str


class Unload(Step):
    """Unload this model of ours."""


class Wait(Step):
    """This model is to be unloaded, but has a request running."""


@dataclass(frozen=True)
class Load(Step):
    ctx: int | None = None


@dataclass(frozen=True)
class WillNotFit(Step):
    reason: str


def plan(state: PlanInput) -> list[Step]:
    """Return the steps that load the pins. They never touch another program's model."""
    wanted = {pin.name: pin for pin in state.wanted}
    loaded = {model.name: model for model in state.loaded}
    ours = [m for m in state.loaded if m.name in state.owned and not m.pinned_by_other]
    memory = _Memory(state, len(state.loaded), state.free_bytes)
    if state.new_pin:  # only that pin moves, so that whatever it displaces can be restored
        pins, steps = [wanted[state.new_pin]], []
        evictable = sorted(ours, key=lambda model: (model.name in wanted, model.name in state.busy))
    else:
        pins, evictable = state.wanted, []
        unwanted = [m for m in ours if m.name not in wanted and state.unload_others]
        steps = [step for model in unwanted for step in memory.unload([model])]
    for pin in pins:
        if (model := loaded.get(pin.name)) is None:
            steps += memory.load(pin, evictable)
        elif model in ours and _needs_reload(pin, model, state.owned[pin.name]):
            steps += memory.reload(pin, model)
    return steps


def _needs_reload(pin: WantedModel, model: LoadedModel, owned: OwnedModel) -> bool:
    changed_ctx = bool(owned.got_ctx and model.ctx and model.ctx != owned.got_ctx)
    return model.expires or changed_ctx or (pin.ctx or 0) != owned.asked_ctx


@dataclass
class _Memory:
    """The engine's number of models and its free bytes, as the steps so far would leave them."""

    state: PlanInput
    models: int
    free: int | None

    def unload(self, models: list[LoadedModel]) -> list[Step]:
        if busy := [model.name for model in models if model.name in self.state.busy]:
            return [Wait(name) for name in busy]
        self._use(-len(models), -sum(model.size for model in models))
        return [Unload(model.name) for model in models]

    def reload(self, pin: WantedModel, model: LoadedModel) -> list[Step]:
        if self.models > 1 and self.free is not None and pin.size > self.free + model.size:
            return [WillNotFit(pin.name, f"it would grow to {pin.size / 1e9:.1f} GB")]
        if pin.name in self.state.busy:
            return [Wait(pin.name)]
        self._use(0, pin.size - model.size)
        return [Unload(pin.name), Load(pin.name, pin.ctx)]

    def load(self, pin: WantedModel, evictable: list[LoadedModel]) -> list[Step]:
        """Load a pin, after unloading as few from the start of `evictable` as it needs."""
        for number in range(len(evictable) + 1):
            if not (reason := self._why_no_room(pin, evictable[:number])):
                steps = self.unload(evictable[:number])
                if any(isinstance(step, Wait) for step in steps):
                    return steps
                self._use(1, pin.size)
                return [*steps, Load(pin.name, pin.ctx)]
        return [WillNotFit(pin.name, reason)]

    def _use(self, models: int, size: int) -> None:
        self.models += models
        self.free = None if self.free is None else self.free - size

    def _why_no_room(self, pin: WantedModel, evicted: list[LoadedModel]) -> str:
        capacity, staying = self.state.capacity, self.models - len(evicted)
        if capacity is not None and staying >= capacity:
            return f"the engine holds {capacity} at once"
        # Alone on the engine, a model that is too large only spills; nobody is pushed out.
        if staying and self.free is not None:
            free = self.free + sum(model.size for model in evicted)
            if pin.size > free:
                return f"it needs {pin.size / 1e9:.1f} GB and {max(free, 0) / 1e9:.1f} GB are free"
        return ""
