"""Describes what a driver can tell about the use of one GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenroom_protocol.commands import Device


@dataclass(frozen=True)
class ProcessUse:
    pid: int
    load_percent: float = 0
    memory_bytes: int | None = None
    draws: bool = False
    """Whether it uses the GPU for graphics."""


@dataclass(frozen=True)
class Sample:
    load_percent: float | None
    """Of the whole card. None if `processes` account for it."""
    used_bytes: int | None = None
    free_bytes: int | None = None
    processes: tuple[ProcessUse, ...] | None = None
    """None if the driver does not name them."""


class GpuMeter(Protocol):
    name: str
    may_idle_at_full_load: bool
    """Whether an engine that only waits can make the card report a load."""

    def read(self) -> Sample | None:
        """Return None if the driver does not answer. It blocks."""

    def find_among(self, cards: Sequence[Device]) -> Device | None:
        """Return the card that this meter reads, if that is certain."""
