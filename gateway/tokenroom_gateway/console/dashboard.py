"""Gathers the room's state for the dashboard while someone views it, and sends its orders."""

import asyncio
import time
from dataclasses import dataclass

import orjson

from tokenroom._operator import Operator, RemoteBox
from tokenroom._room_backend import RoomBackend
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console import box_views
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.interfaces import Link, LinkDown
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import MOST_GONE_BOXES, REMEMBER_GONE_S, GoneBox, Overview
from tokenroom_protocol.text import shorten


@dataclass(frozen=True)
class _LastSeen:
    box: Json
    at: float


class Dashboard:
    """Gathers the room's state. It has its own link, so that large replies never delay a token."""

    def __init__(self, room: RoomBackend, link: Link, limits: Limits) -> None:
        self._room = room
        self._link = link
        self._limits = limits
        self._operator = Operator(link, None, limits)
        self._first_viewer = asyncio.Event()
        self._boxes = CachedQuery(self._ask_boxes, limits.heartbeat_s / 2)
        self.state = CachedQuery(self._build_state, limits.heartbeat_s / 2)
        self._answers: list[tuple[RemoteBox, float]] = []
        self._last_seen: dict[str, _LastSeen] = {}

    async def run(self) -> None:
        """Keep the link connected from the first viewer on, until cancelled."""
        await self._first_viewer.wait()
        while True:
            try:
                await self._link.run(self._operator.handle)
            except TokenroomError as refusal:  # only the main link may end the gateway
                self._operator.handle(LinkDown(refusal.message))
            await asyncio.sleep(self._limits.heartbeat_s)

    async def submit(self, key: OperatorKey, node: str, kind: CommandType, order: Order) -> str:
        """Sign an order and send it to a box. Return the nonce by which the page follows it."""
        named = [box for box in await self._boxes.get() if box.status.node == node]
        if len(named) != 1:
            problem = "Several boxes are" if named else "No box that answers is"
            raise BoxOfflineError(f"{problem} called {shorten(node)!r}. See the boxes' logs.")
        self._operator.key = key
        return await self._operator.submit(named[0], kind, order)

    async def _ask_boxes(self) -> list[RemoteBox]:
        self._first_viewer.set()
        await asyncio.wait([self._operator.first_contact], timeout=self._limits.list_timeout_s)
        answering = await self._operator.boxes()
        now, nodes = time.monotonic(), {box.status.node for box in answering}
        # One late answer must not take a box, and its buttons, off the page.
        self._answers = [(box, now) for box in answering] + [
            (box, at)
            for box, at in self._answers
            if box.status.node not in nodes and now - at < self._limits.box_silence_s
        ]
        return [box for box, _ in self._answers]

    async def _ask_bridge(self) -> tuple[Overview | None, str | None]:
        try:
            return await self._room.overview(), None
        except TokenroomError as error:
            return None, error.message

    async def _build_state(self) -> bytes:
        (overview, fault), answering = await asyncio.gather(self._ask_bridge(), self._boxes.get())
        present = box_views.boxes(answering, overview)
        self._add_gone(overview.gone if overview else [])
        state = {
            "fault": fault,
            "linked": self._room.down is None,
            "overview": overview and overview.model_dump(by_alias=True, exclude={"boxes", "gone"}),
            "boxes": sorted(present + self._offline_boxes(present), key=lambda box: box["node"]),
        }
        return orjson.dumps(state)

    def _add_gone(self, gone: list[GoneBox]) -> None:
        """Record the boxes that the bridge lost. A recent, fuller record of our own is kept."""
        for load in gone:
            at, own = time.time() - load.gone_ms / 1000, self._last_seen.get(load.node)
            if own is None or at - own.at > self._limits.box_silence_s:
                self._last_seen[load.node] = _LastSeen(box_views.from_bridge(load), at)

    def _offline_boxes(self, present: list[Json]) -> list[Json]:
        """Describe the lost boxes. They stay on the page even if no bridge remembers them."""
        now = time.time()
        here = {box["node"]: _LastSeen(box, now) for box in present}
        absent = [seen for node, seen in self._last_seen.items() if node not in here]
        gone = [seen for seen in absent if now - seen.at < REMEMBER_GONE_S]
        gone = sorted(gone, key=lambda seen: seen.at)[-MOST_GONE_BOXES:]
        self._last_seen = here | {seen.box["node"]: seen for seen in gone}
        return [box_views.offline(seen.box, now - seen.at) for seen in gone]
