"""Words what a box that answers says of itself, as rows and remarks for `tokenroom status`."""

import time

from tokenroom_cli.output.terminal import command_name
from tokenroom_protocol.cards import CardReport, LineReport, Rest
from tokenroom_protocol.commands import BoxDetail, BoxStatus, BuildDetail, Device, Notice
from tokenroom_protocol.identity import UNKNOWN
from tokenroom_protocol.weights import Transfer

_SHOWN_NOTICES = 5


def card_rows(box: BoxStatus) -> list[list[str]]:
    """Return a row for each card of a box, and for each device or engine without a model."""
    devices = {device.id: device for device in box.detail.devices} if box.detail else {}
    running = {(c.gpu, c.model): c.in_flight for c in box.detail.cards} if box.detail else {}
    rows = []
    for card in box.models:
        card_devices = [devices[name] for name in card.gpu.split(",") if name in devices]
        state = "degraded" if card.degraded and card.state == "ready" else card.shown_state
        slots = f"/{card.slots}" if card.slots else ""
        busy = f"{running.get((card.gpu, card.model), '-')}{slots}"
        cells = [card.gpu, card.gpu_name, card.model, state, str(card.ctx or "-"), busy]
        rows.append([box.node, *cells, *_readings(card_devices)])
    used = {name for card in box.models for name in card.gpu.split(",")}
    idle = [(d.id, d.name, [d]) for d in devices.values() if d.id not in used]
    engines = box.detail.engines if box.detail else []
    idle += [(engine.gpu, engine.address, []) for engine in engines if engine.gpu not in used]
    for gpu, name, own in idle:
        is_yielded = box.detail is not None and gpu in box.detail.yielded
        state = box.rest or (Rest.YIELDED if is_yielded else "empty")
        rows.append([box.node, gpu, name, "-", state, "-", "-", *_readings(own)])
    return sorted(rows) or [[box.node, *["-"] * 3, box.rest or "-", *["-"] * 4]]


def software_rows(box: BoxStatus) -> list[list[str | None]]:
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
        engine = f"hosted by {card.hosted}" if card.hosted else engine
        source = sources.get((card.gpu, card.model)) or identity.label
        return [engine, card.gpu, card.model, identity.quant, source]

    cards = sorted(box.models, key=lambda card: (card.gpu, card.model))
    rows = [[box.node, release, *cells(card)] for card in cards]
    return rows or [[box.node, release, build, None, None, None, None]]


def line_text(line: LineReport | None) -> str:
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


def remarks(box: BoxStatus) -> list[str]:
    lines = []
    if box.rest == Rest.PAUSED:
        lines.append(f"It is paused. `{command_name()} resume` brings it back.")
    if detail := box.detail:
        lines += [f"Card {gpu} is yielded: {_sentence(why)}" for gpu, why in detail.yielded.items()]
        lines += [f"It stays awake: {_sentence(detail.stays_awake)}"] if detail.stays_awake else []
    lines += [
        f"Requests for {card.model} leave the house, to {card.hosted}."
        for card in box.models
        if card.hosted
    ]
    return [f"{box.node}: {line}" for line in lines + (_detail_remarks(detail) if detail else [])]


def _sentence(reason: str) -> str:
    return f"{reason.rstrip('.')}."


def _detail_remarks(detail: BoxDetail) -> list[str]:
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
