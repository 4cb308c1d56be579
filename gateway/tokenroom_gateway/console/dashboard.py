"""The room as the dashboard sees it. It is asked only while someone looks."""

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
class _Sighting:
    box: Json
    at: float


class Dashboard:
    def __init__(self, room: RoomBackend, link: Link, limits: Limits) -> None:
        """`link` is a second one, so that the boxes' details never hold up a token."""
        self._room = room
        self._link = link
        self._limits = limits
        self._operator = Operator(link, None, limits)
        self._wanted = asyncio.Event()
        self._boxes = CachedQuery(self._ask_boxes, limits.heartbeat_s / 2)
        self.state = CachedQuery(self._ask_state, limits.heartbeat_s / 2)
        self._heard: list[tuple[RemoteBox, float]] = []
        self._seen: dict[str, _Sighting] = {}

    async def run(self) -> None:
        await self._wanted.wait()
        while True:
            try:
                await self._link.run(self._operator.handle)
            except TokenroomError as refusal:  # only the gateway's own link may end it
                self._operator.handle(LinkDown(refusal.message))
            await asyncio.sleep(self._limits.heartbeat_s)

    async def submit(self, key: OperatorKey, node: str, kind: CommandType, order: Order) -> str:
        named = [box for box in await self._boxes.get() if box.status.node == node]
        if len(named) != 1:
            problem = "Several boxes are" if named else "No box that answers is"
            raise BoxOfflineError(f"{problem} called {shorten(node)!r}. See the boxes' logs.")
        self._operator.key = key
        return await self._operator.submit(named[0], kind, order)

    async def _ask_boxes(self) -> list[RemoteBox]:
        self._wanted.set()
        await asyncio.wait([self._operator.first_contact], timeout=self._limits.list_timeout_s)
        answering = await self._operator.boxes()
        now, nodes = time.monotonic(), {box.status.node for box in answering}
        # One late answer must not take a box, and its buttons, off the page.
        self._heard = [(box, now) for box in answering] + [
            (box, at)
            for box, at in self._heard
            if box.status.node not in nodes and now - at < self._limits.box_silence_s
        ]
        return [box for box, _ in self._heard]

    async def _ask_bridge(self) -> tuple[Overview | None, str | None]:
        try:
            return await self._room.overview(), None
        except TokenroomError as error:
            return None, error.message

    async def _ask_state(self) -> bytes:
        (overview, fault), answering = await asyncio.gather(self._ask_bridge(), self._boxes.get())
        present = box_views.boxes(answering, overview)
        self._catch_up(overview.gone if overview else [])
        state = {
            "fault": fault,
            "linked": self._room.down is None,
            "overview": overview and overview.model_dump(by_alias=True, exclude={"boxes", "gone"}),
            "boxes": sorted(present + self._missing(present), key=lambda box: box["node"]),
        }
        return orjson.dumps(state)

    def _catch_up(self, gone: list[GoneBox]) -> None:
        """On the boxes that went while nobody looked. Our own sighting has more, if it is fresh."""
        for load in gone:
            at, own = time.time() - load.gone_ms / 1000, self._seen.get(load.node)
            if own is None or at - own.at > self._limits.box_silence_s:
                self._seen[load.node] = _Sighting(box_views.from_bridge(load), at)

    def _missing(self, present: list[Json]) -> list[Json]:
        """A lost box stays on the page, also where no bridge remembers it."""
        now = time.time()
        here = {box["node"]: _Sighting(box, now) for box in present}
        gone = [s for n, s in self._seen.items() if n not in here and now - s.at < REMEMBER_GONE_S]
        gone = sorted(gone, key=lambda sighting: sighting.at)[-MOST_GONE_BOXES:]
        self._seen = here | {sighting.box["node"]: sighting for sighting in gone}
        return [box_views.offline(sighting.box, now - sighting.at) for sighting in gone]
