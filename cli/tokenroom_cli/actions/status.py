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
from tokenroom._operator import Operator, RemoteBox, connect_operator
from tokenroom_cli.actions import library
from tokenroom_cli.output.terminal import command_name, print_json, table_lines
from tokenroom_cli.settings import Settings
from tokenroom_protocol.cards import CardReport, LineReport, instance_id
from tokenroom_protocol.commands import BoxDetail, BoxStatus, BuildDetail, Device, Notice
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError, UnreachableError
from tokenroom_protocol.identity import UNKNOWN
from tokenroom_protocol.overview import BoxLoad, Overview
from tokenroom_protocol.text import printable
from tokenroom_protocol.weights import Transfer

_SHOWN_NOTICES = 5
_HEADER = ["NODE", "CARD", "HARDWARE", "MODEL", "STATE", "CONTEXT", "RUNNING", "MEMORY", "LOAD"]
_SOFTWARE_HEADER = ["NODE", "RELEASE", "ENGINE", "CARD", "MODEL", "QUANT", "SOURCE"]


@dataclass(frozen=True)
class _MissingBox:
    """A box that the bridge knows, and that did not answer."""

    load: BoxLoad
    gone_ms: int | None = None
    """None while the bridge still counts it as online."""

    def to_payload(self) -> dict[str, object]:
        cards = [card.to_payload() for card in self.load.cards]
        return {"node": self.load.node, "state": self.state, "goneMs": self.gone_ms, "cards": cards}

    @property
    def state(self) -> str:
        return "silent" if self.gone_ms is None else "lost"

    def rows(self) -> list[list[str]]:
        cards = [[card.gpu, card.gpu_name, card.model] for card in self.load.cards] or [["-"] * 3]
        return [[self.load.node, *card, self.state, *["-"] * 4] for card in cards]

    def remark(self) -> str:
        if self.gone_ms is None:
            return f"{self.load.node}: It did not answer in time. It may be slow, or just lost."
        seconds = self.gone_ms // 1000
        ago = f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"
        return (
            f"{self.load.node}: Lost {ago} ago. "
            f"Check that `{command_name()} box` runs there, and reaches the relay."
        )


@dataclass(frozen=True)
class _Status:
    boxes: list[BoxStatus] = field(default_factory=list)
    missing: list[_MissingBox] = field(default_factory=list)
    has_bridge: bool = False
    overview: Overview | None = None
    library: list[ModelView] = field(default_factory=list)
    error: str | None = None

    def to_payload(self) -> dict[str, object]:
        bridge = self.overview.to_payload() if self.overview else {}
        return {
            "boxes": [box.to_payload() for box in self.boxes],
            "missing": [box.to_payload() for box in self.missing],
            "bridge": bridge if self.has_bridge else None,
            "library": [model.to_payload() for model in self.library],
            "error": self.error,
        }

    def __str__(self) -> str:
        if self.error:
            return printable(self.error)
        lines = [f"No box is in this room. Start one with `{command_name()} box`."]
        rows = [row for box in self.boxes for row in _rows(box)]
        rows += [row for box in self.missing for row in box.rows()]
        if rows:
            lines = table_lines(_HEADER, rows)
        if software := [row for box in self.boxes for row in _software_rows(box)]:
            lines += ["", *table_lines(_SOFTWARE_HEADER, software)]
        if self.library:
            lines += ["", *library.lines_for(self.library)]
        lines += ["", *self._bridge_lines(), *self._line_speeds()]
        remarks = [box.remark() for box in self.missing]
        remarks += [
            f"{b.node}: {line}" for b in self.boxes if b.detail for line in _remarks(b.detail)
        ]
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
        speeds = {box.node: _line_text(box.agent.line) for box in self.boxes if box.agent}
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
    missing = _missing_boxes(overview, {box.status.node for box in boxes}) if overview else []
    models = []
    if not node and listing and any(model.state for model in listing.models):
        editor = LibraryEditor(room, boxes, settings.operator_keys)
        models = view_of(await editor.read(), boxes, listing)
    if named := [box for box in missing if node in (box.load.node, instance_id(box.load.node))]:
        boxes, missing = [], named
    elif node and boxes:
        boxes, missing = [choose_box(boxes, node)], []
    statuses = [box.status for box in boxes]
    return _Status(statuses, missing, listing is not None, overview, models)


def _missing_boxes(overview: Overview, answering: set[str]) -> list[_MissingBox]:
    known = {box.node: _MissingBox(box) for box in overview.boxes}
    known |= {box.node: _MissingBox(box, box.gone_ms) for box in overview.gone}
    return [known[node] for node in sorted(known.keys() - answering)]


def choose_box(boxes: list[RemoteBox], node: str | None) -> RemoteBox:
    """Return the box with this name, or the only box if no name is given."""
    chosen = [box for box in boxes if node in (None, box.status.node, box.status.instance_id)]
    if len(chosen) == 1:
        return chosen[0]
    if not boxes:
        raise BoxOfflineError(
            f"No box answers in this room. Start one with `{command_name()} box`."
        )
    problem = "Say which box with --node" if chosen else f"No box is called {node!r}"
    raise BadRequestError(f"{problem}. There are: {', '.join(b.status.node for b in boxes)}.")


def _rows(box: BoxStatus) -> list[list[str]]:
    """Return a row for each card of a box, and for each device or engine without a model."""
    devices = {device.id: device for device in box.detail.devices} if box.detail else {}
    running = {(c.gpu, c.model): c.in_flight for c in box.detail.cards} if box.detail else {}
    rows = []
    for card in box.models:
        card_devices = [devices[name] for name in card.gpu.split(",") if name in devices]
        state = "degraded" if card.degraded and card.state == "ready" else card.state
        slots = f"/{card.slots}" if card.slots else ""
        busy = f"{running.get((card.gpu, card.model), '-')}{slots}"
        cells = [card.gpu, card.gpu_name, card.model, state, str(card.ctx or "-"), busy]
        rows.append([box.node, *cells, *_readings(card_devices)])
    used = {name for card in box.models for name in card.gpu.split(",")}
    idle = [(d.id, d.name, [d]) for d in devices.values() if d.id not in used]
    engines = box.detail.engines if box.detail else []
    idle += [(engine.gpu, engine.address, []) for engine in engines if engine.gpu not in used]
    rows += [[box.node, gpu, name, "-", "empty", "-", "-", *_readings(d)] for gpu, name, d in idle]
    return sorted(rows) or [[box.node, *["-"] * 8]]


def _software_rows(box: BoxStatus) -> list[list[str | None]]:
    """Return what a box runs: its release, and each card's engine, quant and source."""
    detail = box.detail
    release, build = (detail.release, _build_text(detail.build)) if detail else (None, None)
    sources = {(c.gpu, c.model): c.source for c in detail.cards} if detail else {}
    attached = {engine.gpu for engine in detail.engines} if detail else set()

    def cells(card: CardReport) -> list[str | None]:
        identity = card.identity or UNKNOWN
        engine = "attached" if card.gpu in attached else build
        if "transcription" in (card.capabilities or ()) and card.gpu not in attached:
            engine = "whisper.cpp"
        source = sources.get((card.gpu, card.model)) or identity.label
        return [engine, card.gpu, card.model, identity.quant, source]

    cards = sorted(box.models, key=lambda card: (card.gpu, card.model))
    rows = [[box.node, release, *cells(card)] for card in cards]
    return rows or [[box.node, release, build, None, None, None, None]]


def _line_text(line: LineReport | None) -> str:
    """Return what has been measured of a box's line. Only large requests measure its rate."""
    figures = []
    if line and line.round_trip_ms is not None:
        figures.append(f"{line.round_trip_ms or '<1'} ms round trip")
    if line and line.receive_bytes_per_s:
        figures.append(f"{round(line.receive_bytes_per_s * 8 / 1e6, 2):g} Mbit/s")
    return ", ".join(figures)


def _build_text(build: BuildDetail | None) -> str | None:
    if build is None:
        return None
    origin = "" if build.origin == "release" else f"({build.origin})"
    return " ".join(filter(None, ["llama.cpp", build.tag, build.variant, origin]))


def _readings(devices: list[Device]) -> list[str]:
    return [" + ".join(map(reading, devices)) or "-" for reading in (memory_text, _load_text)]


def memory_text(device: Device) -> str:
    if device.memory_total is None:
        return "unknown"
    return f"{(device.memory_used or 0) / 1e9:.1f}/{device.memory_total / 1e9:.1f} GB"


def _load_text(device: Device) -> str:
    figures = ((device.load_percent, "%"), (device.temperature_c, " C"), (device.power_w, " W"))
    return ", ".join(f"{value:.0f}{unit}" for value, unit in figures if value is not None) or "-"


def _remarks(detail: BoxDetail) -> list[str]:
    lines = [f"{card.model}: {card.fault}" for card in detail.cards if card.fault]
    lines += [f"{c.model} on {c.gpu}: {c.options}" for c in detail.cards if c.options]
    lines += [engine.fault for engine in detail.engines if engine.fault]
    for operation in detail.operations:
        if operation.outcome is None:
            share = f" ({operation.done / operation.total:.0%})" if operation.total else ""
            lines.append(f"{operation.task or 'A command is running'}{share}")
    lines += map(_transfer_line, detail.transfers)
    if count := len(detail.found):
        models = "1 model" if count == 1 else f"{count} models"
        lines.append(f"It can use {models} of other programs: `{command_name()} status --found`.")
    ended = [operation.outcome for operation in detail.operations if operation.outcome]
    lines += [f"Last command: {last.get('message') or last.get('error')}" for last in ended[-1:]]
    for notice in detail.notices[-_SHOWN_NOTICES:]:
        when = time.strftime("%b %d %H:%M", time.localtime(notice.time / 1000))
        lines.append(f"{when} {notice_line(notice)}")
    return lines


def _transfer_line(transfer: Transfer) -> str:
    if not transfer.origin:
        return f"Looking for {transfer.source}"
    speed = f", {transfer.bytes_per_s / 1e6:.1f} MB/s" if transfer.bytes_per_s else ""
    share = transfer.done / max(transfer.total, 1)
    return f"Fetching {transfer.source} from {transfer.origin} ({share:.0%}{speed})"


def notice_line(notice: Notice) -> str:
    return f"[{notice.kind}] {notice.model}: {notice.message}"
