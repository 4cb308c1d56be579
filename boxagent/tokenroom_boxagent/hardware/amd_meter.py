"""Reads the use of a whole AMD GPU from the files of Linux's amdgpu driver.

DRM's figures by process would not do: only a process's own user may read them, and a box that is
a service has a user of its own.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.hardware import machine
from tokenroom_boxagent.hardware.gpu_meter import Sample
from tokenroom_protocol.commands import Device


@dataclass
class AmdMeter:
    _folder: Path
    _total_bytes: int
    _has_twin: bool
    """Whether another card has as much memory, so that only an id can tell them apart."""
    _uuid: str
    name: str = "AMD GPU"
    may_idle_at_full_load: bool = True

    def find_among(self, cards: Sequence[Device]) -> Device | None:
        found = [card for card in cards if card.uuid == self._uuid]
        if not (found or self._has_twin):
            sized = (c for c in cards if _is_alike(c.memory_total or 0, self._total_bytes))
            found = [card for card in sized if card.kind == "amd"]
        return found[0] if len(found) == 1 else None

    def read(self) -> Sample | None:
        # Asking a card that is powered down for its load would fail, or wake it every second.
        is_off = _text(self._folder / "power/runtime_status") == "suspended"
        load = 0 if is_off else _number(self._folder / "gpu_busy_percent")
        used = _number(self._folder / "mem_info_vram_used")
        if load is None or used is None:
            return None
        speed = 1 if is_off else self._speed()
        return Sample(load * speed, used, max(self._total_bytes - used, 0))

    def _speed(self) -> float:
        """Return the share of its top clock at which the card runs. A star marks that level."""
        levels = re.findall(r"(\d+)mhz *(\*?)", _text(self._folder / "pp_dpm_sclk").lower())
        top = max((int(mhz) for mhz, _ in levels), default=0)
        return next((int(mhz) / top for mhz, star in levels if star and top), 1)


def amd_meters() -> list[AmdMeter]:
    """Return a meter for each AMD card that is not part of the processor."""
    totals = {
        folder: total
        for folder in sorted(machine.DRM_FOLDER.glob("renderD*/device"))
        if (total := _number(folder / "mem_info_vram_total") or 0) >= machine.LEAST_DISCRETE_BYTES
    }
    return [
        AmdMeter(
            folder,
            total,
            sum(_is_alike(other, total) for other in totals.values()) > 1,
            f"GPU-{_text(folder / 'unique_id'):0>16}",
        )
        for folder, total in totals.items()
    ]


def _is_alike(size: int, other: int) -> bool:
    return abs(size - other) <= other / 10


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
