"""The engine's device list becomes cards, and each engine is kept to its own."""

from pathlib import Path

import pytest

from tokenroom import BadRequestError
from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.hardware.gpus import parse_listing
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.managed.device_group import CardLayout
from tokenroom_protocol.commands import Device

GIB = 1 << 30
CPU = Device(id="cpu", kind="cpu", name="CPU")
RYZEN = "AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO) (21000 MiB, 20000 MiB free)"
INTEL = "Intel(R) UHD Graphics 770 (ADL-S GT1) (16000 MiB, 15000 MiB free)"
RADEON = "Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)"
ARC = "Intel(R) Arc(tm) A770 Graphics (DG2) (16256 MiB, 16000 MiB free)"
RTX = "NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)"


def layout(known=(), hidden=(), cpu_cards=None, **listed):
    listing = "".join(f"  {label}: {rest}\n" for label, rest in listed.items())
    build = Build("b1", None, Path(), devices=parse_listing(f"Available devices:\n{listing}"))
    return CardLayout(Hardware(list(known), CPU, list(hidden)), build, cpu_cards)


def rtx(number):
    name, uuid = "NVIDIA GeForce RTX 3090", f"GPU-{number}"
    return Device(id=str(number), kind="nvidia", name=name, uuid=uuid, memory_total=24 * GIB)


def amd(number, name, gib, uuid=None):
    return Device(id=str(number), kind="amd", name=name, uuid=uuid, memory_total=int(gib * GIB))


@pytest.mark.parametrize(
    ("line", "kind", "name"),
    [(RADEON, "amd", "Radeon RX 7900 XTX"), (ARC, "intel", "Intel(R) Arc(tm) A770 Graphics")],
)
@pytest.mark.parametrize("integrated", [RYZEN, INTEL])
def test_a_card_that_only_vulkan_knows_comes_before_the_integrated_gpu(
    line, kind, name, integrated
):
    cards = layout(Vulkan0=integrated, Vulkan1=line)
    first, second = cards.cards
    assert (first.id, first.kind, first.name, second.id) == ("0", kind, name, "1")
    assert first.memory_free in (24000 << 20, 16000 << 20)
    assert cards.named("0").labels == ("Vulkan1",)
    assert layout(Vulkan0=line).group_of([first.uuid]).labels == ("Vulkan0",)


def test_an_integrated_gpu_alone_leaves_the_cpu_as_the_first_card():
    assert [card.id for card in layout(Vulkan0=INTEL).cards] == ["cpu", "0"]
    assert [card.id for card in layout(Vulkan0=INTEL).preferred] == ["cpu"]


@pytest.mark.parametrize(
    "name", ["Radeon RX 7900 XTX", "Navi 31 [Radeon RX 7900 XT/7900 XTX]", "Navi 31", "AMD GPU"]
)
@pytest.mark.parametrize("with_integrated", [False, True])
def test_vulkans_name_for_a_radeon_finds_the_card_that_a_pin_names(name, with_integrated):
    known = [amd(0, name, 24, "GPU-ab12"), *([amd(1, "Raphael", 0.5)] * with_integrated)]
    cards = layout(known, Vulkan0=RYZEN, Vulkan1=RADEON)
    assert (cards.group_of(["GPU-ab12"]).labels, cards.cards[0].name) == (("Vulkan1",), name)
    assert cards.named("1").labels == ("Vulkan0",)


def test_a_radeon_that_vulkan_lacks_is_not_taken_for_the_integrated_gpu():
    cards = layout([amd(0, "Navi 31", 24, "GPU-ab12")], Vulkan0=RYZEN)
    assert (cards.group_of(["GPU-ab12"]).labels, cards.unusable[0].id) == ((), "0")


def test_a_pin_keeps_its_card_when_the_vendors_tool_is_installed_later():
    key = layout(Vulkan0=RADEON).cards[0].uuid
    with_tool = layout([amd(0, "Navi 31", 24, "GPU-ab12")], Vulkan0=RADEON)
    assert with_tool.keys_of([key]) == {"GPU-ab12"}


def test_an_engine_on_a_vendors_backend_sees_only_its_own_cards():
    cards = layout([rtx(0), rtx(1)], CUDA0=RTX, CUDA1=RTX, Vulkan0=RTX, Vulkan1=RTX)
    assert [card.uuid for card in cards.cards] == ["GPU-0", "GPU-1"]
    alone, group = cards.named("1"), cards.named("1, GPU-0")
    assert (alone.labels, alone.visible["CUDA_VISIBLE_DEVICES"]) == (("CUDA0",), "GPU-1")
    assert (group.labels, group.gpu) == (("CUDA0", "CUDA1"), "0,1")
    known = [amd(0, "Navi 31", 24, "GPU-ab12"), amd(1, "Navi 31", 24)]
    radeons = layout(known, ROCm0=RADEON, ROCm1=RADEON).named("0,1")
    assert radeons.visible["ROCR_VISIBLE_DEVICES"] == "GPU-ab12,1"


def test_vulkan_pairs_namesakes_in_order_and_leaves_hidden_cards_alone():
    cards = layout([rtx(1)], [rtx(0)], Vulkan0=RTX, Vulkan1=INTEL, Vulkan2=RTX)
    assert [card.id for card in cards.cards] == ["1", "2"]
    assert cards.group_of(["GPU-1"]).labels == ("Vulkan2",)


def test_a_mac_has_the_memory_that_metal_may_use():
    chip = Device(
        id="0", kind="apple", name="Apple M4", memory_total=32 * GIB, memory_used=28 * GIB
    )
    cards = layout(
        [chip], MTL0="Apple M4 (21845 MiB, 21844 MiB free)", BLAS="Accelerate (0 MiB, 0 MiB free)"
    )
    assert [(card.id, card.memory_total) for card in cards.cards] == [("0", 21845 << 20)]
    assert (cards.named("0").labels, cards.cards[0].memory_free) == (("MTL0",), 4 * GIB)


def test_a_gpu_that_the_engine_does_not_list_is_no_card():
    cards = layout([rtx(0)], BLAS="MKL (0 MiB, 0 MiB free)")
    assert ([card.id for card in cards.cards], cards.unusable) == (["cpu"], [rtx(0)])


@pytest.mark.parametrize("group", ["0,cpu", "cpu,cpu1", "0,1"])
def test_a_group_takes_only_gpus_of_one_make(group):
    with pytest.raises(BadRequestError, match="only GPUs"):
        layout([rtx(0)], cpu_cards=2, Vulkan0=RTX, Vulkan1=RADEON).named(group)
