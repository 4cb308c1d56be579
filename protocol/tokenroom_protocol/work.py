"""What a card can be asked beside a chat, and how the three kinds of request are told apart.

Neither has `messages` at the top, so a release that does not know it refuses it.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from tokenroom_protocol.request import Ask, ChatRequest
from tokenroom_protocol.wire import Flag, Integer, Text

MOST_TEXTS = 2048


class EmbedRequest(Ask):
    texts: Annotated[
        list[Text], Field(alias="embed", min_length=1, max_length=MOST_TEXTS, fail_fast=True)
    ]
    dimensions: Annotated[Integer, Field(gt=0)] | None = None
    """Keep only this many of each vector's numbers, and scale it to length 1 again."""
    truncate: Flag = False
    """Cut a text that exceeds the context, rather than refuse it."""


class CountRequest(Ask):
    """How many tokens a chat's prompt has. It takes no slot."""

    chat: ChatRequest = Field(alias="count")


Work = ChatRequest | EmbedRequest | CountRequest


def read_work(payload: Mapping[str, Any]) -> Work:
    if payload.get("messages") is None:
        if "embed" in payload:
            return EmbedRequest.from_payload(payload)
        if "count" in payload:
            return CountRequest.from_payload(payload)
    return ChatRequest.from_payload(payload)


def capabilities_for(work: Work) -> frozenset[str]:
    """What a card must be able to do for it."""
    if isinstance(work, EmbedRequest):
        return frozenset(["embedding"])
    chat = work.chat if isinstance(work, CountRequest) else work
    needs = {
        "tools": bool(chat.tools) and chat.tool_choice != "none",
        "vision": any(isinstance(turn.content, list) for turn in chat.messages),
    }
    return frozenset(name for name in needs if needs[name])
