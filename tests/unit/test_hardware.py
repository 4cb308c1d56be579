import json
import platform
from types import SimpleNamespace

import pytest

from tests.support import nvml
from tests.support.gguf import write_gguf
from tests.support.nvml import GB, gpu
from tokenroom import Limits, SetupError
from tokenroom_boxagent.cards.speed_monitor import SpeedMonitor
from tokenroom_boxagent.files import gguf_header
from tokenroom_boxagent.hardware import vendor_tools
from tokenroom_boxagent.hardware.monitor import Hardware, detect_hardware
from tokenroom_boxagent.managed.device_group import CardLayout
from tokenroom_protocol.commands import Device


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_mixed_nvidia_cards_with_unsupported_fields_and_a_lost_one(monkeypatch):
    full = gpu("GPU-a", used=GB, rates=SimpleNamespace(gpu=40), temperature=61, milliwatts=250_500)
    nvml.install(monkeypatch, [full, None, gpu(b"GPU-c", b"NVIDIA GB10", total=None)])
    first, second = detect_hardware().gpus
    assert first == Device(
        id="0",
        kind="nvidia",
        name="NVIDIA GeForce RTX 3090",
        uuid="GPU-a",
        memory_total=24 * GB,
        memory_used=GB,
        load_percent=40,
        temperature_c=61,
        power_w=250.5,
    )
    assert second == Device(id="2", kind="nvidia", name="NVIDIA GB10", uuid="GPU-c")
    assert second.memory_free is None
    assert [card.id for card in CardLayout(detect_hardware(), None).cards] == ["0", "2"]
    assert [card.id for card in CardLayout(detect_hardware(), None, 2).cards] == [
        "0",
        "2",
        "cpu",
        "cpu1",
    ]
    assert (detect_hardware().machine.nvidia_driver, detect_hardware().machine.nvidia_cards) == (
        570,
        ((8, 6),) * 2,
    )


def test_without_a_driver_there_is_one_cpu_card(monkeypatch):
    nvml.install(monkeypatch, None)
    (card,) = CardLayout(detect_hardware(), None).cards
    assert (card.id, card.kind) == ("cpu", "cpu")
    assert 0 < card.memory_free <= card.memory_total


@pytest.mark.parametrize(("visible", "ids"), [("1", ["1"]), ("GPU-aa, 1", ["0", "1"]), ("", [])])
def test_cuda_visible_devices_hides_cards_from_the_agent(monkeypatch, visible, ids):
    nvml.install(monkeypatch, [gpu("GPU-aaaa"), gpu("GPU-bbbb")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.id for card in detect_hardware().gpus] == ids


def test_amd_cards_in_old_and_new_spellings_beside_an_nvidia_one(monkeypatch, tool):
    new = {
        "Card Series": "AMD Instinct MI300X",
        "Unique ID": "0xab12",
        "VRAM Total Memory (B)": "1000",
        "VRAM Total Used Memory (B)": "250",
        "GPU use (%)": "7",
        "Temperature (Sensor edge) (C)": "N/A",
        "Temperature (Sensor junction) (C)": "35.0",
        "Current Socket Graphics Package Power (W)": "133.0",
    }
    old = {"Card series": "Navi 31", "Unique ID": "N/A", "VRAM Total Memory (B)": "0"}
    tool("rocm-smi", "WARNING: asleep\n" + json.dumps({"card0": new, "card1": old, "system": {}}))
    nvml.install(monkeypatch, [gpu("GPU-a")])
    _, first, second = detect_hardware().gpus
    assert (first.id, first.uuid, first.memory_free) == ("amd0", "GPU-000000000000ab12", 750)
    assert (first.load_percent, first.temperature_c, first.power_w) == (7, 35, 133)
    assert second == Device(id="amd1", kind="amd", name="Navi 31")
    tool("rocm-smi", "driver not loaded")
    assert vendor_tools.find_amd() == []


def test_an_apple_gpu_shares_the_memory(monkeypatch, tool):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    tool("system_profiler", json.dumps({"SPDisplaysDataType": [{"sppci_model": "Apple M4"}]}))
    vendor_tools._apple_chip.cache_clear()
    (card,) = vendor_tools.find_apple()
    vendor_tools._apple_chip.cache_clear()
    assert (card.name, card.memory_total) == ("Apple M4", detect_hardware().cpu.memory_total)


@pytest.mark.parametrize(
    ("kind", "name", "engine"),
    [
        (None, "", "llamacpp"),
        ("apple", "Apple M4", "ollama"),
        ("nvidia", "NVIDIA H100 80GB HBM3", "vllm"),
        ("nvidia", "NVIDIA A100-SXM4-40GB", "vllm"),
        ("nvidia", "NVIDIA L40S", "vllm"),
        ("nvidia", "NVIDIA RTX A1000", "ollama"),
        ("nvidia", "NVIDIA RTX A3000", "ollama"),
        ("amd", "AMD Instinct MI325X", "vllm"),
        ("amd", "Radeon RX 7900 XTX", "lemonade"),
    ],
)
def test_the_recommended_engine(kind, name, engine):
    gpus = [Device(id="0", kind=kind, name=name)] if kind else []
    assert Hardware(gpus, Device(id="cpu", kind="cpu", name="")).recommended_engine == engine


def test_the_kernel_shows_gpus_that_no_tool_knows(monkeypatch, tmp_path):
    for number, (address, vendor, memory) in enumerate(
        [
            ("0000:00:02.0", "0x8086", None),
            ("0000:03:00.0", "0x8086", None),
            ("0000:04:00.0", "0x1002", 24 * GB),
            ("0000:0e:00.0", "0x1002", GB // 2),
            ("0000:05:00.0", "0x10de", None),
            ("0000:06:00.0", "0x1af4", None),
        ]
    ):
        (device := tmp_path / address).mkdir()
        (device / "vendor").write_text(f"{vendor}\n")
        if memory:
            (device / "mem_info_vram_total").write_text(f"{memory}\n")
        (node := tmp_path / "drm" / f"renderD{128 + number}").mkdir(parents=True)
        (node / "device").symlink_to(device)
    nvml.install(monkeypatch, [gpu("GPU-a")])
    found = [(gpu.make, gpu.is_discrete) for gpu in detect_hardware().machine.other_gpus]
    assert found == [("intel", False), ("intel", True), ("amd", True), ("amd", False)]
    nvml.install(monkeypatch, None)
    assert detect_hardware().machine.other_gpus[-1].make == "nvidia"


@pytest.mark.parametrize(
    ("fields", "kv_bytes"),
    [
        ({}, 2 * 4 * (16 + 16) * 2),
        ({"attention__head_count_kv": 1, "attention__key_length": 48}, 2 * 1 * (48 + 16) * 2),
        ({"attention__head_count_kv": [0, 2]}, 2 * (16 + 16) * 2),
        ({"full_attention_interval": 2}, 1 * 4 * (16 + 16) * 2),
    ],
)
def test_the_kv_cache_is_sized_from_the_header(tmp_path, fields, kv_bytes):
    shape = gguf_header.read_shape(write_gguf(tmp_path / "m.gguf", **fields))
    assert (shape.trained_ctx, shape.kv_bytes_per_token) == (8192, kv_bytes)


def test_a_file_that_is_no_whole_model_is_refused_wherever_it_ends(tmp_path):
    whole = write_gguf(tmp_path / "m.gguf").read_bytes()
    for damaged in [*(whole[:n] for n in range(0, 4400, 7)), whole[:24] + bytes(9000), b"<html>"]:
        (tmp_path / "cut.gguf").write_bytes(damaged)
        with pytest.raises(SetupError, match=r"not a GGUF model|cut short or damaged"):
            gguf_header.read_shape(tmp_path / "cut.gguf")
    with pytest.raises(SetupError, match="projector"):
        gguf_header.read_shape(write_gguf(tmp_path / "p.gguf", "clip"))


def test_the_watchdog_speaks_once_after_30_s_under_2_tokens_a_second():
    watchdog = SpeedMonitor(Limits())
    assert [n for n in range(1, 91) if watchdog.add(1, 1)] == [30]
    assert watchdog.degraded
    assert [n for n in range(1, 91) if watchdog.add(1, 2)] == [30]
    assert not watchdog.degraded
