"""Checks that no role leaks memory, tasks or file descriptors as the requests grow tenfold.

python -m benchmarks.leaks [--requests 1000]
"""

import argparse
import asyncio
import re
import signal
import sys
import tempfile
from pathlib import Path

import aiohttp
import psutil

from benchmarks.load import Load
from benchmarks.process_cluster import ProcessCluster
from tests.support.waiting import until

WORKERS = 16
MAX_GROWTH = 1.05
# These caches fill in the first round, so that their growth is not taken for a leak.
SMALL_CACHES = {
    "TOKENROOM_LIMIT_RESUME_BYTES": "500000",
    "TOKENROOM_LIMIT_LINE_CACHE_BYTES": "200000",
}


async def measure(child):
    before = child.output.count("tasks=")
    child.process.send_signal(signal.SIGUSR1)
    await until(lambda: child.output.count("tasks=") > before)
    process = psutil.Process(child.process.pid)
    tasks = int(re.findall(r"tasks=(\d+)", child.output)[-1])
    return process.memory_info().rss, tasks, process.num_fds()


async def run(folder, requests):
    async with ProcessCluster(folder, boxes=2, **SMALL_CACHES).running() as cluster:
        roles = [
            m for role in ("relay", "bridge", "box", "gateway") for m in cluster.children[role]
        ]
        rounds = []
        for count in (requests, 9 * requests):
            async with aiohttp.ClientSession() as http:
                load = Load(cluster, http, tokens=2)

                async def work(load=load, count=count):
                    for _ in range(count // WORKERS):
                        await load.send_one()

                await asyncio.gather(*(work() for _ in range(WORKERS)))
            assert not load.wrong, load.wrong[:5]
            await asyncio.sleep(1)  # for the connections to close
            rounds.append([await measure(child) for child in roles])
    return zip(roles, *rounds, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    flat = True
    with tempfile.TemporaryDirectory() as folder:
        for child, first, last in asyncio.run(run(Path(folder), parser.parse_args().requests)):
            growth = last[0] / first[0]
            counts = f"tasks {first[1]} to {last[1]}, descriptors {first[2]} to {last[2]}"
            print(f"{child.name:8} memory {first[0] / 1e6:.0f} MB x {growth:.3f}, {counts}")
            # A health check may be under way at either moment.
            flat &= growth <= MAX_GROWTH and last[1] <= first[1] + 2 and last[2] <= first[2] + 2
    sys.exit(not flat)


if __name__ == "__main__":
    main()
