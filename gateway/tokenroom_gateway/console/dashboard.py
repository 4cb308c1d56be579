"""Gathers the room's state for the dashboard while someone views it, and sends its orders."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import orjson

from tokenroom._operator import RemoteBox
from tokenroom._room_backend import RoomBackend
from tokenroom._waking import start_waking
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console import box_views
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.console.known_boxes import KnownBoxes
from tokenroom_gateway.console.library_editing import LibraryEditing
from tokenroom_gateway.console.operator_link import OperatorLink
from tokenroom_gateway.console.tasks import Tasks
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BoxOfflineError, ForbiddenError, TokenroomError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import (
    MOST_GONE_BOXES,
    REMEMBER_GONE_S,
    BoxLoad,
    GoneBox,
    ModelListing,
    Overview,
)
from tokenroom_protocol.text import shorten

_UNWATCHED_POLL_HEARTBEATS = 300


@dataclass(frozen=True)
class BridgeView:
    listing: ModelListing | None
    fault: str | None
    lost: list[GoneBox]
    """This includes the boxes that an earlier bridge knew."""

    @property
    def overview(self) -> Overview | None:
        return self.listing.overview if self.listing else None


@dataclass(frozen=True)
class _LastSeen:
    box: Json
    at: float


class Dashboard:
    def __init__(
        self,
        room: RoomBackend,
        link: OperatorLink,
        home: Path,
        operator_keys: Collection[str],
        limits: Limits,
        on_overview: Callable[[Overview], None],
    ) -> None:
        """`on_overview` is shown every overview, so that others need not ask for their own."""
        self._on_overview = on_overview
        self._room = room
        self._link = link
        self._limits = limits
        self._operator = link.operator
        self.library = LibraryEditing(self._operator, operator_keys)
        self.tasks = Tasks()
        self.refusal: str | None = None
        """Why the relay keeps the boxes from this gateway: it is an ask-only member."""
        self._boxes = CachedQuery(self._ask_boxes, limits.heartbeat_s / 2)
        self._known = KnownBoxes(home)
        self._bridge = CachedQuery(self._ask_bridge, limits.heartbeat_s / 2)
        self.state = CachedQuery(self._build_state, limits.heartbeat_s / 2)
        self._answers: list[tuple[RemoteBox, float]] = []
        self._last_seen: dict[str, _LastSeen] = {}
        self._earlier_runs: deque[_LastSeen] = deque(maxlen=MOST_GONE_BOXES)
        """Boxes as they were before a restart, which took their speed history with it."""

    async def run(self) -> None:
        """Do the background work until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._known.run())
            group.create_task(self.tasks.run())
            group.create_task(self._link.run())
            while True:  # a box that is lost while nobody looks must be known too
                await asyncio.sleep(_UNWATCHED_POLL_HEARTBEATS * self._limits.heartbeat_s)
                await self._bridge.get()

    @property
    def is_linked(self) -> bool:
        return self._room.down is None

    async def ask_room(self) -> tuple[BridgeView, list[RemoteBox]]:
        """Return what the bridge and the boxes say. All viewers share one recent answer."""
        return await asyncio.gather(self._bridge.get(), self._boxes.get())

    async def expected_boxes(self) -> list[BoxLoad]:
        """Return the boxes that are online, asleep or lately lost. Without a bridge, none."""
        view = await self._bridge.get()
        if view.overview is None:
            return []
        return [
            *(box for box in view.overview.awake if box.online),
            *view.overview.asleep,
            *view.lost,
        ]

    async def submit(self, key: OperatorKey, node: str, kind: CommandType, order: Order) -> str:
        """Sign an order and send it to a box. Return the nonce by which the page follows it."""
        named = [box for box in await self._boxes.get() if box.status.node == node]
        if self.refusal:
            raise ForbiddenError(self.refusal)
        if len(named) != 1:
            problem = "Several boxes are" if named else "No box that answers is"
            raise BoxOfflineError(f"{problem} called {shorten(node)!r}. See the boxes' logs.")
        return await self._operator.with_key(key).submit(named[0], kind, order)

    async def wake(self, node: str) -> str:
        """Have a sleeping box woken, and return what to tell the operator."""
        is_waking = await start_waking(await self._link.connect(), node)
        return f"{node!r} is being woken." if is_waking else f"{node!r} is awake already."

    async def _ask_boxes(self) -> list[RemoteBox]:
        operator = await self._link.connect()
        try:
            answering = await operator.boxes()
        except ForbiddenError as error:
            self.refusal = error.message
            return []
        if operator.down is None:
            self.refusal = None
        now, nodes = time.monotonic(), {box.status.node for box in answering}
        # One late answer must not take a box, and its buttons, off the page.
        self._answers = [(box, now) for box in answering] + [
            (box, at)
            for box, at in self._answers
            if box.status.node not in nodes and now - at < self._limits.box_silence_s
        ]
        return [box for box, _ in self._answers]

    async def _ask_bridge(self) -> BridgeView:
        try:
            listing, fault = await self._room.listing(), None
        except TokenroomError as error:
            listing, fault = None, error.message
        if overview := listing.overview if listing else None:
            self._on_overview(overview)
        return BridgeView(listing, fault, await self._known.lost(overview))

    async def _build_state(self) -> bytes:
        view, answering = await self.ask_room()
        overview = view.overview
        present = box_views.boxes(answering, view.listing)
        self._add_gone(view.lost)
        self._note_restarts(present)
        boxes = map(self._with_earlier_runs, present + self._offline_boxes(present))
        state = {
            "fault": view.fault,
            "linked": self.is_linked,
            "refusal": self.refusal,
            "library": [
                {"model": info.model, "state": info.shown_state}
                for info in (view.listing.models if view.listing else ())
                if info.is_in_library
            ],
            "overview": overview
            and overview.model_dump(by_alias=True, exclude={"boxes", "gone", "asleep"}),
            "boxes": sorted(boxes, key=lambda box: box["node"]),
        }
        return orjson.dumps(state)

    def _add_gone(self, gone: list[GoneBox]) -> None:
        """Record the boxes that the bridge lost. A recent, fuller record of our own is kept."""
        for load in gone:
            at, own = time.time() - load.gone_ms / 1000, self._last_seen.get(load.node)
            if own is None or at - own.at > self._limits.box_silence_s:
                self._last_seen[load.node] = _LastSeen(box_views.from_bridge(load), at)

    def _note_restarts(self, present: list[Json]) -> None:
        for box in present:
            seen = self._last_seen.get(box["node"])
            if seen and seen.box["address"] not in (None, box["address"]):
                self._earlier_runs.append(seen)
            # A box that was only slow to answer still has its own history.
            same = [run for run in self._earlier_runs if run.box["address"] == box["address"]]
            for run in same:
                self._earlier_runs.remove(run)

    def _with_earlier_runs(self, box: Json) -> Json:
        earlier = [
            card
            for seen in self._earlier_runs
            if seen.box["node"] == box["node"]
            for card in box_views.history(seen.box, time.time() - seen.at)
        ]
        return box | {"pastCards": box["pastCards"] + earlier}

    def _offline_boxes(self, present: list[Json]) -> list[Json]:
        """Describe the lost boxes. They stay on the page even if no bridge remembers them."""
        now = time.time()
        here = {box["node"]: _LastSeen(box, now) for box in present}
        absent = [seen for node, seen in self._last_seen.items() if node not in here]
        gone = [seen for seen in absent if now - seen.at < REMEMBER_GONE_S]
        gone = sorted(gone, key=lambda seen: seen.at)[-MOST_GONE_BOXES:]
        self._last_seen = here | {seen.box["node"]: seen for seen in gone}
        return [box_views.absent(seen.box, now - seen.at) for seen in gone]
