"""The two seams between roles: a link to a room, and a backend that answers requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tokenroom_protocol.answer import ChatResult, CountResult, Delta, EmbedResult
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.frames import Frame
from tokenroom_protocol.request import ChatRequest
from tokenroom_protocol.work import CountRequest, EmbedRequest


@dataclass(frozen=True, slots=True)
class LinkUp:
    """Connected, perhaps again. Whatever was sent or due before this may be lost."""

    extensions: bool
    """Whether the relay is ours, and so passes chunks and cancels."""


@dataclass(frozen=True, slots=True)
class LinkDown:
    reason: str


LinkEvent = Frame | LinkUp | LinkDown
OnDelta = Callable[[Delta], None]


class Link(Protocol):
    """A place in a room, over a WebSocket or in memory."""

    @property
    def address(self) -> str: ...

    @property
    def hearing(self) -> bool:
        """False while down or held up by one large frame: others' silence then means nothing."""

    def send(self, frame: Frame) -> None:
        """Queues a frame, from this address. Never waits, and drops it while the link is down."""

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        """Stays connected until cancelled, and hands over each frame meant for this peer."""


class Backend(Protocol):
    """What the HTTP app and the Python client are written against: a room, or one box."""

    async def models(self) -> list[ModelInfo]: ...

    async def chat(self, request: ChatRequest, on_delta: OnDelta) -> ChatResult:
        """Answers, or raises a TokenroomError. Cancelling the call stops the engine.

        If the request streams, the deltas add up to exactly the result's text.
        """

    async def embed(self, request: EmbedRequest) -> EmbedResult: ...

    async def count_tokens(self, request: CountRequest) -> CountResult:
        """Waits for no slot."""
