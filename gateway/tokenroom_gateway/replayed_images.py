"""Answers a chat without the images of its history, if its model cannot read images.

Agents send their history again on every turn, so one screenshot would otherwise fail them for good.
Only a box can say that a model lacks vision: the model list leaves out a card that is restarting,
and the bridge waits for that card.
"""

from typing import Any, TypeVar

from tokenroom_gateway.left_out import IMAGES, LeftOut, placeholder
from tokenroom_gateway.model_resolver import ModelResolver
from tokenroom_protocol import features
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest
from tokenroom_protocol.work.count import CountRequest

_Work = TypeVar("_Work", bound=Work[Any])

_ONE_PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_PLACEHOLDER = {"type": "text", "text": placeholder("Image")}


def has_images(work: Work[Any]) -> bool:
    chat = work.chat if isinstance(work, CountRequest) else work
    return isinstance(chat, ChatRequest) and any(
        not isinstance(turn.content, str) for turn in chat.messages
    )


async def run(
    backend: Backend,
    resolver: ModelResolver,
    work: Work[AnyResult],
    on_delta: OnDelta | None,
    left_out: LeftOut,
) -> AnyResult:
    """Run work with its images if a card reads them, and otherwise with placeholders."""
    try:
        if await resolver.seems_to_lack(work.model, "vision"):
            await backend.run(_probe(work))
        return await backend.run(work, on_delta)
    except BadRequestError as error:
        # A box of the first release says it only in words.
        if features.lacking(error) != "vision" and "cannot read images" not in error.message:
            raise
    left_out.add(IMAGES)
    trace_id = work.trace_id and f"{work.trace_id}#text"
    return await backend.run(
        _without_images(work).model_copy(update={"trace_id": trace_id}), on_delta
    )


def _probe(work: Work[Any]) -> CountRequest:
    """Return a token count of one pixel. It uploads little, needs no slot, and is not recorded."""
    turn = ChatMessage(role="user", content=[{"type": "image_url", "image_url": _ONE_PIXEL}])
    return CountRequest(
        model=work.model, requester=work.requester, count=ChatRequest(messages=[turn])
    )


def _without_images(work: _Work) -> _Work:
    if isinstance(work, CountRequest):
        return work.model_copy(update={"chat": _without_images(work.chat)})
    assert isinstance(work, ChatRequest)
    return work.model_copy(update={"messages": [_as_text(turn) for turn in work.messages]})


def _as_text(turn: ChatMessage) -> ChatMessage:
    if isinstance(turn.content, str):
        return turn
    parts = (part if part["type"] == "text" else _PLACEHOLDER for part in turn.content)
    return turn.model_copy(update={"content": "\n".join(part["text"] for part in parts)})
