"""--yield-gpu on real sockets, with a scripted llama.cpp and a stand-in for NVML."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import llama_server, nvml
from tests.support.gguf import write_gguf
from tests.support.home import MIB, ONE_MODEL, Home
from tests.support.waiting import until
from tokenroom_boxagent.hardware.nvidia_meter import NvidiaMeter
from tokenroom_boxagent.hardware.process_kinds import ProcessKinds
from tokenroom_boxagent.managed.supervisor import Supervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these readings")


@pytest.fixture
def game(tmp_path):
    (tmp_path / "game").symlink_to(shutil.which("sleep"))
    with subprocess.Popen([tmp_path / "game", "600"]) as process:
        yield nvml.process(process.pid, load=90, memory=500 * MIB, draws=True)
        process.kill()


@pytest.fixture
async def home(cluster, tmp_path, monkeypatch):
    cluster.limit(yield_after_s=0.15, yield_quiet_s=0.2, pause_grace_s=0.2)
    await cluster.start(boxes=0)
    return Home(cluster, tmp_path, monkeypatch)


def gpu(number, **figures):
    return nvml.gpu(f"GPU-{number}", total=ONE_MODEL * MIB, **figures)


async def gaming_pc(home, cards, **settings):
    nvml.install(home.monkeypatch, cards)
    models = home.folder / "models"
    write_gguf(models / "a.gguf")
    program = llama_server.install(home.folder / "b", nvml.listing(cards))
    home.nodes.add("b")
    settings |= {"model_dir": models, "llama_server": program, "yield_gpu": True, "ctx": 4096}
    return (await home.cluster.own_box("b", **settings)).box


async def test_the_library_leaves_a_yielded_gpu_under_a_stream_and_uses_it_again(
    cluster, home, game
):
    cards = [gpu(0, processes=[]), gpu(1, processes=[])]
    box = await gaming_pc(home, cards)
    await home.add("a")
    launch = await home.launch_of("a")
    first = int(launch["visible"].removeprefix("GPU-"))
    engine = nvml.process(launch["pid"], load=100, memory=1100 * MIB)
    cards[first]["processes"] = [engine]
    pieces = []

    async def read():
        async with cluster.ask.stream("one PAUSE two", model="a") as stream:
            async for delta in stream:
                pieces.append(delta.content)

    reading = cluster.run(read())
    await until(lambda: Path("paused").exists() and pieces)
    assert not box.yielded

    cards[first]["processes"] = [engine, game]
    await until(lambda: box.yielded)
    assert box.yielded == {str(first): "game is using it"}
    await until(lambda: not psutil.pid_exists(launch["pid"]))
    Path("go").touch()
    await reading
    assert "".join(pieces).split() == ["one", "two"]
    await until(lambda: [card.gpu for card in box.cards] == [str(1 - first)])

    cards[first]["processes"], cards[1 - first]["processes"] = [], [game]
    await until(lambda: list(box.yielded) == [str(1 - first)])
    assert (await home.launch_of("a"))["visible"] == launch["visible"]


async def test_a_box_that_starts_in_a_game_loads_after_it_and_returns_only_if_its_pin_fits(
    cluster, home, game, monkeypatch
):
    starts, serve = [], Supervisor._serve
    monkeypatch.setattr(Supervisor, "_serve", lambda self: starts.append(1) or serve(self))
    card = gpu(0, processes=[game])
    box = await gaming_pc(home, [card], models=["a=a.gguf"])
    assert box.yielded == {"0": "game is using it"}
    game.smUtil = 0
    await until(lambda: box.yielded == {"0": "game still holds its memory"})
    assert not starts

    card["processes"] = []
    pid = (await cluster.launch_of("a"))["pid"]
    game.smUtil, card["processes"] = 90, [game, nvml.process(pid, memory=1100 * MIB)]
    await until(lambda: not psutil.pid_exists(pid))
    card["memory"].used, card["processes"] = 2000 * MIB, []
    await until(lambda: "too little memory" in box.yielded["0"])
    card["memory"].used = 0
    assert (await cluster.launch_of("a"))["pid"] != pid


async def test_on_a_card_that_is_read_as_a_whole_our_own_work_is_no_game(
    cluster, home, monkeypatch
):
    monkeypatch.setattr(ProcessKinds, "is_another_box_working", lambda _: False)
    readings = []

    class Rates(SimpleNamespace):
        @property
        def gpu(self):
            readings.append(self.load)
            return self.load

    rates = Rates(load=0)
    box = await gaming_pc(home, [gpu(0, rates=rates)], models=["a=a.gguf"])
    await cluster.serving(1, "a")
    answer = cluster.run(cluster.ask.chat("one PAUSE two", model="a"))
    await until(Path("paused").exists)
    rates.load = 100
    await until(lambda: readings.count(100) > 10)
    assert not box.yielded
    Path("go").touch()
    await answer
    await until(lambda: box.yielded == {"0": "another program is using it"})


async def test_a_driver_that_hangs_keeps_one_thread_and_its_card_yielded(
    cluster, home, game, monkeypatch
):
    card = gpu(0, processes=[game])
    box = await gaming_pc(home, [card])
    monkeypatch.setattr(box, "limits", box.limits.model_copy(update={"list_timeout_s": 0.1}))
    calls, answers, read = [], threading.Event(), NvidiaMeter.read
    cluster.exits.callback(answers.set)
    monkeypatch.setattr(
        NvidiaMeter, "read", lambda m: calls.append(1) or (answers.wait() and read(m))
    )
    await until(lambda: calls)
    card["processes"] = []
    await until(lambda: any("stopped reporting" in notice.message for notice in box.notices))
    assert box.yielded and len(calls) == 1
    answers.set()
    await until(lambda: not box.yielded)
