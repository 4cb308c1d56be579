"""Measures a copy of weights from one box to another, and what it does to a stream meanwhile.

python -m benchmarks.copying [--gigabytes 2] [--folder FOLDER]

The relay, the bridge, both boxes and a scripted engine are processes on loopback.
"""

import argparse
import asyncio
import contextlib
import hashlib
import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.process_cluster import TOKEN, TOKENROOM, ChildProcess
from tests.support.gguf import write_gguf
from tests.support.ports import free_ports
from tests.support.waiting import until
from tokenroom import AsyncClient, TokenroomError
from tokenroom_cli.roles.box import BoxRole
from tokenroom_cli.settings import Settings
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol.frames import Role
from tokenroom_protocol.weights import Weights

LEAST_MB_PER_S = 80
MOST_GROWTH_MB = 32
STREAM_TOKENS = 80


async def serve_box(description):
    """Run a box. The one with the file offers it, and the other fetches it on SIGUSR2."""
    settings, go = Settings.load(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, go.set)
    role = BoxRole(settings)
    serving = asyncio.create_task(role.run(WebSocketLink(settings, Role.BOXES)))
    await until(lambda: role.service.has_initial_cards)
    store = role.service._controller.weights
    if (settings.model_folder / "m.gguf").exists():
        weights = await store.describe("m.gguf", lambda *_: None)
        store.offer([weights])
        description.write_text(weights.model_dump_json())
    print("box_ready")
    await go.wait()
    await store.obtain(Weights.model_validate_json(description.read_text()), lambda *_: None)
    print("box_has_copied")
    await serving


def write_model(path, size):
    """Write a sound header and random bytes, and return their SHA-256."""
    digest = hashlib.sha256(write_gguf(path).read_bytes())
    with path.open("ab") as file:
        while (left := size - file.tell()) > 0:
            digest.update(block := os.urandom(min(left, 1 << 22)))
            file.write(block)
        os.fsync(file.fileno())  # or the copy would wait for the disk to take this file
    return digest.hexdigest()


def children_in(folder, **settings):
    relay, engine = free_ports(2)

    def child(name, command, ready, **environment):
        url, cache = f"ws://127.0.0.1:{relay}", str(folder / name)
        return ChildProcess(
            folder, name, command, ready, RVS_URL=url, TOKENROOM_CACHE=cache, **environment
        )

    def box(name):
        command = [sys.executable, "-m", "benchmarks.copying", "--box", folder / "weights.json"]
        engines = {"TOKENROOM_ENGINES": f"http://127.0.0.1:{engine}"} if name == "sender" else {}
        own = {"TOKENROOM_NODE": name, "TOKENROOM_BOX_PORT": "0", "TOKENROOM_LLAMA_RELEASES": "off"}
        return child(name, command, "box_ready", **own, **engines, **settings)

    children = [
        child("relay", [*TOKENROOM, "relay", "--port", relay], "relay_listening"),
        child("engine", [sys.executable, "-m", "benchmarks.scripted_engine", engine], "Running"),
        child("bridge", [*TOKENROOM, "bridge"], "relay_conn"),
        box("sender"),
        box("receiver"),
    ]
    return {child.name: child for child in children}, f"ws://127.0.0.1:{relay}"


async def token_gaps(client):
    """Stream one answer from the sender, and return the times between its tokens."""
    async with client.stream(f"x {STREAM_TOKENS}", model="m") as stream:
        times = [time.monotonic() async for _ in stream]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def is_serving(client):
    with contextlib.suppress(TokenroomError):
        return any(model.model == "m" and model.available for model in await client.models())


async def measure(children, client):
    """Return the copy's seconds, each process's CPU seconds and memory growth, and token gaps."""
    watched = {n: psutil.Process(children[n].process.pid) for n in ("sender", "relay", "receiver")}
    before = {n: (sum(p.cpu_times()[:2]), p.memory_info().rss) for n, p in watched.items()}
    peaks, gaps = dict.fromkeys(watched, 0), []

    async def keep_streaming():
        while True:
            gaps.extend(await token_gaps(client))

    streaming, started = asyncio.create_task(keep_streaming()), time.monotonic()
    children["receiver"].process.send_signal(signal.SIGUSR2)
    while "box_has_copied" not in (output := children["receiver"].output):
        assert children["receiver"].process.poll() is None, output
        peaks = {n: max(peaks[n], p.memory_info().rss) for n, p in watched.items()}
        await asyncio.sleep(0.05)
    seconds = time.monotonic() - started
    costs = {
        n: (sum(p.cpu_times()[:2]) - before[n][0], peaks[n] - before[n][1])
        for n, p in watched.items()
    }
    await until(lambda: gaps or streaming.done())
    if streaming.done():
        streaming.result()
    streaming.cancel()
    return seconds, costs, gaps


async def run(folder, size):
    sha256 = write_model(folder / "sender" / "models" / "m.gguf", size)
    children, url = children_in(folder)
    try:
        for child in children.values():
            child.start()
            await child.ready()
        async with AsyncClient(url, TOKEN) as client:
            await until(lambda: is_serving(client), 60)
            idle_gaps = await token_gaps(client)
            seconds, costs, gaps = await measure(children, client)
    finally:
        for child in children.values():
            child.stop()
    (copy,) = (folder / "receiver").glob("models/**/m.gguf")
    with copy.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == sha256
    return report(size, seconds, costs, idle_gaps, gaps)


def report(size, seconds, costs, idle_gaps, gaps):
    """Print the figures, and return whether they meet the targets."""
    speed = size / 1e6 / seconds
    print(f"{size / 1e9:g} GB in {seconds:.1f} s: {speed:.0f} MB/s (target {LEAST_MB_PER_S})")
    for name, (cpu_s, growth) in costs.items():
        print(f"{name:9} {cpu_s:5.1f} s of CPU, memory {growth / 1e6:+.0f} MB")
    for name, some in (("idle", idle_gaps), ("copying", gaps)):
        mean, longest = 1000 * statistics.mean(some), 1000 * max(some)
        print(f"{name:9} a token every {mean:.1f} ms, and the longest pause was {longest:.0f} ms")
    print(
        f"The stream took {statistics.mean(gaps) / statistics.mean(idle_gaps):.2f} times as long."
    )
    is_flat = all(growth < MOST_GROWTH_MB * 1e6 for _, growth in costs.values())
    return speed >= LEAST_MB_PER_S and is_flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--folder", help="Where the two files are written, and then deleted.")
    parser.add_argument("--box", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.box:
        uvloop.run(serve_box(options.box))
    with tempfile.TemporaryDirectory(prefix="tokenroom-copying-", dir=options.folder) as folder:
        sys.exit(0 if asyncio.run(run(Path(folder), int(options.gigabytes * 1e9))) else 1)


if __name__ == "__main__":
    main()
