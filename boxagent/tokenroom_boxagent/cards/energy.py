"""Estimates the energy that a box's GPUs use, from samples of their power."""

import asyncio
import secrets
import time

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.hardware.monitor import Hardware, HardwareMonitor
from tokenroom_protocol.cards import EnergyReport

_HEARTBEATS_PER_SAMPLE = 10
_SAMPLES_PER_REPORT = 6  # so that nearly every heartbeat repeats the last one
_LONGEST_GAP = 3  # in samples
_MOST_WATTS = 10_000  # of one GPU; a driver that says more is wrong


class EnergyMeter:
    """Adds up power over time. No I/O."""

    def __init__(self, longest_gap_s: float) -> None:
        self._longest_gap_s = longest_gap_s
        self._id = secrets.token_hex(8)
        self._joules = 0.0
        self._last: tuple[float, dict[str, float]] = (0, {})

    def add(self, watts: dict[str, float], now: float) -> None:
        """Take a sample by GPU. A long gap, such as a suspend, counts as nothing."""
        (then, earlier), self._last = self._last, (now, watts)
        if 0 < now - then <= self._longest_gap_s:
            mean_watts = sum(watts[gpu] + earlier[gpu] for gpu in watts.keys() & earlier.keys()) / 2
            self._joules += mean_watts * (now - then)

    def report(self) -> EnergyReport:
        return EnergyReport(meter=self._id, joules=round(self._joules))


async def measure_energy(box: Box, monitor: HardwareMonitor) -> None:
    """Keep `box.energy` current until cancelled. Return at once if no GPU reports its power."""
    if all(gpu.power_w is None for gpu in monitor.latest.gpus):
        return
    step_s = _HEARTBEATS_PER_SAMPLE * box.limits.heartbeat_s
    meter, hardware = EnergyMeter(_LONGEST_GAP * step_s), monitor.latest
    meter.add(_our_watts(box, hardware), time.monotonic())
    box.energy = meter.report()
    while True:
        for _ in range(_SAMPLES_PER_REPORT):
            await asyncio.sleep(step_s)
            earlier, hardware = hardware, await monitor.read(max_age_s=step_s / 2)
            if hardware is not earlier:  # a driver that hangs leaves the last reading
                meter.add(_our_watts(box, hardware), time.monotonic())
        box.energy = meter.report()


def _our_watts(box: Box, hardware: Hardware) -> dict[str, float]:
    """What a paused or yielded GPU draws is its owner's game, and not the cluster's work."""
    return {
        gpu.id: gpu.power_w
        for gpu in hardware.gpus
        if gpu.power_w is not None and 0 <= gpu.power_w < _MOST_WATTS and not box.rest_of(gpu.id)
    }
