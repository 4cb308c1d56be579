"""What the planner is told, and what it answers. Times are in seconds, and memory is in MiB."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Resident:
    """A model without a pin on a place."""

    model: str
    memory: int
    loading: bool = False
    leaving: bool = False
    """Whether it is being unloaded, or cannot serve. It then goes with the next load."""
    running: int = 0
    """How many requests it is answering."""
    held: bool = False
    """Whether the last plan stopped new requests to it."""
    loaded_s: float = 0
    idle_s: float = 0


@dataclass(frozen=True, slots=True, eq=False)
class PlaceFacts:
    """A GPU or a share of the CPU that has no pin."""

    node: str
    gpu: str
    capacity: int
    needs: Mapping[str, int]
    """For each model that fits when it is alone."""
    most_models: int = 1
    is_cpu: bool = False
    residents: tuple[Resident, ...] = ()
    on_disk: Collection[str] = ()
    fetching: Collection[str] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why a model may not be tried here just now."""
    speed: float | None = None
    """Bytes of weights read per second while it writes, as measured with any model."""
    is_claimed: bool = False

    @property
    def is_changing(self) -> bool:
        return self.is_claimed or any(r.loading for r in self.residents)


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """A model of the library, and the demand for it."""

    name: str
    copies: int = 0
    idle_limit_s: float | None = None
    chats: bool = True
    least_memory: int = 0
    has_source: bool = True
    """Whether a box that is online has its files, or they can be downloaded."""
    pinned_on: tuple[str, ...] = ()
    """The node of each pin that serves its name."""
    lost_copies: int = 0
    """Those on boxes that have just gone, and may return."""
    waiting_s: float | None = None
    """For how long it has had requests waiting and no card. None unless that is so."""
    queued_s: float | None = None
    """For how long it has had requests waiting. None if it has none."""
    calm_s: float = 0
    """For how long one copy less would have been enough."""
    load_s: float = 0
    """How long its last load took."""


@dataclass(frozen=True, slots=True)
class Facts:
    places: list[PlaceFacts]
    models: Mapping[str, ModelFacts]


class Fetch(NamedTuple):
    model: str
    node: str


class Load(NamedTuple):
    model: str
    place: PlaceFacts
    evict: tuple[str, ...]
    reason: str


class Unload(NamedTuple):
    model: str
    place: PlaceFacts


class Hold(NamedTuple):
    """Sends a resident no new requests, so that it can give way once its answers have ended."""

    model: str
    place: PlaceFacts


class Obstacle(NamedTuple):
    """Why a model can be loaded nowhere."""

    reason: str
    is_failure: bool = False


@dataclass(slots=True)
class Plan:
    steps: list[Fetch | Load | Unload] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    awaited: list[tuple[str, PlaceFacts]] = field(default_factory=list)
    """The residents that a load waits for, whether they are held or still have their turn."""
    refusals: dict[str, Obstacle] = field(default_factory=dict)
    """The models whose waiting requests cannot be served."""
    waits: dict[str, str] = field(default_factory=dict)
    """What each model waits for that has too few copies."""
