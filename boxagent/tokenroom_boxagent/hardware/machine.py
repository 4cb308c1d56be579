"""Describes the facts about a machine that decide which build of llama.cpp runs on it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

DRM_FOLDER = Path("/sys/class/drm")
_MAKES = {"0x1002": "amd", "0x8086": "intel", "0x10de": "nvidia"}
LEAST_DISCRETE_BYTES = 4 * 10**9


@dataclass(frozen=True)
class KernelGpu:
    """A GPU that Linux has a driver for. It can be found without its vendor's tools."""

    make: str
    is_discrete: bool


@dataclass(frozen=True)
class Machine:
    system: str = "Linux"
    arch: str = "x64"
    """As llama.cpp's releases spell it."""
    nvidia_driver: int = 0
    """The major version, such as 580."""
    nvidia_cards: tuple[tuple[int, int], ...] = ()
    """The compute capability of each card."""
    has_rocm: bool = False
    other_gpus: tuple[KernelGpu, ...] = ()
    """The GPUs that NVIDIA's own driver does not run."""
    asks_for_vulkan: bool = False
    """Whether the user has set GGML_VK_VISIBLE_DEVICES."""

    @property
    def has_gpu_to_use(self) -> bool:
        """False if it has no GPU, or only one that is part of a PC's processor."""
        is_known = bool(self.nvidia_cards) or self.has_rocm or self.system == "Darwin"
        return is_known or self.asks_for_vulkan or any(gpu.is_discrete for gpu in self.other_gpus)


def kernel_gpus() -> list[KernelGpu]:
    gpus = []
    for device in sorted(DRM_FOLDER.glob("renderD*/device")):
        with contextlib.suppress(OSError, ValueError):  # not every GPU is on the PCI bus
            if make := _MAKES.get((device / "vendor").read_text().strip()):
                gpus.append(KernelGpu(make, _is_discrete(make, device)))
    return gpus


def _is_discrete(make: str, device: Path) -> bool:
    if make == "intel":
        return not device.resolve().name.startswith("0000:00:")  # the processor's own bus
    if (memory := device / "mem_info_vram_total").exists():
        return int(memory.read_text()) >= LEAST_DISCRETE_BYTES
    return make == "nvidia"
