"""Decides when a request that has a fallback should stop waiting for its own model.

The bridge holds a request for a lost box or a restarting engine, and queues it until its deadline.
That is right only if nothing else could answer.
"""

import asyncio
import math
import time
from collections.abc import Callable

from tokenroom._room_backend import RoomBackend
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import ModelListing

_LOOKS_AT_AN_ABSENCE = 2  # a box that only redials is back by the second


class FallbackWatch:
    def __init__(self, room: RoomBackend, limits: Limits, queue_s: float | None) -> None:
        """`queue_s` is how long a stream waits in a queue. None means until its deadline."""
        self._room = room
        self._step_s = limits.heartbeat_s
        self._queue_s = math.inf if queue_s is None else queue_s
        self._asking = asyncio.Lock()
        self._listing: ModelListing | None = None
        self._listed_at = -math.inf

    async def wait_to_leave(
        self, model: str, fallbacks: list[str], has_text: Callable[[], bool], streams: bool
    ) -> bool:
        """Return True once a fallback is the better bet, or False once the answer has begun."""
        absences, unqueued_at, has_slept = 0, time.monotonic(), False
        seen_at = -math.inf
        while True:
            await asyncio.sleep(self._step_s)
            listing = None if has_text() else await self._look()
            if has_text():
                return False
            if self._listed_at == seen_at:  # a timer may fire early, and one look counts once
                continue
            seen_at = self._listed_at
            # A box that has just woken checks its engines. The bridge says if the waking fails.
            has_slept = has_slept or (listing is not None and _sleeps(model, listing))
            is_away = listing is not None and not has_slept and _is_away(model, listing)
            absences = absences + 1 if is_away else 0
            # Only a stream shows that it has left the queue. Any other request may be half done.
            if not (streams and listing and _has_queue(model, listing)):
                unqueued_at = time.monotonic()
            is_long = time.monotonic() - unqueued_at >= self._queue_s
            if listing is None or not (is_long or absences >= _LOOKS_AT_AN_ABSENCE):
                continue
            able = [name for name in fallbacks if _can_answer(name, listing)]
            if any(absences or not _has_queue(name, listing) for name in able):
                return True

    async def _look(self) -> ModelListing | None:
        """Ask the bridge, but once for all the requests that wait."""
        async with self._asking:
            if time.monotonic() - self._listed_at >= self._step_s:
                try:
                    self._listing = await self._room.listing()
                except TokenroomError:  # the request itself can wait out an outage
                    self._listing = None
                self._listed_at = time.monotonic()
        return self._listing


def _can_answer(model: str, listing: ModelListing) -> bool:
    return any(info.model == model and info.can_answer for info in listing.models)


def _sleeps(model: str, listing: ModelListing) -> bool:
    return any(info.model == model and info.asleep for info in listing.models)


def _is_away(model: str, listing: ModelListing) -> bool:
    if listing.overview is None or _can_answer(model, listing):
        return False
    # A card that is paused or drained may yet finish this very request.
    cards = (card for box in listing.overview.boxes if box.online for card in box.cards)
    return not any(card.model == model and card.running for card in cards)


def _has_queue(model: str, listing: ModelListing) -> bool:
    """Return whether requests wait for a slot, rather than for a load or for a box to wake."""
    is_served = any(info.model == model and info.available for info in listing.models)
    return is_served and listing.overview is not None and bool(listing.overview.waiting.get(model))
