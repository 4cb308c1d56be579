"""Times a pause with real engines, and the waking of a box. Exits with 1 if a target is missed.

Waking needs Linux and root, because it makes network namespaces. docs/rest.md has the method.
"""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.compare.report import table
from benchmarks.forwarder.parts import Row
from benchmarks.process_cluster import TOKEN, TOKENROOM, ChildProcess, system_program
from tests.support import sleeping_machine
from tests.support.commands import is_alive
from tests.support.network import Network
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import AsyncClient
from tokenroom_boxagent.files.sources import STARTER_SOURCE

ROUNDS, STREAMS, TOKENS = 5, 4, 200
MACHINE_WAKES_IN_S = 2
SLEEPS_S = (0, 1, 5, 20, 20)  # after the longest, the relay has dropped the connection


async def started(stack, child):
    stack.callback(child.stop)
    child.start()
    await child.ready(600)
    return child


async def pausing(folder, stack):
    url = f"ws://127.0.0.1:{(port := free_port())}"
    up = [*TOKENROOM, "up", "--no-box", "--port", 0, "--relay-port", port]
    await started(stack, ChildProcess(folder, "hub", up, "is ready"))
    flags = ["--model", f"small={STARTER_SOURCE}", "--threads", 1, "--ctx", 2048, "--port", 0]
    for node in ("cellar", "pc"):
        command = [*TOKENROOM, "box", "--node", node, *flags]
        pc = await started(stack, ChildProcess(folder, node, command, "card_ready", RVS_URL=url))
    client, seconds = await stack.enter_async_context(AsyncClient(url, TOKEN)), []

    async def both_serve():
        return [model.available for model in await client.models()] == [2]

    async def story(writers):
        options = {"temperature": 0, "max_tokens": TOKENS, "engine_options": {"ignore_eos": True}}
        async with client.stream("Describe Paris in detail.", **options) as stream:
            text = (first := await anext(stream)).content
            writers.append(first.node)
            text += "".join([delta.content async for delta in stream])
            result = await stream.result()
        assert (text, result.finish_reason, result.node) == (result.content, "length", "cellar")

    for _ in range(ROUNDS):
        await until(both_serve)
        (engine,) = [p for p in psutil.Process(pc.process.pid).children() if "llama" in p.name()]
        writers = []
        stories = asyncio.gather(*(story(writers) for _ in range(STREAMS)))
        await until(lambda writers=writers: len(writers) == STREAMS)
        assert "pc" in writers
        started_at = time.monotonic()
        pause = asyncio.create_task(asyncio.to_thread(pc.run, [*TOKENROOM, "pause"], 60))
        await until(lambda engine=engine: not is_alive(engine))
        seconds.append(time.monotonic() - started_at)
        await asyncio.gather(stories, pause)
        await asyncio.to_thread(pc.run, [*TOKENROOM, "resume"], 60)
    return [Row("From starting `pause` until the engine is gone, s", max(seconds), 2)]


async def waking(folder, stack):
    tools = map(system_program, ("ip", "nft", "curl"))
    network = stack.enter_context(Network(*tools, {"home": ["hub", "pc"]}).built())
    on_hub, on_pc = network.inside("hub"), network.inside("pc")
    up = [*on_hub, *TOKENROOM, "up", "--no-box", "--relay-host", "0.0.0.0"]
    await started(stack, ChildProcess(folder, "lan-hub", up, "is ready", RVS_TLS="false"))
    script = [*on_pc, sys.executable, "-m", "benchmarks.scripted_engine", 8080, "m"]
    await started(stack, ChildProcess(folder, "engine", script, "Running"))
    link = await asyncio.to_thread(subprocess.check_output, [*on_pc, "ip", "link", "show", "eth"])
    mac = bytes.fromhex(re.search(r"ether (\S+)", link.decode())[1].replace(":", ""))
    settings = {
        "RVS_URL": f"ws://{network.lan_address('hub')}:8444",
        "TOKENROOM_SLEEP_COMMAND": sleeping_machine.command(mac, waking_s=MACHINE_WAKES_IN_S),
        "TOKENROOM_LIMIT_SLEEP_BUSY_PERCENT": "1000000",  # the namespaces share one CPU
    }
    command = [*on_pc, *TOKENROOM, "box", "--engine", "127.0.0.1:8080", "--sleep-after", 2]
    box = await started(stack, ChildProcess(folder, "sleepy", command, "card_ready", **settings))

    def answer_s():
        url, started_at = "http://127.0.0.1:8099/v1/chat/completions", time.monotonic()
        body = {"model": "m", "messages": [{"role": "user", "content": "hello 1"}]}
        _, text = network.http("hub", url, "Content-Type: application/json", body=body)
        assert json.loads(text)["choices"][0]["message"]["content"].endswith("hello.0"), text
        return time.monotonic() - started_at

    added_s = []
    for sleep_s in SLEEPS_S:
        await until(lambda: psutil.Process(box.process.pid).status() == psutil.STATUS_STOPPED)
        await asyncio.sleep(sleep_s)
        asleep_s, awake_s = [await asyncio.to_thread(answer_s) for _ in range(2)]
        added_s.append(asleep_s - awake_s - MACHINE_WAKES_IN_S)
    return [
        Row("Added to the machine's own waking, median, s", statistics.median(added_s)),
        Row("The same at most, s", max(added_s), 1),
    ]


async def measure():
    folder, rows = Path(tempfile.mkdtemp(prefix="tokenroom-rest-")), []
    print(f"The logs are in {folder}", file=sys.stderr)
    for part in (pausing, waking):
        async with contextlib.AsyncExitStack() as stack:
            rows += await part(folder, stack)
    return rows


def main():
    if sys.platform != "linux" or os.geteuid() or not all(map(system_program, ("ip", "nft"))):
        sys.exit("This benchmark needs Linux, root, iproute2 and nftables.")
    rows = asyncio.run(measure())
    print(table(["", "Measured", "Target", ""], [row.cells for row in rows]))
    sys.exit(not all(row.is_met for row in rows))


if __name__ == "__main__":
    main()
