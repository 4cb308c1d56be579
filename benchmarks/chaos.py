"""Kills, freezes and restarts each part of a cluster under load, and checks every answer.

python -m benchmarks.chaos [--faults 60] [--requests 2000] [--seed 1]
"""

import argparse
import asyncio
import itertools
import random
import signal
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.load import Load
from benchmarks.process_cluster import ProcessCluster
from benchmarks.scripted_engine import TOKEN_S
from tests.support.waiting import until

PARTS = ["box", "engine", "bridge", "relay", "nats"]
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "restart": signal.SIGTERM}
WORKERS, TOKENS = 8, 16


async def inject_fault(cluster, load, child, how):
    """Inject one fault. A killed or frozen part stays down until the affected requests end."""

    async def outlast_requests():
        for _ in range(2):
            affected = set(load.running)
            await until(lambda affected=affected: not affected & load.running)

    child.process.send_signal(SIGNALS[how])
    if how != "restart":
        await outlast_requests()
    if how == "freeze":
        child.process.send_signal(signal.SIGCONT)
    else:
        await until(lambda: child.process.poll() is not None)
        child.start()
        await child.ready()
    await outlast_requests()
    await until(cluster.is_healthy, 60)
    await outlast_requests()


async def run(folder, plan, requests, seed):
    """Return the load, and for each kind of fault the longest pauses with and without a stream."""
    rng, stalls, stopping = random.Random(seed), {}, False

    async def work():
        while not stopping:
            await load.send_one()

    async with ProcessCluster(folder).running() as cluster, aiohttp.ClientSession() as http:
        load = Load(cluster, http, TOKENS)
        workers = [asyncio.create_task(work()) for _ in range(WORKERS)]
        try:
            for part, how in plan:
                child = rng.choice(cluster.in_use(part))
                load.longest_gap_s = {True: 0.0, False: 0.0}
                await asyncio.sleep(rng.uniform(0.1, 0.5))
                await inject_fault(cluster, load, child, how)
                gaps = load.longest_gap_s
                stalls.setdefault((part, how), []).append((gaps[True], gaps[False]))
                print(
                    f"{how} {child.name}: {gaps[True]:.2f} s, {len(load.wrong)} wrong",
                    file=sys.stderr,
                )
            await until(lambda: load.done >= requests, 600)
        finally:
            stopping = True
            await asyncio.wait(workers, timeout=40)
        load.wrong += [f"r{number} never ended" for number in load.running]
    return load, stalls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    # Five faults cover every part, and fifteen cover every signal for every part.
    plan = [(PARTS[n % len(PARTS)], list(SIGNALS)[n % len(SIGNALS)]) for n in range(options.faults)]
    random.Random(options.seed).shuffle(plan)
    folder = Path(tempfile.mkdtemp(prefix="tokenroom-chaos-"))
    print(f"The logs are in {folder}", file=sys.stderr)
    load, stalls = asyncio.run(run(folder, plan, options.requests, options.seed))
    print("| Part | Fault | Times | Pause in a stream | Delay, not streamed | Target |")
    print("|---|---|---|---|---|---|")
    for part, how in (kind for kind in itertools.product(PARTS, SIGNALS) if kind in stalls):
        streamed, whole = map(max, zip(*stalls[part, how], strict=True))
        target = 0.5 if (part, how) == ("box", "kill") else 6
        figures = f"{streamed:.2f} s | {whole - TOKENS * TOKEN_S:.2f} s | {target} s"
        print(f"| {part} | {how} | {len(stalls[part, how])} | {figures} |")
    print(f"{load.done} requests, {len(plan)} faults, {len(load.wrong)} lost, repeated or garbled")
    print(", ".join(f"{kind}: {count}" for kind, count in load.done_by_kind.items()))
    print(*load.wrong[:20], sep="\n")
    sys.exit(bool(load.wrong))


if __name__ == "__main__":
    main()
