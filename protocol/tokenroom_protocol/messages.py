"""Every message that peers exchange, as a class. `codec.py` turns them into frames and back.

A client talks to the bridge with the `Cluster...` messages, and the bridge, or a program that
goes past it, talks to a box with the `Box...` messages. docs/protocol.md has their wire form.
"""

from dataclasses import dataclass

from tokenroom_protocol.commands import CommandType
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Payload
from tokenroom_protocol.jobs import NO_DISPATCH, BridgeStatus, Dispatch, JobInfo, ReceivedText
from tokenroom_protocol.library import KeepLoaded, SignedLibrary, Step
from tokenroom_protocol.payloads import Raw, RawOutcome, RawWork
from tokenroom_protocol.sleep import Sleeper, SleeperAction
from tokenroom_protocol.work.base import Delta


@dataclass(slots=True, kw_only=True)
class Message:
    request_id: str = ""
    to: str | None = None
    """A peer's address or a `Role`. None sends it to the whole room."""
    sender: str | None = None
    """The link fills it in. Programs of the base protocol have no address."""
    member: str | None = None
    """Who sent it, as the relay vouches. None for a peer with the shared token."""


@dataclass(slots=True, kw_only=True)
class Request(Message):
    """Asks for work, or asks again for work that is already running."""

    work: RawWork
    resume_from: int | None = None
    """The first chunk that the sender lacks. None makes it a new request."""
    takes_batches: bool = False
    """Whether the sender reads several chunks from one frame."""
    takes_progress: bool = False
    """Whether the sender wants `Progress` messages."""
    error: BadRequestError | None = None
    """Set on a received request that has an invalid field outside `work`."""


@dataclass(slots=True)
class Chunk:
    """A delta, with its place in an answer."""

    request_id: str
    seq: int
    delta: Delta
    attempt: int | None = None
    checksum_before: int | None = None
    """Of the text before it. Only the bridge sets this, `attempt` and `written_by`."""
    written_by: Payload | None = None
    """On an attempt's first chunk: the `ModelIdentity` of the text, for `ReceivedText`."""


@dataclass(slots=True, kw_only=True)
class Chunks(Message):
    """Chunks of one or more streams. Sharing a frame saves a write and a wake-up at each hop."""

    chunks: list[Chunk]


@dataclass(slots=True, kw_only=True)
class Progress(Message):
    """Says that a stream advances without new text, as while a tool call is written."""


@dataclass(slots=True, kw_only=True)
class Response(Message):
    """Ends a request."""

    outcome: RawOutcome


# Between a client and the bridge


@dataclass(slots=True, kw_only=True)
class ClusterRequest(Request):
    requester: str | None = None
    """Set by the sender. A receiver finds it in the validated work."""
    received: ReceivedText | None = None
    """The chunks before `resume_from`, in case no bridge or box has them any more."""


class ClusterChunks(Chunks):
    pass


class ClusterProgress(Progress):
    pass


class ClusterResponse(Response):
    pass


class ClusterCancel(Message):
    """Cancels the sender's request."""


@dataclass(slots=True, kw_only=True)
class ListModels(Message):
    with_overview: bool = False
    keep: KeepLoaded | None = None
    """The sender repeats it until the list shows the model as loaded."""
    wake: str | None = None
    """The name of a sleeping box that is to be woken."""


@dataclass(slots=True, kw_only=True)
class ModelsReply(Message):
    listing: Raw
    """A `ModelListing`."""


class BridgeAnnouncement(ModelsReply):
    """Tells the clients that a bridge has just connected or taken over, so they send again."""


# Between the bridge and a box


@dataclass(slots=True, kw_only=True)
class BoxRequest(Request):
    target: str | None = None
    """The instance id of the box that should answer. None means any box with the model."""
    dispatch: Dispatch = NO_DISPATCH


class BoxChunks(Chunks):
    pass


class BoxProgress(Progress):
    pass


class BoxResponse(Response):
    """Ends a `BoxRequest`, or is the receipt for an `OperatorCommand`."""


@dataclass(slots=True, kw_only=True)
class DropAttempt(Message):
    """Tells a box to stop an attempt if it still runs, and to forget it."""

    term: int
    follows: str | None = None
    """The id of a request whose frames this message must not overtake."""


@dataclass(slots=True, kw_only=True)
class ListCards(Message):
    with_detail: bool = False


@dataclass(slots=True, kw_only=True)
class CardsReply(Message):
    """Describes a box. One that is sent to all bridges unasked is the box's heartbeat."""

    instance_id: str
    report: Raw
    """A `BoxReport`, or a `BoxStatus` if details were asked for."""


@dataclass(slots=True, kw_only=True)
class RefuseBox(Message):
    """Tells a box why the bridge will not use it."""

    reason: str
    resets_term: bool = False
    """Whether the box need only forget its term, which is higher than any that the bridge knows."""


@dataclass(slots=True, kw_only=True)
class ListJobs(Message):
    """Asks a box for the jobs that it holds, so that the bridge can adopt them."""

    term: int


@dataclass(slots=True, kw_only=True)
class HeldJob(Message):
    """A job that is running on a box, or whose end no bridge has acknowledged."""

    work: RawWork
    gpu: str
    job: JobInfo
    recalled: bool = False
    """Whether it answers `RecallJob`. Its `work` then has no input."""


@dataclass(slots=True, kw_only=True)
class RecallJob(Message):
    """Asks the boxes for a client's stream whose end an earlier bridge has acknowledged."""

    client: str


class EndOfJobs(Message):
    """Follows a box's last `HeldJob`."""


# The library


class AskLibrary(Message):
    """Asks a box or the bridge for its library."""


@dataclass(slots=True, kw_only=True)
class LibraryCopy(Message):
    """Answers `AskLibrary`, or offers a box a library. With a request id, a receipt follows."""

    library: SignedLibrary


@dataclass(slots=True, kw_only=True)
class LibraryStep(Message):
    step: Step


# Between bridges


@dataclass(slots=True, kw_only=True)
class BridgeHeartbeat(Message):
    status: BridgeStatus
    follows: str | None = None
    """The id of a request whose frames this message must not overtake."""


@dataclass(slots=True, kw_only=True)
class RequestCopy(Message):
    """Hands a standby bridge a request that it has missed."""

    client: str | None
    """The address that the request came from."""
    work: RawWork
    requester: str | None = None
    for_member: str | None = None


# Between boxes, to copy weights


@dataclass(slots=True, kw_only=True)
class FindWeights(Message):
    """Asks the boxes which of these files they hold. Sent to one box, it asks for a ticket."""

    files: list[str]
    """Their SHA-256s."""


@dataclass(slots=True, kw_only=True)
class WeightsOffer(Message):
    """Answers `FindWeights`."""

    node: str
    files: list[str]
    ticket: str | None = None
    """Lets the asker read. It is sent to all boxes and not to the asker, who may be a client."""


@dataclass(slots=True, kw_only=True)
class ReadWeights(Message):
    """Asks a box for a range of a file."""

    ticket: str
    sha256: str
    offset: int
    length: int
    hash_only: bool = False


@dataclass(slots=True, kw_only=True)
class WeightsBlock(Message):
    """Answers `ReadWeights` with the range, or with its SHA-256."""

    offset: int
    data: bytes


@dataclass(slots=True, kw_only=True)
class RefuseWeights(Message):
    """Tells a box why its `ReadWeights` is not answered."""

    reason: str


WeightsMessage = FindWeights | WeightsOffer | ReadWeights | WeightsBlock | RefuseWeights


# About sleeping boxes. But for `KeptSleepers`, the request id is that of the `Sleeper`.


@dataclass(slots=True, kw_only=True)
class AnnounceSleep(Message):
    """Asks boxes and bridges to listen on their LANs for a box that is about to sleep."""

    sleeper: Sleeper


@dataclass(slots=True, kw_only=True)
class WakeOffer(Message):
    """Tells that box that a neighbour has heard it on the LAN."""

    keeps: list[str]
    """The other sleeping boxes that the neighbour could wake."""
    is_same_machine: bool = False
    """Whether the neighbour would fall asleep with it."""


@dataclass(slots=True, kw_only=True)
class KeptSleepers(Message):
    """Tells the bridges, at every heartbeat, which boxes a neighbour could wake."""

    ids: dict[str, str]
    """By node."""
    described: Sleeper | None = None


@dataclass(slots=True, kw_only=True)
class SleeperOrder(Message):
    """Tells a neighbour what to do about a sleeping box."""

    action: SleeperAction


SleepMessage = AnnounceSleep | WakeOffer | KeptSleepers | SleeperOrder


# From the operator and from the relay


@dataclass(slots=True, kw_only=True)
class OperatorCommand(Message):
    type: CommandType
    target: str | None
    signed: Raw
    """A `SignedCommand`."""


@dataclass(slots=True, kw_only=True)
class AskMembers(Message):
    """Asks the relay itself for the room's members, perhaps after a change."""

    change: Raw | None = None
    """A `SignedChange`."""


class MembersReply(Response):
    """Its result is a `MemberListing`."""


@dataclass(slots=True, kw_only=True)
class PeerLeft(Message):
    """Tells the bridges that a peer has disconnected."""

    address: str


@dataclass(slots=True, kw_only=True)
class PeerHeard(Message):
    """Tells the bridges that bytes are arriving from a peer whose heartbeats may be held up."""

    address: str
