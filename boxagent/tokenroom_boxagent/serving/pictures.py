"""Checks a chat's pictures off the event loop, and converts those that engines cannot read."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.serving.recent_results import RecentResults
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest

# An engine unpacks all pictures of a request at once.
_LARGEST_PICTURES_PER_REQUEST = 4


@dataclass(frozen=True)
class _Checked:
    pixels: int
    url: str | None
    """What to send instead, if the picture cannot go as it came."""


# Clients send a conversation's pictures again on every turn.
_checked = RecentResults[_Checked](32 * MIB)
_thread = ThreadPoolExecutor(1, "tokenroom-pictures")  # one unpacked picture at a time


async def readable(request: ChatRequest, card: Card) -> ChatRequest:
    """Return the request with each picture as an upright PNG or JPEG, or raise BadRequestError."""
    if card.engine_model.lacks("vision") or not request.has_images:
        return request
    most = card.limits.image_pixels
    # An engine that does not describe its models may well read more than we can.
    passes_unreadable = card.engine_model.capabilities is None
    left = _LARGEST_PICTURES_PER_REQUEST * most
    turns: list[ChatMessage] = []
    for number, turn in enumerate(request.messages):
        parts: list[dict[str, Any]] = []
        for part in turn.content if isinstance(turn.content, list) else ():
            if part["type"] != "text":
                url = part["image_url"]["url"]
                checked = await _check_in_thread(url, number, most, passes_unreadable)
                left -= checked.pixels
                part = part | {"image_url": {"url": checked.url or url}}
            if left < 0:
                raise BadRequestError(
                    f"The pictures together have more than {_LARGEST_PICTURES_PER_REQUEST} times "
                    f"{most} pixels (limit image_pixels). Send fewer or smaller ones.",
                    {"param": "messages"},
                )
            parts.append(part)
        turns.append(turn.model_copy(update={"content": parts}) if parts else turn)
    return request.model_copy(update={"messages": turns})


async def _check_in_thread(
    url: str, turn: int, most_pixels: int, passes_unreadable: bool
) -> _Checked:
    loop = asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(_thread, _check, url, most_pixels, passes_unreadable)
    except ValueError as error:
        message = f"A picture in message {turn + 1} {error}"
        raise BadRequestError(message, {"param": "messages"}) from None


def _check(url: str, most_pixels: int, passes_unreadable: bool) -> _Checked:
    from tokenroom_boxagent.serving import picture_formats  # Pillow is slow to import

    key = hashlib.sha256(url.encode()).digest(), most_pixels
    if (checked := _checked.get(key)) is None:
        try:
            pixels, readable_url = picture_formats.convert(url, most_pixels)
        except picture_formats.UnreadableError:
            if passes_unreadable:
                return _Checked(0, None)
            raise
        checked = _Checked(pixels, None if readable_url == url else readable_url)
        _checked.put(key, checked, len(checked.url or ""))
    return checked
