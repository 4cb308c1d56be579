"""Shows the boxes, their cards and the bridge, for `tokenroom status`."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rich.live import Live
from rich.text import Text

from tokenroom._name_clashes import clash_warnings
from tokenroom._operator import Operator, RemoteBox, connect_operator
from tokenroom_cli.output.terminal import command_name, print_json, table_lines
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import BoxDetail, BoxStatus, Device, Notice
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError, UnreachableError
from tokenroom_protocol.overview import Overview
from tokenroom_protocol.text import printable

_SHOWN_NOTICES = 5
_HEADER = ["NODE", "CARD", "HARDWARE", "MODEL", "STATE", "CONTEXT", "RUNNING", "MEMORY", "LOAD"]


@dataclass(frozen=True)
class _Status:
    boxes: list[BoxStatus] = field(default_factory=list)
    has_bridge: bool = False
    overview: Overview | None = None
    error: str | None = None

    def to_payload(self) -> dict[str, object]:
        bridge = self.overview.to_payload() if self.overview else {}
        return {
            "boxes": [box.to_payload() for box in self.boxes],
            "bridge": bridge if self.has_bridge else None,
            "error": self.error,
        }

    def __str__(self) -> str:
        if self.error:
            return printable(self.error)
        lines = [f"No box is in this room. Start one with `{command_name()} box`."]
        if self.boxes:
            lines = table_lines(_HEADER, (row for box in self.boxes for row in _rows(box)))
        lines += ["", *self._bridge_lines()]
        remarks = [
            f"{b.node}: {line}" for b in self.boxes if b.detail for line in _remarks(b.detail)
        ]
        remarks += clash_warnings(self.boxes, self.overview)
        return "\n".join(map(printable, [*lines, "", *remarks] if remarks else lines))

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


def show(settings: Settings, node: str | None, *, as_json: bool) -> None:
    async def fetch_once() -> _Status:
        async with connect_operator(settings) as room:
            return await _fetch_status(room, node)

    status = asyncio.run(fetch_once())
    if as_json:
        print_json(status.to_payload())
    else:
        print(status)


def watch(settings: Settings, node: str | None, *, as_json: bool) -> None:
    async def follow(draw: Callable[[_Status], None]) -> None:
        while True:
            try:
                async with connect_operator(settings) as room:
                    while True:  # each fetch takes one heartbeat, so no sleep is needed
                        try:
                            draw(await _fetch_status(room, node))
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


async def _fetch_status(room: Operator, node: str | None) -> _Status:
    boxes, listing = await asyncio.gather(room.boxes(), room.bridge_listing())
    if room.down:
        raise UnreachableError(room.down.reason)
    if node and boxes:
        boxes = [choose_box(boxes, node)]
    return _Status(
        [box.status for box in boxes],
        has_bridge=listing is not None,
        overview=listing.overview if listing else None,
    )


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
    ended = [operation.outcome for operation in detail.operations if operation.outcome]
    lines += [f"Last command: {last.get('message') or last.get('error')}" for last in ended[-1:]]
    for notice in detail.notices[-_SHOWN_NOTICES:]:
        when = time.strftime("%b %d %H:%M", time.localtime(notice.time / 1000))
        lines.append(f"{when} {notice_line(notice)}")
    return lines


def notice_line(notice: Notice) -> str:
    return f"[{notice.kind}] {notice.model}: {notice.message}"
