"""Pausing with real engines, and sleeping with real magic packets in network namespaces."""

import asyncio
import contextlib
import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import sleeping_machine
from tests.support.commands import TOKENROOM, is_alive
from tests.support.network import Network
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import AsyncClient, UnreachableError

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STORY = "Describe the city of Paris in detail."


async def test_pausing_under_streams_leaves_every_answer_whole(commands, with_engine, tmp_path):
    url = f"ws://127.0.0.1:{(port := free_port())}"
    commands.environment |= {"RVS_URL": url, "RVS_TOKEN": "a token"}
    await commands.start("up", "--no-box", "--port", 0, "--relay-port", port).says("is ready")
    pin = ("--model", f"small={with_engine.model}", "--ctx", 1024, "--slots", 4, "--port", 0)
    boxes = {
        node: commands.start("box", "--node", node, *pin, TOKENROOM_HOME=tmp_path / node)
        for node in ("pc", "cellar")
    }

    def on_the_pc(*arguments):
        done = commands.run(*arguments, TOKENROOM_HOME=tmp_path / "pc", RVS_URL="", RVS_TOKEN="")
        assert done.returncode == 0, done.stderr
        return done.stdout

    async with AsyncClient(url, "a token") as client:

        async def both_serve():
            with contextlib.suppress(UnreachableError):
                return [model.available for model in await client.models()] == [2]

        async def story():
            options = {"temperature": 0, "max_tokens": 60, "engine_options": {"ignore_eos": True}}
            async with client.stream(STORY, **options) as stream:
                text = (first := await anext(stream)).content
                first_writers.append(first.node)
                text += "".join([delta.content async for delta in stream])
                return text, await stream.result()

        await until(both_serve, 90)
        (engine,), first_writers = boxes["pc"].engines(), []
        stories = asyncio.gather(*(story() for _ in range(4)))
        await until(lambda: len(first_writers) == 4)
        engine.suspend()  # or a fast machine would finish first
        assert "'pc' is paused" in await asyncio.to_thread(on_the_pc, "pause")
        assert not is_alive(engine)
        for text, result in await stories:
            assert (text, result.node) == (result.content, "cellar")
            assert "Paris" in text and result.finish_reason == "length"
        assert first_writers.count("pc") == 2

        assert "takes requests again" in await asyncio.to_thread(on_the_pc, "resume")
        await until(both_serve)


async def test_a_request_to_a_sleeping_cluster_is_answered(commands, program_on_path, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    homes = {"home": ["hub", "pc"]}
    with Network(*map(program_on_path, ("ip", "nft", "curl")), homes).built() as network:

        def start(machine, *arguments, **environment):
            program, home = (*network.inside(machine), *TOKENROOM), tmp_path / machine
            return commands.start(*arguments, program=program, TOKENROOM_HOME=home, **environment)

        def ask(path, body=None):
            url = f"http://127.0.0.1:8099{path}"
            return network.http("hub", url, "Content-Type: application/json", body=body)

        async def on_the_hub(*arguments):
            command = start("hub", *arguments)
            assert await command.ends() == 0, command.output
            return command.output

        async def falls_asleep():
            await until(lambda: psutil.Process(box.popen.pid).status() == psutil.STATUS_STOPPED)
            await until(lambda: "asleep" in ask("/v1/models")[1])

        commands.environment |= {"RVS_TOKEN": "a token", "RVS_TLS": "false", "PYTHONPATH": ROOT}
        up = ("up", "--no-box", "--relay-host", "0.0.0.0")
        hub = start("hub", *up)
        on_pc = network.inside("pc")
        engine = (*on_pc, sys.executable, "-m", "benchmarks.scripted_engine")
        commands.start("8080", "m", program=engine)
        link = commands.run("link", "show", "eth", program=(*on_pc, "ip")).stdout
        mac = bytes.fromhex(re.search(r"ether (\S+)", link)[1].replace(":", ""))
        box = start(
            "pc",
            *("box", "--node", "pc", "--engine", "127.0.0.1:8080", "--sleep-after", 1),
            RVS_HOST=network.lan_address("hub"),
            TOKENROOM_SLEEP_COMMAND=sleeping_machine.command(mac, lost_packets=1),
            TOKENROOM_LIMIT_SLEEP_BUSY_PERCENT=10**6,  # the namespaces share one CPU
        )

        for hub_restarts in (False, True):
            await falls_asleep()
            if hub_restarts:
                hub.popen.kill()
                await hub.ends()
                hub = start("hub", *up)
                await falls_asleep()
            body = {"model": "m", "messages": user("hello 3")}
            status, text = await asyncio.to_thread(ask, "/v1/chat/completions", body)
            assert status == 200, text
            assert json.loads(text)["choices"][0]["message"]["content"].endswith("hello.2")

        await falls_asleep()
        assert re.search(r"^pc .* m +asleep", await on_the_hub("status"), re.MULTILINE)
        assert "'pc' is awake." in await on_the_hub("wake", "pc")
        assert "box_offline" not in hub.output
