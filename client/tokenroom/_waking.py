"""Asks the bridge to have a sleeping box woken, and follows it until it is awake."""

import asyncio

from tokenroom._operator import Operator
from tokenroom_protocol.cards import Rest
from tokenroom_protocol.errors import (
    BadRequestError,
    BoxOfflineError,
    ForbiddenError,
    UnreachableError,
)
from tokenroom_protocol.overview import AsleepBox, Overview
from tokenroom_protocol.text import shorten

_POLL_S = 0.1


async def start_waking(room: Operator, node: str) -> bool:
    """Return whether the box is now being woken. If not, it is awake already."""
    overview = await _overview(room, wake=node)
    if _asleep(overview, node) or _is_online(overview, node):
        return _asleep(overview, node) is not None
    names = shorten(", ".join(box.node for box in overview.asleep), 600) or "none"
    raise BadRequestError(f"No sleeping box is called {shorten(node)!r}. Asleep: {names}.")


async def wake(room: Operator, node: str) -> str:
    """Wake a box, and return once it is back. The bridge gives up after `wake_s`."""
    if not await start_waking(room, node):
        return f"{node!r} is awake already."
    while True:
        await asyncio.sleep(_POLL_S)
        overview = await _overview(room)
        if (box := _asleep(overview, node)) is None:
            if _is_online(overview, node):
                return f"{node!r} is awake."
            raise BoxOfflineError(f"The box {node!r} did not wake. Switch it on.")
        if box.rest != Rest.WAKING:
            if box.fault:
                raise BoxOfflineError(box.fault)
            await _overview(room, wake=node)  # another bridge has taken over


async def _overview(room: Operator, wake: str | None = None) -> Overview:
    if (listing := await room.bridge_listing(wake)) is None:
        raise UnreachableError("No bridge answers in this room, and only a bridge has boxes woken.")
    if listing.version is None:
        raise BadRequestError("The bridge is too old to wake a box. Upgrade tokenroom there.")
    if listing.overview is None:
        raise ForbiddenError("An ask-only member wakes a box by asking one of its models.")
    return listing.overview


def _asleep(overview: Overview, node: str) -> AsleepBox | None:
    return next((box for box in overview.asleep if box.node == node), None)


def _is_online(overview: Overview, node: str) -> bool:
    return any(box.node == node and box.online for box in overview.boxes)
