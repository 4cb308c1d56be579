"""Decides which variants of llama.cpp can run on a machine. It does no I/O."""

from enum import StrEnum

from tokenroom_boxagent.hardware.machine import Machine


class Variant(StrEnum):
    CUDA_13 = "cuda-13"
    CUDA_12 = "cuda-12"
    ROCM = "rocm"
    VULKAN = "vulkan"
    METAL = "metal"
    CPU = "cpu"

    @property
    def backend(self) -> str:
        """The name without CUDA's version, so that it is the same for both CUDA variants."""
        return self.partition("-")[0]

    @property
    def rank(self) -> int:
        """Higher is faster: a vendor's own backend, then Vulkan, then the CPU."""
        return {Variant.CPU: 0, Variant.VULKAN: 1}.get(self, 2)


# llama.cpp's CUDA builds carry machine code for these compute capabilities. For other cards the
# driver compiles the kernels, which it can do only if it is as new as the build's CUDA.
_PRECOMPILED_IN_12 = {(8, 6), (8, 7), (8, 9), (12, 0)}
_PRECOMPILED_IN_13 = _PRECOMPILED_IN_12 | {(12, 1)}
_DRIVER_FOR_12, _DRIVER_THAT_COMPILES_12, _DRIVER_FOR_13 = 550, 570, 580
_OLDEST_CARD_IN_12 = (5, 0)


def variants_for(machine: Machine) -> list[Variant]:
    """Return the variants of a release that are worth trying, from the fastest to the CPU's."""
    if machine.system == "Darwin":
        return [Variant.METAL, Variant.CPU] if machine.arch == "arm64" else [Variant.CPU]
    if not (machine.nvidia_cards or machine.other_gpus or machine.has_rocm):
        return [Variant.VULKAN, Variant.CPU] if machine.asks_for_vulkan else [Variant.CPU]
    # One build serves all the cards of a box, and only Vulkan serves several makes.
    other_makes = {gpu.make for gpu in machine.other_gpus if gpu.is_discrete}
    own: list[Variant] = []
    if machine.nvidia_cards:
        own = [] if other_makes else _cuda_variants(machine)
    elif machine.has_rocm and other_makes <= {"amd"}:
        own = [Variant.ROCM]
    return [*own, Variant.VULKAN, Variant.CPU]


def conda_variants_for(machine: Machine) -> list[Variant]:
    """Return conda-forge's variants to try. Its CUDA 12 has machine code for every card."""
    variants: list[Variant] = [v for v in variants_for(machine) if v is not Variant.ROCM]
    is_mixed = any(gpu.is_discrete for gpu in machine.other_gpus)
    oldest = min(machine.nvidia_cards, default=(0, 0))
    runs_12 = machine.nvidia_driver >= _DRIVER_FOR_12 and oldest >= _OLDEST_CARD_IN_12
    if runs_12 and not is_mixed and Variant.CUDA_12 not in variants:
        return [Variant.CUDA_12, *variants]
    return variants


def _cuda_variants(machine: Machine) -> list[Variant]:
    driver, cards = machine.nvidia_driver, set(machine.nvidia_cards)
    variants = []
    if driver >= _DRIVER_FOR_13 and cards <= _PRECOMPILED_IN_13:
        variants.append(Variant.CUDA_13)
    needed = _DRIVER_FOR_12 if cards <= _PRECOMPILED_IN_12 else _DRIVER_THAT_COMPILES_12
    if driver >= needed and min(cards) >= _OLDEST_CARD_IN_12:
        variants.append(Variant.CUDA_12)
    return variants


def why_not_cuda(machine: Machine) -> str | None:
    """Explain why a machine with an NVIDIA card gets no CUDA build, if it gets none."""
    if not machine.nvidia_cards or variants_for(machine)[0].backend == "cuda":
        return None
    if _cuda_variants(machine):
        return "This machine has cards of several makes, so they all use Vulkan."
    if min(machine.nvidia_cards) < _OLDEST_CARD_IN_12:
        return "llama.cpp's CUDA builds do not support the oldest NVIDIA card here."
    return (
        f"NVIDIA driver {machine.nvidia_driver} is too old for llama.cpp's CUDA builds, which are "
        f"faster than Vulkan. Install driver {_DRIVER_THAT_COMPILES_12} or newer."
    )
