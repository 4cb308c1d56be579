"""The two interfaces between roles: a link to a room, and a backend that answers requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.library import KeepLoaded
from tokenroom_protocol.messages import Message
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work


@dataclass(frozen=True, slots=True)
class LinkUp:
    """The link has connected, perhaps again. Earlier messages, either way, may have been lost."""

    extensions: bool
    """Whether the relay is ours, and so passes chunks and cancels."""


@dataclass(frozen=True, slots=True)
class LinkDown:
    """The link has lost its relay, or cannot reach one."""

    reason: str


LinkEvent = Message | LinkUp | LinkDown


@dataclass(frozen=True, slots=True)
class LineSpeed:
    """What has been measured of the line to the relay. None means not measured yet."""

    round_trip_s: float | None = None
    """Without any time spent in queues."""
    receive_bytes_per_s: float | None = None
    """From the relay to this peer. Only large frames measure it."""
    whole_frames: bool = False
    """Whether the relay lacks the compact encoding."""


class Link(Protocol):
    """A peer's connection to a room, over a WebSocket or in memory. It reconnects by itself."""

    @property
    def address(self) -> str: ...

    @property
    def hearing(self) -> bool:
        """Whether messages can arrive now. If not, another peer's silence means nothing."""

    @property
    def unsent_bytes(self) -> int:
        """How much is waiting to be sent."""

    @property
    def line_speed(self) -> LineSpeed: ...

    def send(self, message: Message) -> None:
        """Queue a message without waiting. It is dropped while the link is down.

        Raises BadRequestError if the message is too large for a frame.
        """

    def redial(self) -> None:
        """Connect anew as soon as the network is up. No connection outlasts a suspend."""

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        """Stay connected until cancelled, and pass each message for this peer to `handle`."""


class Backend(Protocol):
    """Answers requests. A room is a backend, and so is a single box."""

    async def models(self) -> list[ModelInfo]: ...

    async def keep_loaded(self, wish: KeepLoaded) -> list[ModelInfo]:
        """Ask for a library model to be loaded or unloaded, and return the models as they are."""

    async def run(self, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        """Return the result, or raise a TokenroomError. Cancelling the call stops the engine.

        If the request streams, the deltas add up to exactly the result's text.
        """
