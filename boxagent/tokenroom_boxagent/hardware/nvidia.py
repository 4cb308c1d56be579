"""Finds NVIDIA's GPUs and their readings, through its NVML library."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenroom_protocol.commands import Device


@dataclass(frozen=True)
class NvidiaCards:
    visible: list[Device] = field(default_factory=list)
    """Numbered as nvidia-smi numbers them."""
    hidden: list[Device] = field(default_factory=list)
    """The cards that CUDA_VISIBLE_DEVICES hides from the agent."""
    driver: int = 0
    """The major version."""
    capabilities: tuple[tuple[int, int], ...] = ()
    """The compute capability of each visible card; (0, 0) if it does not say."""


def find() -> NvidiaCards:
    """Return the NVIDIA cards. Without a driver there are none."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return NvidiaCards()

    def ask(question: Callable[..., Any], *arguments: object) -> Any:
        try:
            answer = question(*arguments)
        except pynvml.NVMLError:  # not every card knows every figure
            return None
        return answer.decode() if isinstance(answer, bytes) else answer

    devices, capabilities = [], {}
    try:
        driver = str(ask(pynvml.nvmlSystemGetDriverVersion)).partition(".")[0]
        for index in range(ask(pynvml.nvmlDeviceGetCount) or 0):
            handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is None or not (uuid := ask(pynvml.nvmlDeviceGetUUID, handle)):
                continue
            major, minor = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)
            capabilities[uuid] = major, minor
            memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
            milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, handle)
            devices.append(
                Device(
                    id=str(index),
                    kind="nvidia",
                    name=ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
                    uuid=uuid,
                    memory_total=(memory.total or None) if memory is not None else None,
                    memory_used=memory.used if memory is not None and memory.total else None,
                    load_percent=None if rates is None else rates.gpu,
                    temperature_c=ask(
                        pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
                    ),
                    power_w=None if milliwatts is None else milliwatts / 1000,
                )
            )
    finally:
        ask(pynvml.nvmlShutdown)
    visible = [device for device in devices if _is_visible(device)]
    return NvidiaCards(
        visible,
        hidden=[device for device in devices if device not in visible],
        driver=int(driver) if driver.isdecimal() else 0,
        capabilities=tuple(capabilities[device.uuid] for device in visible),
    )


def _is_visible(device: Device) -> bool:
    """Whether CUDA_VISIBLE_DEVICES lets the agent use a card. NVML itself ignores it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return True
    names = [name.strip() for name in visible.split(",")]
    uuid = device.uuid or ""
    return any(n == device.id or (n.startswith("GPU-") and uuid.startswith(n)) for n in names)
