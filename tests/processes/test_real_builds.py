"""A first start with an empty cache, and a stand-in release list that serves Debian's build."""

import asyncio
import json
import re

import pytest

from tests.conftest import CACHE, missing
from tests.support import debian
from tests.support.gguf import write_llama
from tests.support.ports import free_port
from tests.support.releases import Releases
from tokenroom_boxagent.builds.build import TESTED_TAG

FREE_PORTS = ("--port", 0, "--relay-port", 0, "--box-port", 0)
PARIS = ("chat", "--temperature", 0, "--max-tokens", 7, "What is the capital of France?")


@pytest.fixture
def publish(commands, starter):
    commands.environment |= {"TOKENROOM_MODEL_DIR": CACHE / "models", "TOKENROOM_THREADS": 1}
    with Releases() as releases:
        commands.environment["TOKENROOM_LLAMA_RELEASES"] = releases.url

        def add(tag, variant=debian.CPU):
            try:
                path = debian.archive(CACHE, tag, variant)
            except debian.UnavailableError as error:
                missing(f"Debian's llama.cpp ({error})")
            releases.add(tag, {path.name: path})

        yield add


@pytest.fixture
def run(commands):
    async def run(*arguments, code=0):
        done = await asyncio.to_thread(commands.run, *arguments)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
async def test_up_fetches_the_release_and_the_operator_updates_it(commands, publish, run):
    publish(TESTED_TAG)
    publish("b20000")
    up = commands.start("up", *FREE_PORTS, "--node", "cellar")
    await up.says(f"Downloading llama-{TESTED_TAG}-bin-ubuntu-x64(?s:.*)tokenroom is ready")
    assert (await run(*PARIS)).startswith("The capital of France is Paris.")
    assert re.search(rf"cellar +{TESTED_TAG} +cpu +llama.cpp +-", await run("engine"))
    log = await run("logs", "cellar", "--gpu", "cpu")
    assert ("tokens per second" in log, "France" in log) == (True, False)

    assert "now runs b20000" in await run("engine", "update", "--node", "cellar")
    (engine,) = up.engines()
    assert "b20000-cpu" in engine.exe()
    assert f"now runs {TESTED_TAG}" in await run("engine", "--node", "cellar", "rollback")
    (box,) = json.loads(await run("engine", "--json"))["boxes"]
    assert (box["build"]["tag"], box["build"]["previous"]) == (TESTED_TAG, "b20000")
    assert "Paris" in await run(*PARIS)


@pytest.mark.slow
async def test_engine_fit_and_doctor_work_before_any_box_runs(publish, run, starter):
    publish(TESTED_TAG)
    assert re.search(r"cpu .* yes +2048 +8192 +0\.\d GB", await run("fit", starter, "--ctx", 2048))
    assert "already runs" in await run("engine", "update")
    assert f"{TESTED_TAG} for cpu" in await run("doctor", code=1)  # there is no room yet
    assert "such as b11669" in await run("engine", "update", "https://127.0.0.1/b1", code=2)


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_with_no_release_list_in_reach_conda_forge_answers(commands, publish, run):
    commands.environment["TOKENROOM_LLAMA_RELEASES"] = f"http://127.0.0.1:{free_port()}"
    await commands.start("up", *FREE_PORTS).says("connection refused(?s:.*)is ready", 800)
    assert (await run(*PARIS)).startswith("The capital of France is Paris.")
    assert re.search("half as fast.*tokenroom engine update", await run("doctor"))


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_vulkan_device_is_found_and_nothing_spills_from_it_unasked(
    commands, publish, run, tmp_path
):
    (models := tmp_path / "models").mkdir()
    write_llama(models / "m.gguf", ctx=1 << 20)  # 2 MiB for 1024 tokens
    write_llama(models / "moe.gguf", experts=8)  # 48 MiB of experts
    publish(TESTED_TAG, debian.VULKAN)
    commands.environment |= {"TOKENROOM_MODEL_DIR": models, "GGML_VK_VISIBLE_DEVICES": 0}
    commands.environment["LLAMA_ARG_LOG_VERBOSITY"] = 4  # then it logs where the layers go

    async def fit(*arguments):
        said = await run("fit", "--json", *arguments)
        return json.loads(said.splitlines()[0])["boxes"][0]["cards"][0]

    card = await fit("moe.gguf")
    assert (card["gpu"], card["gpuName"], card["fits"]) == ("0", "llvmpipe", True)
    in_ram = await fit("moe.gguf", "--experts-in-ram", "all")
    assert in_ram["neededBytes"] < card["neededBytes"] - (30 << 20)

    # The device has all of the RAM, so a wide margin makes it a card of about 1 GiB.
    commands.environment["LLAMA_ARG_FIT_TARGET"] = (card["freeBytes"] >> 20) - 1024
    await commands.start("up", *FREE_PORTS, "--no-box").says("tokenroom is ready")
    await commands.start("box", "--port", 0).says("no model yet")

    async def layers_on_card():
        on_card, layers = re.findall(r"offloaded (\d+)/(\d+) layers", await run("logs"))[-1]
        return int(on_card) / int(layers)

    load = ("load", "m", "m.gguf", "--batch-size", 32, "--ubatch-size", 32, "--ctx")
    advice = int(re.search(r"pass --ctx (\d+)", await run(*load, 1 << 20, code=1))[1])
    assert "is ready on card 0" in await run(*load, advice // 2)  # the free RAM keeps changing
    assert await layers_on_card() == 1
    await run("unload", "m")
    assert re.search(
        r"About \d+% of it runs on the CPU", await run(*load, 1 << 20, "--allow-spill")
    )
    assert await layers_on_card() < 1
