"""Shows the boxes, their cards and the bridge, for `tokenroom status`."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.live import Live
from rich.text import Text

from tokenroom._library import LibraryEditor
from tokenroom._library_view import ModelView, view_of
from tokenroom._name_clashes import clash_warnings
from tokenroom._operator import Operator, connect_operator
from tokenroom_cli.actions import library, status_rows
from tokenroom_cli.actions.absent_boxes import MissingBox, absent_rows, missing_boxes, sleep_remark
from tokenroom_cli.actions.box_choice import choose_box, is_meant
from tokenroom_cli.output.terminal import command_name, print_json, table_lines
from tokenroom_cli.settings import Settings
from tokenroom_protocol.cards import Rest
from tokenroom_protocol.commands import BoxStatus
from tokenroom_protocol.errors import BadRequestError, UnreachableError
from tokenroom_protocol.overview import AsleepBox, Overview
from tokenroom_protocol.text import printable

_HEADER = ["NODE", "CARD", "HARDWARE", "MODEL", "STATE", "CONTEXT", "RUNNING", "MEMORY", "LOAD"]
_SOFTWARE_HEADER = ["NODE", "RELEASE", "ENGINE", "CARD", "MODEL", "QUANT", "SOURCE"]


@dataclass(frozen=True)
class _Status:
    boxes: list[BoxStatus] = field(default_factory=list)
    missing: list[MissingBox] = field(default_factory=list)
    has_bridge: bool = False
    overview: Overview | None = None
    library: list[ModelView] = field(default_factory=list)
    asleep: list[AsleepBox] = field(default_factory=list)
    error: str | None = None

    def to_payload(self) -> dict[str, object]:
        bridge = self.overview.to_payload() if self.overview else {}
        return {
            "boxes": [box.to_payload() for box in self.boxes],
            "missing": [box.to_payload() for box in self.missing],
            "asleep": [box.to_payload() for box in self.asleep],
            "bridge": bridge if self.has_bridge else None,
            "library": [model.to_payload() for model in self.library],
            "error": self.error,
        }

    def __str__(self) -> str:
        if self.error:
            return printable(self.error)
        lines = [f"No box is in this room. Start one with `{command_name()} box`."]
        rows = [row for box in self.boxes for row in status_rows.card_rows(box)]
        rows += [row for box in self.missing for row in absent_rows(box.load, box.state)]
        rows += [row for box in self.asleep for row in absent_rows(box, box.rest or Rest.ASLEEP)]
        if rows:
            lines = table_lines(_HEADER, rows)
        if software := [row for box in self.boxes for row in status_rows.software_rows(box)]:
            lines += ["", *table_lines(_SOFTWARE_HEADER, software)]
        if self.library:
            lines += ["", *library.lines_for(self.library)]
        lines += ["", *self._bridge_lines(), *self._line_speeds()]
        remarks = [box.remark() for box in self.missing]
        remarks += [f"{box.node}: {sleep_remark(box)}" for box in self.asleep]
        remarks += [line for box in self.boxes for line in status_rows.remarks(box)]
        remarks += clash_warnings(self.boxes, self.overview)
        return "\n".join(map(printable, [*lines, "", *remarks] if remarks else lines))

    def found_models(self) -> str:
        rows = [
            [box.node, found.owner, f"{found.size / 1e9:.1f} GB", found.source]
            for box in self.boxes
            for found in (box.detail.found if box.detail else ())
        ]
        if not rows:
            return "No box finds a model of another program. TOKENROOM_MODEL_PATHS adds folders."
        return "\n".join(map(printable, table_lines(["NODE", "FOUND IN", "SIZE", "SOURCE"], rows)))

    def _line_speeds(self) -> list[str]:
        speeds = {
            box.node: status_rows.line_text(box.agent.line) for box in self.boxes if box.agent
        }
        return [f"Line to {node}: {speed}" for node, speed in speeds.items() if speed]

    def _bridge_lines(self) -> list[str]:
        if not self.has_bridge:
            return [f"Bridge: none answers. Start one with `{command_name()} bridge`."]
        if (overview := self.overview) is None:
            return ["Bridge: an earlier release, which does not report its queue."]
        waiting = [f"{count} for {model}" for model, count in overview.waiting.items() if count]
        return [
            f"Bridge: {overview.bridge}, {overview.policy}, standbys {overview.standbys}, "
            f"failovers {overview.failovers}",
            f"Queue: {', '.join(waiting) or 'empty'}",
        ]


def show(settings: Settings, node: str | None, *, as_json: bool, found: bool = False) -> None:
    async def fetch_once() -> _Status:
        async with connect_operator(settings) as room:
            return await _fetch_status(room, node, settings)

    status = asyncio.run(fetch_once())
    if as_json:
        print_json(status.to_payload())
    else:
        print(status.found_models() if found else status)


def watch(settings: Settings, node: str | None, *, as_json: bool) -> None:
    async def follow(draw: Callable[[_Status], None]) -> None:
        while True:
            try:
                async with connect_operator(settings) as room:
                    while True:  # each fetch takes one heartbeat, so no sleep is needed
                        try:
                            draw(await _fetch_status(room, node, settings))
                        except BadRequestError as no_such_box:
                            draw(_Status(error=no_such_box.message))
            except UnreachableError as error:
                draw(_Status(error=error.message))
                await asyncio.sleep(settings.limits.heartbeat_s)

    with contextlib.suppress(KeyboardInterrupt), _display(as_json=as_json) as draw:
        asyncio.run(follow(draw))


@contextlib.contextmanager
def _display(*, as_json: bool) -> Iterator[Callable[[_Status], None]]:
    def stamped(status: _Status) -> str:
        return f"{time.strftime('%H:%M:%S')}\n{status}\n"

    if as_json:
        yield lambda status: print_json(status.to_payload())
    elif not sys.stdout.isatty():
        yield lambda status: print(stamped(status), flush=True)
    else:
        with Live(screen=True, auto_refresh=False) as live:
            yield lambda status: live.update(Text(stamped(status)), refresh=True)


async def _fetch_status(room: Operator, node: str | None, settings: Settings) -> _Status:
    boxes, listing = await asyncio.gather(room.boxes(), room.bridge_listing())
    if room.down:
        raise UnreachableError(room.down.reason)
    overview = listing.overview if listing else None
    asleep = sorted(overview.asleep if overview else [], key=lambda box: box.node)
    boxes = [box for box in boxes if all(box.status.node != other.node for other in asleep)]
    missing = missing_boxes(overview, {box.status.node for box in boxes}) if overview else []
    models = []
    if not node and listing and any(model.is_in_library for model in listing.models):
        editor = LibraryEditor(room, boxes, settings.operator_keys)
        models = view_of(await editor.read(), boxes, listing)
    if node and (boxes or missing or asleep):
        missing = [box for box in missing if is_meant(box.load.node, node)]
        asleep = [box for box in asleep if is_meant(box.node, node)]
        boxes = [] if missing or asleep else [await choose_box(room, boxes, node)]
    statuses = [box.status for box in boxes]
    return _Status(statuses, missing, listing is not None, overview, models, asleep)
