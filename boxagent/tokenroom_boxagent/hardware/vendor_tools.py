"""Finds AMD's and Apple's GPUs, through rocm-smi and system_profiler."""

import functools
import json
import platform
import re
from typing import Any

import psutil

from tokenroom_boxagent.system.tools import output_of
from tokenroom_protocol.commands import Device

_ROCM_FLAGS = (
    *("--showproductname", "--showuniqueid", "--showuse", "--showtemp", "--showpower"),
    *("--showmeminfo", "vram", "--json"),
)


def find_amd() -> list[Device]:
    report = _run_tool("rocm-smi", *_ROCM_FLAGS)
    cards = {int(name[4:]): v for name, v in report.items() if re.fullmatch(r"card\d+", name)}
    return [_amd_card(index, cards[index]) for index in sorted(cards)]


def _amd_card(index: int, fields: dict[str, Any]) -> Device:
    def text(pattern: str) -> str | None:
        # Spelling and case change between releases, and an unknown figure reads "N/A".
        values = (str(v) for name, v in fields.items() if re.match(pattern, name, re.IGNORECASE))
        return next((value for value in values if value.strip() not in ("", "N/A")), None)

    def number(pattern: str) -> float | None:
        value = text(pattern) or ""
        return float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else None

    unique = (text("unique id") or "").removeprefix("0x")
    total, used = number(r"vram total memory"), number(r"vram total used memory")
    return Device(
        id=str(index),
        kind="amd",
        name=text("card series") or text("device name") or "AMD GPU",
        uuid=f"GPU-{unique:0>16}" if re.fullmatch("0*[1-9a-f][0-9a-f]*", unique) else None,
        memory_total=int(total) if total else None,
        memory_used=int(used) if total and used is not None else None,
        load_percent=number("gpu use"),
        temperature_c=number(r"temperature \(sensor (edge|junction)"),
        power_w=number(r"(average|current socket) graphics package power"),
    )


def find_apple() -> list[Device]:
    if platform.system() != "Darwin" or not (name := _apple_chip()):
        return []
    memory = psutil.virtual_memory()  # the GPU shares it
    used = memory.total - memory.available
    return [Device(id="0", kind="apple", name=name, memory_total=memory.total, memory_used=used)]


@functools.cache
def _apple_chip() -> str | None:
    displays = _run_tool("system_profiler", "SPDisplaysDataType", "-json").get(
        "SPDisplaysDataType", []
    )
    names = (str(entry.get("sppci_model", "")) for entry in displays)
    return next((name for name in names if name.startswith("Apple")), None)


def _run_tool(tool: str, *arguments: str) -> dict[str, Any]:
    """Run a tool and return the JSON that it prints. Empty if the tool is missing or fails."""
    output = output_of(tool, *arguments)
    try:
        # Warnings may stand before and after the JSON.
        report: dict[str, Any] = json.JSONDecoder().raw_decode(output, output.index("{"))[0]
    except ValueError:
        return {}
    return report
