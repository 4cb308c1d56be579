"""Detects this machine's GPUs, CPU and memory, and keeps their readings up to date."""

import contextlib
import functools
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tokenroom_boxagent.hardware import nvidia, vendor_tools
from tokenroom_boxagent.hardware.machine import Machine, kernel_gpus
from tokenroom_boxagent.system.threads import CachedRead
from tokenroom_protocol.commands import Device

_MAX_AGE_S = 2
_ARCH_NAMES = {"x86_64": "x64", "aarch64": "arm64"}
_DATACENTRE = re.compile(r"\b(A100|H100|H200|L40S?|A10G?|A30|MI(300|325|350|355)[AX]?)\b")
_CONSUMER_ENGINE = {"nvidia": "ollama", "apple": "ollama", "amd": "lemonade"}


@dataclass(frozen=True)
class Hardware:
    """One reading of the devices. `machine` has the facts that rarely change."""

    gpus: list[Device]
    """The GPUs that the vendors' tools know. The engine's own list decides which become cards."""
    cpu: Device
    hidden_gpus: list[Device] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)

    @property
    def visibility(self) -> dict[str, str]:
        """The variables under which CUDA counts the cards in the order of `gpus`."""
        uuids = [gpu.uuid for gpu in self.gpus if gpu.kind == "nvidia" and gpu.uuid]
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)} if uuids else {}

    @property
    def free_bytes(self) -> int | None:
        """The free memory of all GPUs, or else of the RAM. None if a GPU does not report it."""
        free = [device.memory_free for device in self.gpus or [self.cpu]]
        return None if None in free else sum(filter(None, free))

    @property
    def recommended_engine(self) -> str:
        if any(_DATACENTRE.search(gpu.name) for gpu in self.gpus):
            return "vllm"
        return _CONSUMER_ENGINE.get(self.gpus[0].kind, "llamacpp") if self.gpus else "llamacpp"


def detect_hardware() -> Hardware:
    cards = nvidia.find()
    gpus = list(cards.visible)
    for device in vendor_tools.find_amd() + vendor_tools.find_apple():
        taken = any(gpu.id == device.id for gpu in gpus) or (gpus and gpus[0].kind != device.kind)
        gpus.append(device.model_copy(update={"id": device.kind + device.id}) if taken else device)
    memory = psutil.virtual_memory()
    cpu = Device(
        id="cpu",
        kind="cpu",
        name=_cpu_name(),
        memory_total=memory.total,
        memory_used=memory.total - memory.available,
        load_percent=round(min(100 * psutil.getloadavg()[0] / (psutil.cpu_count() or 1), 100)),
    )
    has_nvml = bool(cards.visible or cards.hidden)
    machine = Machine(
        system=platform.system(),
        arch=_ARCH_NAMES.get(platform.machine(), platform.machine()),
        nvidia_driver=cards.driver,
        nvidia_cards=cards.capabilities,
        has_rocm=any(gpu.kind == "amd" for gpu in gpus),
        other_gpus=tuple(g for g in kernel_gpus() if g.make != "nvidia" or not has_nvml),
        asks_for_vulkan=bool(os.environ.get("GGML_VK_VISIBLE_DEVICES")),
    )
    return Hardware(gpus, cpu, cards.hidden, machine)


@functools.cache
def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine() or "CPU"


class HardwareMonitor(CachedRead[Hardware]):
    """Reads the hardware on demand. Creating one blocks for the first reading."""

    def __init__(self, timeout_s: float) -> None:
        super().__init__(detect_hardware, detect_hardware(), timeout_s, _MAX_AGE_S)
