"""Reads the use of an NVIDIA GPU through NVML: by process, or else for the whole card."""

import contextlib
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenroom_boxagent.hardware.gpu_meter import ProcessUse, Sample
from tokenroom_protocol.commands import Device

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # Linux gives it this inode on every machine
_UNEXPLAINED_PERCENT = 20
_UNEXPLAINED_READINGS = 3


def shares_pids_with_driver() -> bool:
    """A container's process ids are not the driver's, and WSL sees no program of Windows."""
    with contextlib.suppress(OSError):
        is_first = Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
        return is_first and "microsoft" not in platform.release().lower()
    return False


class NvidiaMeter:
    may_idle_at_full_load = False

    def __init__(self, device: Device) -> None:
        self.name, self._uuid = device.name, device.uuid
        self._trusts_pids = shares_pids_with_driver()
        self._is_open = False
        self._last_sample_us = 0
        self._asked_at = time.time()
        self._unexplained = 0
        """How many readings in a row had a load that no process accounted for."""

    def find_among(self, cards: Sequence[Device]) -> Device | None:
        return next((card for card in cards if card.uuid == self._uuid), None)

    def read(self) -> Sample | None:
        import pynvml

        try:
            if not self._is_open:
                pynvml.nvmlInit()  # for good: without a user, the driver sets the card up each time
                self._is_open = True
            return self._sample(pynvml.nvmlDeviceGetHandleByUUID(self._uuid))
        except pynvml.NVMLError:
            return None

    def _sample(self, handle: object) -> Sample | None:
        import pynvml

        memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        used, free = (memory.used, memory.total - memory.used) if memory else (None, None)
        if memory and not memory.total:  # it shares the RAM
            used = free = None
        rates, speed = _if_supported(pynvml.nvmlDeviceGetUtilizationRates, handle), _speed(handle)
        load = None if rates is None else rates.gpu * speed
        loads = _if_supported(self._loads, handle) if self._trusts_pids else None
        holders = None if loads is None else _if_supported(_holders, handle)
        if loads is None or holders is None:
            return None if load is None else Sample(load, used, free)
        processes = tuple(
            ProcessUse(pid, loads.get(pid, 0) * speed, *holders.get(pid, (None, False)))
            for pid in holders.keys() | loads.keys()
        )
        # "No samples" is how an idle card answers, but also a driver that never has any.
        if loads:
            self._unexplained = 0
        elif (load or 0) >= _UNEXPLAINED_PERCENT:
            self._unexplained += 1
        elif self._unexplained < _UNEXPLAINED_READINGS:
            self._unexplained = 0
        is_explained = self._unexplained < _UNEXPLAINED_READINGS
        return Sample(None if is_explained else load, used, free, processes)

    def _loads(self, handle: object) -> dict[int, float]:
        """Return each process's load since the last call. Video coding is no part of it."""
        import pynvml

        before, self._asked_at = self._asked_at, time.time()
        if self._asked_at < before:  # the clock was set back, and new samples would look old
            self._last_sample_us = 0
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._last_sample_us)
        except pynvml.NVMLError as error:
            # The binding also raises if the driver succeeds in saying that there are none.
            if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                return {}
            raise
        fresh = [s for s in samples if s.pid and s.timeStamp > self._last_sample_us]
        self._last_sample_us = max((s.timeStamp for s in fresh), default=self._last_sample_us)
        loads: dict[int, list[int]] = {}
        for sample in fresh:
            if sample.smUtil <= 100:
                loads.setdefault(sample.pid, []).append(sample.smUtil)
        return {pid: fmean(percents) for pid, percents in loads.items()}


def _holders(handle: object) -> dict[int, tuple[int | None, bool]]:
    """Return each process's memory, and whether it draws. One in both lists has one memory."""
    import pynvml

    computing = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    drawing = pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    holders = {process.pid: (process.usedGpuMemory, False) for process in computing}
    return holders | {process.pid: (process.usedGpuMemory, True) for process in drawing}


def _speed(handle: object) -> float:
    """Return the share of its top clock at which a card runs.

    A load is a share of time. At its idle clock, a desktop alone keeps a card busy for much of it.
    """
    import pynvml

    now = _if_supported(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
    top = _if_supported(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM)
    return float(min(now / top, 1)) if now and top else 1


def _if_supported(question: Callable[..., Any], *arguments: object) -> Any:
    """Return None for what this card or driver never tells. Other faults may pass, so raise."""
    import pynvml

    try:
        return question(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_NO_PERMISSION,
        ):
            return None
        raise
