"""Other programs' use of a GPU, from a stand-in for NVML, files like amdgpu's, and real pids."""

import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from tests.support import nvml
from tests.support.nvml import GB
from tests.support.waiting import until
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.hardware import machine, nvidia, nvidia_meter
from tokenroom_boxagent.hardware.amd_meter import amd_meters
from tokenroom_boxagent.hardware.machine import KernelGpu, Machine
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.hardware.other_use import OtherUseReader, OwnUse
from tokenroom_boxagent.hardware.process_kinds import Kind, ProcessKinds
from tokenroom_boxagent.rest.yield_check import find_meters
from tokenroom_boxagent.system.process_guard import guarded
from tokenroom_protocol.commands import Device
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these readings")


@pytest.fixture
def start(tmp_path):
    started = []

    def start(name=None, command=None):
        if name:
            (tmp_path / name).symlink_to(shutil.which("sleep"))
        command = command or [tmp_path / name, "600"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        return started[-1].pid

    yield start
    for process in started:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture(autouse=True)
def drm(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "DRM_FOLDER", tmp_path / "drm")
    return tmp_path / "drm"


@pytest.fixture
def alone(monkeypatch):
    """Other tests' engines run on this machine meanwhile."""
    monkeypatch.setattr(ProcessKinds, "is_another_box_working", lambda _: False)


def reader_of(monkeypatch, same_pids=True, **figures):
    card = nvml.gpu("GPU-0", **figures)
    nvml.install(monkeypatch, [card], same_pids=same_pids)
    return card, OtherUseReader(nvidia_meter.NvidiaMeter(nvidia.find().visible[0]))


def loads(use):
    return use and {program.name: program.load_percent for program in use.programs}


async def test_engines_the_desktop_and_ended_processes_are_no_other_programs(start, monkeypatch):
    ours = start(command=guarded(["sleep", "600"]))
    await until(psutil.Process(ours).children)
    electron = [sys.executable, "-c", "input()", "--type=gpu-process"]
    others = [ours, start("kwin_wayland"), start("firefox"), start(command=electron), 2**30]
    processes = [nvml.process(pid, 60, 2 * GB) for pid in others]
    processes.append(nvml.process(start("ga\nme\udcff"), 40, None, draws=True))
    _, reader = reader_of(monkeypatch, processes=processes, used=20 * GB)
    use = reader.read(OwnUse.WORKING)
    assert loads(use) == {"ga\\nme\ufffd": 40}
    assert (use.own_bytes, use.free_bytes) == (2 * GB, 4 * GB)


async def test_another_boxs_engine_is_known_and_so_is_its_work(start):
    busy = guarded([sys.executable, "-c", "while True: pass"])
    spawn = f"import subprocess as s; s.Popen({busy}, stdin=-1, start_new_session=True).wait()"
    box = psutil.Process(start(command=[sys.executable, "-c", spawn]))
    engine = (await until(box.children))[0]
    await until(engine.children)
    kinds = ProcessKinds()
    assert kinds.owner_of(engine.pid).kind is Kind.OTHER_BOX
    assert kinds.is_another_box_working()
    spent = sum(engine.cpu_times()[:2])
    await until(lambda: sum(engine.cpu_times()[:2]) > spent + 0.1)
    assert kinds.is_another_box_working()


def test_a_sample_counts_once_by_the_clock_speed_and_after_the_time_is_set_back(start, monkeypatch):
    game = [nvml.process(start("game"), 80)]
    card, reader = reader_of(monkeypatch, processes=game, sampled_at_us=900, mhz=500, top_mhz=2000)
    assert [loads(reader.read(OwnUse.IDLE)) for _ in range(2)] == [{"game": 20}, {"game": 0}]
    card["sampled_at_us"] = 100
    monkeypatch.setattr(nvidia_meter, "time", SimpleNamespace(time=lambda: 0))
    assert loads(reader.read(OwnUse.IDLE)) == {"game": 20}
    card["processes"] = pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    assert reader.read(OwnUse.IDLE) is None and reader.has_failed


@pytest.mark.parametrize("how", [{"same_pids": False, "processes": [nvml.process(1, 90)]}, {}])
def test_without_usable_pids_the_load_counts_only_while_we_are_idle(how, monkeypatch, alone):
    card, reader = reader_of(monkeypatch, rates=SimpleNamespace(gpu=0), used=GB, **how)
    reader.read(OwnUse.ABSENT)
    card["memory"].used = 9 * GB
    assert reader.read(OwnUse.IDLE).own_bytes == 8 * GB
    card["rates"].gpu = 90
    assert reader.read(OwnUse.WORKING) is None and not reader.has_failed
    assert loads(reader.read(OwnUse.IDLE)) == {"": 90}
    assert reader.read(OwnUse.ABSENT).programs[0].memory_bytes > 6 * GB


def test_a_driver_that_never_has_samples_is_read_as_a_whole(monkeypatch, alone):
    _, reader = reader_of(monkeypatch, rates=SimpleNamespace(gpu=90), processes=[])
    assert [loads(reader.read(OwnUse.IDLE)) for _ in range(3)] == [{}, {}, {"": 90}]
    assert loads(reader.read(OwnUse.WORKING)) == {}


def amd_card(drm, number, **files):
    folder = drm / f"renderD{number}" / "device"
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"mem_info_vram_total": 16 * GB, "mem_info_vram_used": GB, "gpu_busy_percent": 100}
    for name, value in (usual | files).items():
        (folder / name).write_text(f"{value}\n")


def test_an_amd_card_that_our_idle_engine_keeps_at_full_load_is_no_game(drm, alone):
    amd_card(drm, 128, pp_dpm_sclk="0: 500Mhz\n1: 1000Mhz *\n2: 2000Mhz")
    reader = OtherUseReader(amd_meters()[0])
    assert reader.read(OwnUse.IDLE) is None
    for percent in (0, 100):
        amd_card(drm, 128, gpu_busy_percent=percent)
        assert loads(reader.read(OwnUse.IDLE)) == {"": percent / 2}


def test_amd_cards_are_matched_by_id_or_by_a_size_that_is_theirs_alone(drm):
    cards = [Device(id="0", kind="amd", name="RX", uuid="rx-0", memory_total=16 * GB)]
    amd_card(drm, 128)
    amd_card(drm, 129, mem_info_vram_total=GB // 2)
    assert [meter.find_among(cards) for meter in amd_meters()] == cards
    amd_card(drm, 130, unique_id="ab")
    cards.append(cards[0].model_copy(update={"id": "1", "uuid": "GPU-00000000000000ab"}))
    assert [meter.find_among(cards) for meter in amd_meters()] == [None, cards[1]]


@pytest.mark.parametrize(
    ("facts", "cards", "engines", "why"),
    [
        (Machine(), [], [], "has no GPU"),
        (Machine(system="Darwin"), [], [], "a Mac's GPU"),
        (Machine(other_gpus=(KernelGpu("intel", True),)), [], [], "Vulkan does not"),
        (Machine(), [nvml.gpu("GPU-0")], [], "does not report its load"),
        (Machine(), [nvml.gpu("GPU-0", processes=[])], ["127.0.0.1:8080"], "told from a game's"),
    ],
)
async def test_the_flag_is_refused_with_the_reason(facts, cards, engines, why, monkeypatch):
    nvml.install(monkeypatch, cards)
    cpu = Device(id="cpu", kind="cpu", name="CPU")
    hardware = Hardware(nvidia.find().visible, cpu, machine=facts)
    with pytest.raises(SetupError, match=f"{why}.*`tokenroom pause`"):
        await find_meters(hardware, list(map(EngineSpec.parse, engines)), Limits())
