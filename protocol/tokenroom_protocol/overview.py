"""What the active bridge tells about the cluster: its models and, on request, its load."""

from tokenroom_protocol.cards import CardReport, EnergyReport, LineReport, ModelInfo
from tokenroom_protocol.wire import CamelWire, Natural

MOST_GONE_BOXES = 32
REMEMBER_GONE_S = 3600


class CardLoad(CardReport):
    running: Natural = 0
    reads_per_s: float | None = None
    """Prompt tokens per second, for one request alone. None until it has answered."""
    writes_per_s: float | None = None
    left_out: str | None = None
    """Why the bridge sends it nothing, and how to fix that. Its state is then `failed`."""


class BoxLoad(CamelWire):
    node: str
    online: bool
    """A lost box stays listed for as long as it may return."""
    cards: list[CardLoad] = []
    line: LineReport | None = None
    rest: str | None = None
    """`paused`, `asleep` or `waking`."""
    energy: EnergyReport | None = None


class AsleepBox(BoxLoad):
    neighbours: Natural = 0
    """How many of those that could wake it are online."""
    fault: str | None = None
    """Why it did not wake when it was last needed."""


class GoneBox(BoxLoad):
    gone_ms: Natural


class Try(CamelWire):
    """One attempt of a request, or one refusal of it."""

    node: str
    gpu: str
    outcome: str
    """`ok`, or an error code."""
    ms: Natural


class Finished(CamelWire):
    """A request that has ended, without any of its text."""

    request_id: str
    model: str
    kind: str
    """The name of its kind of work."""
    outcome: str
    member: str | None = None
    age_ms: Natural = 0
    elapsed_ms: Natural
    queue_ms: Natural | None = None
    first_token_ms: Natural | None = None
    prompt_tokens: Natural = 0
    completion_tokens: Natural = 0
    tries: list[Try] = []


class Overview(CamelWire):
    bridge: str
    term: Natural
    policy: str
    standbys: Natural = 0
    boxes: list[BoxLoad] = []
    gone: list[GoneBox] = []
    """The boxes that were lost lately and have not returned."""
    asleep: list[AsleepBox] = []
    """The sleeping boxes. For a moment, one may be among `boxes` too."""
    waiting: dict[str, Natural] = {}
    """By model."""
    outcomes: dict[str, Natural] = {}
    """The requests that this bridge has ended, by `ok` or error code."""
    failovers: Natural = 0
    recent: list[Finished] = []
    """The newest first."""

    @property
    def awake(self) -> list[BoxLoad]:
        """`boxes` without the sleeping ones."""
        sleeping = {box.node for box in self.asleep}
        return [box for box in self.boxes if box.node not in sleeping]


class ModelListing(CamelWire):
    """The bridge's answer to `ListModels`."""

    models: list[ModelInfo]
    deadline_ms: Natural | None = None
    """The bridge's deadline, so that a client does not give up before it."""
    overview: Overview | None = None
    version: Natural | None = None
    """The bridge's wire version, from version 3 on."""
