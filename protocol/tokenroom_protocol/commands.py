"""The operator's commands to a box, and the status in which a box reports on them."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from tokenroom_protocol.cards import BoxReport
from tokenroom_protocol.frames import Payload, Type
from tokenroom_protocol.identity import MOST_HOLDERS, Holder
from tokenroom_protocol.library import Inspection
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.weights import FoundModel, Transfer
from tokenroom_protocol.wire import Amount, CamelWire, Flag, Name, Natural, Source, Text

KEPT_SAMPLES = 300
"""How many samples of a card's speed are kept. There is one for each heartbeat."""

TAG_PATTERN = "b[0-9]{1,8}"
"""Names one of llama.cpp's releases, such as b11669."""


class CommandType(StrEnum):
    """The three frame types that carry commands. `Order` says which other commands use them."""

    LOAD = Type.PROVISION_MODEL.value
    UNLOAD = Type.UNLOAD_MODEL.value
    REMOVE = Type.REMOVE_MODEL.value


class EngineOrder(CamelWire):
    """Changes the llama-server of a box."""

    action: Literal["update", "rollback"]
    tag: Annotated[Text, Field(pattern=f"^{TAG_PATTERN}$")] | None = None
    """The release to update to. None means the newest."""


class Order(CamelWire):
    """The arguments of a command."""

    model: Source | None = None
    """A model's name; to remove files, also their source."""
    gpu: Name | None = None
    source: Source | None = None
    draft: Source | None = None
    ctx: Amount | None = None
    slots: Amount | None = None
    allow_spill: Flag = False
    beside: Flag | None = None
    """In a load: share the card with the pins that it has, instead of replacing them."""
    options: ModelOptions | None = None
    drain: Flag | None = None
    """Turns an unload into a drain of the whole box. False undoes a drain."""
    stop_load: Literal["only", "also"] | None = None
    """In an unload: only stop the model's download, or stop it and also unload the model.

    Without this, an unload stops the download if there is one, and otherwise unloads.
    """
    holders: Annotated[list[Holder], Field(max_length=MOST_HOLDERS)] | None = None
    """In a load: what the cards of other boxes hold under this name. `Operator` fills it in."""

    # Each of these takes the place of a load. Such an order names no model, so an older box,
    # which does not know the field, refuses it.
    fit: Flag | None = None
    """Only say on which cards `source` would fit."""
    inspect: Flag | None = None
    """Only say which files `source` stands for, and what they hold."""
    engine: EngineOrder | None = None
    logs: Flag | None = None
    """Send the engines' logs in the receipt."""
    pause: Flag | None = None
    """Give all cards back to the machine's owner. False resumes."""

    @property
    def first_box_version(self) -> int:
        """The first version of a box that understands all of this order."""
        is_new = self.fit or self.inspect or self.engine or self.logs or self.beside
        if is_new or self.pause is not None or (self.options and self.options.tuning.is_set):
            return 3
        return 2 if self.options else 1


class CardFit(CamelWire):
    """Whether a model fits one card, by the engine's own estimate."""

    gpu: str
    gpu_name: str = ""
    fits: Flag | None = None
    """None if the engine cannot tell."""
    ctx: Natural = 0
    """The context that the other figures are for."""
    largest_ctx: Natural = 0
    needed_bytes: Natural | None = None
    free_bytes: Natural | None = None
    """This includes what the model that it would replace gives back."""
    reason: str = ""


class CommandResult(CamelWire):
    """What a box says about a command that it has carried out."""

    message: str = ""
    fits: list[CardFit] | None = None
    inspection: Inspection | None = None


class CardLog(CamelWire):
    """The latest lines of one card's engine, without any text of a request."""

    gpu: str
    model: str | None = None
    """Set for an engine that shares its card."""
    lines: list[str] = []


class Receipt(CamelWire):
    """A box's immediate answer to a command that it accepts."""

    nonce: str | None = None
    logs: list[CardLog] | None = None


class Command(CamelWire):
    """An order, bound to one frame type, one run of one box agent, a time and a nonce."""

    type: Name
    box: Name
    """The agent's address. It is new at each start, so no nonce needs to outlive the agent."""
    time: Natural
    nonce: Name
    order: Order


class SignedCommand(CamelWire):
    """A command as it travels, with the operator's signature."""

    command: Annotated[Text, Field(max_length=32 * 1024)]
    """A Command as JSON text, so that no relay can reorder what was signed."""
    signature: Name | None = None

    @property
    def signed_bytes(self) -> bytes:
        return b"tokenroom command 1\n" + self.command.encode()


class Operation(CamelWire):
    """A command that a box has accepted."""

    nonce: str
    model: str | None = None
    gpu: str | None = None
    """A load's model and card, so that an operator who sees the load can stop it."""
    stoppable: Flag | None = None
    """Whether an unload would stop it now. A box of version 2 or older does not say."""
    read_only: Flag | None = None
    """Set for a fit or an inspection. Those often fail on some boxes, and change nothing."""
    task: str = ""
    done: Natural = 0
    total: Natural = 0
    outcome: Payload | None = None
    """Once it has ended: the fields of a `RawOutcome` with a `CommandResult`."""


class NoticeKind(StrEnum):
    WILL_NOT_FIT = "will_not_fit"
    SWAP = "swap"
    SPILL = "spill"
    DEGRADED = "degraded"
    RECOVERED = "recovered"
    PIN = "pin"
    ENGINE = "engine"
    LIBRARY = "library"
    REST = "rest"


class Notice(CamelWire):
    """Something that a box tells its operator, such as that a card has become slow."""

    number: Natural
    """Counts up within one run of the agent."""
    time: Annotated[Natural, Field(lt=2**45)]
    kind: str
    model: str
    message: str


class Device(CamelWire):
    """A GPU, or a share of the CPU. None means that the hardware does not say."""

    id: str
    kind: str
    """`nvidia`, `amd`, `intel`, `apple`, `other` or `cpu`."""
    name: str
    uuid: str | None = None
    memory_total: Natural | None = None
    memory_used: Natural | None = None
    load_percent: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None

    @property
    def memory_free(self) -> int | None:
        if self.memory_total is None:
            return None
        return self.memory_total - (self.memory_used or 0)


class CardDetail(CamelWire):
    model: str
    gpu: str
    source: str = ""
    """Empty for a model that is only observed on an attached engine."""
    in_flight: Natural = 0
    fault: str = ""
    options: str = ""
    """The operator's options for it, in words."""
    tokens_per_s: list[Natural] = []
    """Its speed over all requests, with one sample per heartbeat. The newest is last."""


class EngineDetail(CamelWire):
    """An attached engine: one that another program runs."""

    gpu: str
    address: str
    fault: str = ""


class BuildDetail(CamelWire):
    """The llama-server that a box starts for its cards."""

    origin: str
    """`release` for llama.cpp's own, `conda-forge`, or `own` for one that the user installed."""
    tag: str = ""
    variant: str = ""
    """`cuda-12`, `cuda-13`, `rocm`, `vulkan`, `metal` or `cpu`. Empty for the user's own."""
    previous: str = ""
    """What a rollback would return to."""
    remarks: list[str] = []
    """Why it is not a better build, and how to get one."""


class StoredModel(CamelWire):
    """A download that no pin uses."""

    model: str
    source: str
    partial: Flag = False
    """Whether only a part of it is there."""


class BoxDetail(CamelWire):
    """What `status` and the console show of a box, beyond its report."""

    cpu: Device
    devices: list[Device] = []
    cards: list[CardDetail] = []
    past_cards: list[CardDetail] = []
    """Cards that are gone, for as long as their samples show any tokens."""
    starter: str | None = None
    """The model that `up` has added by itself. It is no pin, so it gives way to a library."""
    engines: list[EngineDetail] = []
    build: BuildDetail | None = None
    """None until the box has a llama-server."""
    operations: list[Operation] = []
    notices: list[Notice] = []
    stored: list[StoredModel] = []
    found: list[FoundModel] = []
    transfers: list[Transfer] = []
    draining: Flag = False
    yielded: dict[str, str] = {}
    """By GPU: why it is left to another program."""
    stays_awake: str | None = None
    """Why it does not sleep, although it is idle and has --sleep-after."""
    heartbeat_s: Annotated[float, Field(ge=1e-6)] = 1
    release: str | None = None
    """The box's release of tokenroom, such as 0.1.0."""


class BoxStatus(BoxReport):
    """A box's report, with its details if they were asked for."""

    detail: BoxDetail | None = None
