"""The operator's commands: `load`, `unload`, `remove` and `status`."""

import asyncio
import time

from tokenroom import operator
from tokenroom.operator import RemoteBox
from tokenroom_cli.progress import ProgressDisplay
from tokenroom_cli.settings import Settings
from tokenroom_cli.terminal import command_name, print_table, tell
from tokenroom_protocol.commands import BoxDetail, BoxStatus, Device, Notice, Operation, Order
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError
from tokenroom_protocol.frames import Type
from tokenroom_protocol.text import printable

_SHOWN_NOTICES = 5


def give_order(settings: Settings, node: str | None, kind: Type, order: Order) -> None:
    async def give() -> str:
        async with operator.connected(settings) as room:
            box = _choose(await room.boxes(), node)
            with ProgressDisplay() as progress:

                def show(operation: Operation) -> None:
                    if operation.task:
                        progress(operation.task, operation.done, operation.total)

                try:
                    return await room.command(box, kind, order, show, lambda n: tell(_notice(n)))
                except asyncio.CancelledError:
                    tell(f"The box carries on. `{command_name()} status` shows how far it is.")
                    raise

    print(printable(asyncio.run(give())))


def _choose(boxes: list[RemoteBox], node: str | None) -> RemoteBox:
    chosen = [box for box in boxes if node in (None, box.status.node, box.status.instance_id)]
    if len(chosen) == 1:
        return chosen[0]
    if not boxes:
        raise BoxOfflineError(
            f"No box answers in this room. Start one with `{command_name()} box`."
        )
    problem = "Say which box with --node" if chosen else f"No box is called {node!r}"
    raise BadRequestError(f"{problem}. There are: {', '.join(b.status.node for b in boxes)}.")


def status(settings: Settings, node: str | None) -> None:
    async def gather() -> list[RemoteBox]:
        async with operator.connected(settings) as room:
            return await room.boxes()

    boxes = asyncio.run(gather())
    if not boxes:
        print(f"No box is in this room. Start one with `{command_name()} box`.")
        return
    shown = [box.status for box in ([_choose(boxes, node)] if node else boxes)]
    header = ["NODE", "CARD", "HARDWARE", "MODEL", "STATE", "CONTEXT", "RUNNING", "MEMORY", "LOAD"]
    print_table([header, *(row for box in shown for row in _rows(box))])
    if remarks := [f"{b.node}: {line}" for b in shown if b.detail for line in _remarks(b.detail)]:
        print("\n" + "\n".join(map(printable, remarks)))


def _rows(box: BoxStatus) -> list[list[str]]:
    devices = {device.id: device for device in box.detail.devices} if box.detail else {}
    running = {(c.gpu, c.model): c.in_flight for c in box.detail.cards} if box.detail else {}
    rows = []
    for card in box.models:
        own = [devices[name] for name in card.gpu.split(",") if name in devices]
        state = "degraded" if card.degraded and card.state == "ready" else card.state
        load = f"{running.get((card.gpu, card.model), '-')}" + (
            f"/{card.slots}" if card.slots else ""
        )
        cells = [card.gpu, card.gpu_name, card.model, state, str(card.ctx or "-"), load]
        rows.append([box.node, *cells, *_readings(own)])
    used = {name for card in box.models for name in card.gpu.split(",")}
    idle = [(d.id, d.name, [d]) for d in devices.values() if d.id not in used]
    engines = box.detail.engines if box.detail else []
    idle += [(engine.gpu, engine.address, []) for engine in engines if engine.gpu not in used]
    rows += [[box.node, gpu, name, "-", "empty", "-", "-", *_readings(d)] for gpu, name, d in idle]
    return sorted(rows) or [[box.node, *["-"] * 8]]


def _readings(devices: list[Device]) -> list[str]:
    return [" + ".join(map(reading, devices)) or "-" for reading in (memory_of, _load_of)]


def memory_of(device: Device) -> str:
    if device.memory_total is None:
        return "unknown"
    return f"{(device.memory_used or 0) / 1e9:.1f}/{device.memory_total / 1e9:.1f} GB"


def _load_of(device: Device) -> str:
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
        lines.append(
            f"{time.strftime('%b %d %H:%M', time.localtime(notice.time / 1000))} {_notice(notice)}"
        )
    return lines


def _notice(notice: Notice) -> str:
    return f"[{notice.kind}] {notice.model}: {notice.message}"
