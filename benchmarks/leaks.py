"""Memory, tasks and file descriptors of every role after some requests and after ten times as many.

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
from benchmarks.process_cluster import Yard
from tests.support.waiting import until

WORKERS = 16
MOST_GROWTH = 1.05


async def measure(member):
    before = member.output.count("tasks=")
    member.process.send_signal(signal.SIGUSR1)
    await until(lambda: member.output.count("tasks=") > before)
    process = psutil.Process(member.process.pid)
    tasks = int(re.findall(r"tasks=(\d+)", member.output)[-1])
    return process.memory_info().rss, tasks, process.num_fds()


async def run(folder, requests):
    # Small enough to fill in the first round, so that a filling cache is not taken for a leak.
    async with Yard(folder, boxes=2, TOKENROOM_LIMIT_RESUME_BYTES="500000").running() as yard:
        roles = [m for role in ("relay", "bridge", "box", "gateway") for m in yard.members[role]]
        rounds = []
        for count in (requests, 9 * requests):
            async with aiohttp.ClientSession() as http:
                load = Load(yard, http, tokens=2)

                async def work(load=load, count=count):
                    for _ in range(count // WORKERS):
                        await load.one()

                await asyncio.gather(*(work() for _ in range(WORKERS)))
            assert not load.wrong, load.wrong[:5]
            await asyncio.sleep(1)  # for the connections to close
            rounds.append([await measure(member) for member in roles])
    return zip(roles, *rounds, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    flat = True
    with tempfile.TemporaryDirectory() as folder:
        for member, first, last in asyncio.run(run(Path(folder), parser.parse_args().requests)):
            growth = last[0] / first[0]
            counts = f"tasks {first[1]} to {last[1]}, descriptors {first[2]} to {last[2]}"
            print(f"{member.name:8} memory {first[0] / 1e6:.0f} MB x {growth:.3f}, {counts}")
            # A health check may be under way at either moment.
            flat &= growth <= MOST_GROWTH and last[1] <= first[1] + 2 and last[2] <= first[2] + 2
    sys.exit(not flat)


if __name__ == "__main__":
    main()
