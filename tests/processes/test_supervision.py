"""Engines that misbehave, played by shell scripts."""

import json
import signal
import subprocess

import psutil
import pytest

from tests.support import llama_server
from tests.support.commands import is_alive
from tests.support.gguf import write_gguf
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_common import storage

STUBBORN = """#!/bin/sh
[ "$1" = "${STUBBORN_AT:---model}" ] || exit 1
trap '' TERM
sleep 600 &
echo "$$ $!" >> pids
wait
"""


@pytest.fixture
def stubborn(tmp_path):
    """Never gets ready, ignores SIGTERM and has a child."""
    (tmp_path / "llama-server").write_text(STUBBORN)
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "pids").touch()
    return tmp_path / "llama-server"


async def family(tmp_path):
    pids = await until(lambda: (tmp_path / "pids").read_text().split())
    return [psutil.Process(int(pid)) for pid in pids[:2]]


async def test_an_engine_that_never_gets_ready_is_killed_with_its_children(
    cluster, stubborn, tmp_path
):
    cluster.limit(engine_start_s=1, engine_stop_s=0.1)
    write_gguf(tmp_path / "m.gguf")
    await cluster.start(boxes=0)
    engines = [(await cluster.engine()).url]  # without it, the box would end with the error
    box = await cluster.own_box(llama_server=stubborn, models=["m=m.gguf"], engines=engines)
    card = box.box.cards[0]
    processes = await family(tmp_path)
    await until(lambda: "engine_start_s" in card.fault)
    await until(lambda: not any(map(is_alive, processes)))
    await until(lambda: len((tmp_path / "pids").read_text().splitlines()) == 2)


@pytest.mark.parametrize(
    ("how", "question"), [("kill", "--model"), ("terminate", "--model"), ("kill", "--list-devices")]
)
async def test_no_process_outlives_the_agent(commands, stubborn, tmp_path, how, question):
    commands.environment |= {
        "STUBBORN_AT": question,
        "TOKENROOM_LLAMA_SERVER": stubborn,
        "RVS_TOKEN": "t",
        "RVS_PORT": free_port(),
    }
    commands.environment["TOKENROOM_LIMIT_ENGINE_STOP_S"] = 0.1
    box = commands.start("box", "--port", 0, "--model", f"m={write_gguf(tmp_path / 'm.gguf')}")
    processes = await family(tmp_path)
    getattr(box.popen, how)()
    await until(lambda: not any(map(is_alive, processes)))


def test_only_a_recorded_process_with_its_start_time_is_reaped(tmp_path):
    ours, reused = (subprocess.Popen(["sleep", "600"], start_new_session=True) for _ in range(2))
    try:
        started = {str(p.pid): psutil.Process(p.pid).create_time() for p in (ours, reused)}
        started[str(reused.pid)] -= 3600  # the id was an engine's an hour ago
        storage.write_toml(tmp_path / "record", 1, {"started": started})
        PidFile(tmp_path / "record").kill_leftovers()
        assert not psutil.pid_exists(ours.pid)
        assert reused.poll() is None
    finally:
        for process in (ours, reused):
            process.kill()
            process.wait()


@pytest.mark.slow
async def test_a_frozen_engine_is_replaced_and_a_crash_is_told_from_a_kill(cluster, tmp_path):
    await cluster.start(boxes=0)
    settings = {"models": [f"m={write_gguf(tmp_path / 'm.gguf')}"]}
    box = (await cluster.own_box(llama_server=llama_server.install(tmp_path), **settings)).box

    async def engine():
        return psutil.Process(json.loads((await cluster.ask.chat("launch")).content)["pid"])

    (frozen := await engine()).suspend()
    assert (await cluster.ask.chat("hi")).attempts == 2
    assert not is_alive(frozen)
    for number, crashed in ((signal.SIGKILL, None), (signal.SIGUSR2, True)):
        (await engine()).send_signal(number)
        await box.until(lambda: not box.cards[0].warm)
        assert box.report().models[0].crashed is crashed
