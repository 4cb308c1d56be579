"""Works out from a driver's samples how much other programs use one GPU."""

import enum
from dataclasses import dataclass

from tokenroom_boxagent.hardware.gpu_meter import GpuMeter, Sample
from tokenroom_boxagent.hardware.process_kinds import Kind, ProcessKinds
from tokenroom_protocol.limits import MIB

UNKNOWN_PID = 0
"""Stands for all other programs, where the driver does not tell them apart."""

_IDLE_PERCENT = 10
_DESKTOP_GROWTH_BYTES = 1024 * MIB
_LARGEST_DESKTOP_BYTES = 3072 * MIB


@dataclass(frozen=True)
class Program:
    pid: int
    name: str = ""
    load_percent: float = 0
    memory_bytes: int = 0
    draws: bool = False


@dataclass(frozen=True)
class OtherUse:
    programs: tuple[Program, ...] = ()
    """Without the desktop, browsers, and any box's engines."""
    free_bytes: int | None = None
    own_bytes: int | None = None
    """What this box's engines hold, if that is known."""


class OwnUse(enum.Enum):
    """What this box's engines have done on a card since the last reading."""

    ABSENT = enum.auto()
    LOADING = enum.auto()
    WORKING = enum.auto()
    IDLE = enum.auto()


class OtherUseReader:
    def __init__(self, meter: GpuMeter) -> None:
        self._meter = meter
        self._kinds = ProcessKinds()
        self._least_used = _LARGEST_DESKTOP_BYTES
        self._used_without_us: int | None = None
        self._own_bytes: int | None = None
        self._has_idled = False
        """Whether the card was ever without load while it had the present engines."""
        self.has_failed = False

    def read(self, own: OwnUse) -> OtherUse | None:
        """Return None if the driver fails, or if our own work hides that of others. It blocks."""
        sample, use = self._meter.read(), None
        if sample is not None:
            interpret = self._of_whole_card if sample.processes is None else self._by_process
            use = interpret(sample, own)
        self.has_failed = sample is None
        return use

    def _by_process(self, sample: Sample, own: OwnUse) -> OtherUse | None:
        programs, own_bytes = [], 0
        for use in sample.processes or ():
            owner, memory = self._kinds.owner_of(use.pid), use.memory_bytes or 0
            if owner and owner.kind is Kind.PROGRAM:
                programs.append(Program(use.pid, owner.name, use.load_percent, memory, use.draws))
            elif owner and owner.kind is Kind.THIS_BOX:
                own_bytes += memory
        if load := self._load_of_others(sample, own):
            programs.append(Program(UNKNOWN_PID, load_percent=load))
        return OtherUse(tuple(programs), sample.free_bytes, own_bytes or None)

    def _of_whole_card(self, sample: Sample, own: OwnUse) -> OtherUse | None:
        used, memory = sample.used_bytes, 0
        if own in (OwnUse.ABSENT, OwnUse.LOADING):
            self._own_bytes, self._has_idled = None, False
        if own is OwnUse.ABSENT and used is not None:
            self._used_without_us, self._least_used = used, min(self._least_used, used)
            desktop = min(self._least_used + _DESKTOP_GROWTH_BYTES, _LARGEST_DESKTOP_BYTES)
            memory = max(used - desktop, 0)
        if own is OwnUse.IDLE and (sample.load_percent or 0) < _IDLE_PERCENT:
            self._has_idled = True
            if used is not None and self._used_without_us is not None:
                grown = max(used - self._used_without_us, 0)
                self._own_bytes = min(grown, self._own_bytes or grown)
        if (load := self._load_of_others(sample, own)) is None:
            return None
        others = Program(UNKNOWN_PID, load_percent=load, memory_bytes=memory)
        return OtherUse((others,), sample.free_bytes, self._own_bytes)

    def _load_of_others(self, sample: Sample, own: OwnUse) -> float | None:
        """Return the whole card's load, unless an engine may have a part in it."""
        load = sample.load_percent
        if load is None or load < _IDLE_PERCENT:
            return load
        if own in (OwnUse.LOADING, OwnUse.WORKING):
            return None
        if own is OwnUse.IDLE and self._meter.may_idle_at_full_load and not self._has_idled:
            return None
        return None if self._kinds.is_another_box_working() else load
