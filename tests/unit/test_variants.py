"""Which builds of llama.cpp a machine gets, and in which order they are tried."""

import pytest

from tokenroom_boxagent.builds.candidates import candidates
from tokenroom_boxagent.builds.releases import Asset, Release
from tokenroom_boxagent.builds.variants import Variant, variants_for, why_not_cuda
from tokenroom_boxagent.hardware.machine import KernelGpu, Machine

CAPABILITIES = {
    "Tesla K80": (3, 7),
    "GTX 970": (5, 2),
    "Tesla P40": (6, 1),
    "Tesla V100": (7, 0),
    "RTX 2080": (7, 5),
    "A100": (8, 0),
    "RTX 3090": (8, 6),
    "RTX 4090": (8, 9),
    "H100": (9, 0),
    "RTX 5090": (12, 0),
    "GB10": (12, 1),
}
RADEON, ARC = KernelGpu("amd", True), KernelGpu("intel", True)
RYZEN_GRAPHICS, INTEL_GRAPHICS = KernelGpu("amd", False), KernelGpu("intel", False)


def nvidia(driver, *names, **more):
    cards = tuple(CAPABILITIES[name] for name in names)
    return Machine(nvidia_driver=driver, nvidia_cards=cards, **more)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (nvidia(470, "Tesla K80"), "vulkan cpu"),
        (nvidia(535, "RTX 3090"), "vulkan cpu"),
        (nvidia(535, "Tesla P40"), "vulkan cpu"),
        (nvidia(550, "RTX 3090"), "cuda-12 vulkan cpu"),
        (nvidia(550, "RTX 4090"), "cuda-12 vulkan cpu"),
        (nvidia(550, "Tesla P40"), "vulkan cpu"),
        (nvidia(560, "RTX 2080"), "vulkan cpu"),
        (nvidia(570, "RTX 2080"), "cuda-12 vulkan cpu"),
        (nvidia(570, "GTX 970"), "cuda-12 vulkan cpu"),
        (nvidia(570, "RTX 5090"), "cuda-12 vulkan cpu"),
        (nvidia(580, "Tesla P40"), "cuda-12 vulkan cpu"),
        (nvidia(580, "Tesla V100"), "cuda-12 vulkan cpu"),
        (nvidia(580, "A100"), "cuda-12 vulkan cpu"),
        (nvidia(580, "H100"), "cuda-12 vulkan cpu"),
        (nvidia(580, "RTX 3090", "Tesla P40"), "cuda-12 vulkan cpu"),
        (nvidia(580, "RTX 3090", "RTX 4090"), "cuda-13 cuda-12 vulkan cpu"),
        (nvidia(595, "RTX 5090"), "cuda-13 cuda-12 vulkan cpu"),
        (nvidia(580, "GB10", arch="arm64"), "cuda-13 cuda-12 vulkan cpu"),
        (nvidia(570, "RTX 4090", other_gpus=(INTEL_GRAPHICS,)), "cuda-12 vulkan cpu"),
        (
            nvidia(570, "RTX 4090", other_gpus=(RYZEN_GRAPHICS,), has_rocm=True),
            "cuda-12 vulkan cpu",
        ),
        (nvidia(570, "RTX 4090", other_gpus=(RADEON,)), "vulkan cpu"),
        (Machine(other_gpus=(RADEON,)), "vulkan cpu"),
        (Machine(other_gpus=(RADEON,), has_rocm=True), "rocm vulkan cpu"),
        (Machine(other_gpus=(RADEON, ARC), has_rocm=True), "vulkan cpu"),
        (Machine(other_gpus=(ARC,)), "vulkan cpu"),
        (Machine(other_gpus=(RYZEN_GRAPHICS,)), "vulkan cpu"),
        (Machine(asks_for_vulkan=True), "vulkan cpu"),
        (Machine(), "cpu"),
        (Machine(arch="arm64"), "cpu"),
        (Machine("Darwin", "arm64"), "metal cpu"),
        (Machine("Darwin", "x64"), "cpu"),
    ],
)
def test_the_variants_for_real_drivers_and_cards(machine, expected):
    assert " ".join(variants_for(machine)) == expected


def test_an_nvidia_card_without_cuda_is_told_why():
    assert "Install driver 570" in why_not_cuda(nvidia(535, "RTX 3090"))
    assert "do not support" in why_not_cuda(nvidia(470, "Tesla K80"))
    assert "several makes" in why_not_cuda(nvidia(570, "RTX 4090", other_gpus=(RADEON,)))
    assert why_not_cuda(nvidia(570, "RTX 4090")) is why_not_cuda(Machine()) is None


@pytest.mark.parametrize(
    ("machine", "tag", "kept", "expected"),
    [
        (Machine(), "b1", "", "b1 cpu, conda cpu"),
        (Machine(), None, "", "conda cpu"),
        (Machine(), "b1", "cuda-12 vulkan cpu", "conda cpu, b1 cpu"),
        (
            Machine(other_gpus=(INTEL_GRAPHICS,)),
            "b1",
            "vulkan cpu",
            "conda vulkan, conda cpu, b1 vulkan, b1 cpu",
        ),
        (Machine(has_rocm=True), "b1", "", "b1 rocm, b1 vulkan, conda vulkan, b1 cpu, conda cpu"),
        (
            nvidia(550, "H100"),
            "b1",
            "",
            "conda cuda-12, b1 vulkan, conda vulkan, b1 cpu, conda cpu",
        ),
        (nvidia(535, "RTX 3090"), "b1", "", "b1 vulkan, conda vulkan, b1 cpu, conda cpu"),
        (
            nvidia(580, "Tesla P40"),
            "b1",
            "cuda-13 cpu",
            "conda cuda-13, b1 cuda-12, conda cuda-12, b1 vulkan, conda vulkan, conda cpu, b1 cpu",
        ),
    ],
)
def test_a_release_comes_before_conda_forge_unless_the_box_runs_that(machine, tag, kept, expected):
    order = candidates(machine, tag, kept.split())
    assert ", ".join(c.key for c in order).replace("conda-forge", "conda") == expected


NAMES = """macos-arm64 macos-x64 ubuntu-x64 ubuntu-arm64 ubuntu-s390x ubuntu-vulkan-x64
ubuntu-vulkan-arm64 ubuntu-rocm-7.14-x64 ubuntu-openvino-2026.0-x64 ubuntu-cuda-12.8-x64
ubuntu-cuda-13.4-x64 ubuntu-cuda-13.4-arm64"""
RUNTIMES = ["ubuntu-cuda-12.8-x64", "ubuntu-cuda-13.4-x64"]


@pytest.mark.parametrize(
    ("machine", "variant", "expected"),
    [
        (Machine(), "cpu", ["llama-b1-bin-ubuntu-x64"]),
        (Machine(arch="arm64"), "vulkan", ["llama-b1-bin-ubuntu-vulkan-arm64"]),
        (Machine(), "rocm", ["llama-b1-bin-ubuntu-rocm-7.14-x64"]),
        (Machine("Darwin", "arm64"), "metal", ["llama-b1-bin-macos-arm64"]),
        (
            Machine(),
            "cuda-13",
            ["llama-b1-bin-ubuntu-cuda-13.4-x64", "cudart-llama-b1-bin-ubuntu-cuda-13.4-x64"],
        ),
        (Machine(arch="arm64"), "cuda-13", []),  # its runtime is missing
        (Machine(arch="riscv64"), "cpu", []),
    ],
)
def test_a_variant_finds_its_assets_whatever_the_version_in_their_names(machine, variant, expected):
    names = [f"llama-b1-bin-{name}" for name in NAMES.split()]
    names += [f"cudart-llama-b1-bin-{name}" for name in RUNTIMES]
    assets = [Asset(name=f"{name}.tar.gz", size=1, browser_download_url="") for name in names]
    found = Release(tag_name="b1", assets=assets).assets_for(machine, Variant(variant))
    assert [asset.name.removesuffix(".tar.gz") for asset in found] == expected
