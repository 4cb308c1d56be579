"""Kills, freezes and restarts the parts of a cluster under load, and checks every answer.

It exits with 1 if an answer is lost, repeated or garbled. docs/failures.md describes the method.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.chaos import faults, report
from benchmarks.chaos.cluster import SLEEPY_MODEL, MixedCluster
from benchmarks.chaos.timeline import Timeline
from benchmarks.load import KINDS, WITH_LARGE_KINDS, Load
from benchmarks.process_cluster import ProcessCluster
from benchmarks.scripted_engine import TOKEN_S
from tests.support.waiting import stop, until

TOKENS = 16
LAN_CALLERS, MIXED_CALLERS = 8, 20
_ENVIRONMENT = {
    "TOKENROOM_LOG_FORMAT": "json",
    "TOKENROOM_LIMIT_FAILURE_LOGS_PER_MINUTE": "10000",
    "PYTHONDONTWRITEBYTECODE": "",  # or every restart would compile the sources again
}


async def inject(cluster, load, at_once, options, rng, timeline):
    """Inject one or two faults, and wait until the cluster has recovered."""
    # To time a fault, we also wait for the requests that begin while it lasts or ends.
    outlast = partial(faults.outlast_requests, load, 2 if options.lan else 1)
    victims = faults.choose_victims(cluster, at_once, rng)

    async def disturb(victim, how, after_s):
        await asyncio.sleep(after_s)
        timeline.note(f"{how} {victim.name}")
        await faults.disturb(victim, how, outlast, rng)

    # Some second faults come a moment later, in the midst of the recovery from the first.
    delays_s = [0, rng.choice([0, 0, rng.uniform(0, 0.5)])]
    affected = set(load.running)
    await asyncio.gather(*map(disturb, victims, (fault.how for fault in at_once), delays_s))
    await until(lambda: not affected & load.running, 90)
    await until(cluster.is_healthy, 90)
    if options.lan:
        await outlast()


async def run(cluster, plan, options, timeline):
    """Return the load, and each turn's faults with the longest pause and delay that they caused."""
    rng, pauses, stopping = random.Random(options.seed), [], False

    async def call():
        while not stopping:
            await load.send_one()

    async def call_now_and_then():
        """Ask the sleepy box while it is awake, falling asleep, or asleep."""
        waits = random.Random(options.seed)
        while not stopping:
            await asyncio.sleep(waits.uniform(1, 8))
            await load.chat_with(SLEEPY_MODEL)

    async with cluster.running(), aiohttp.ClientSession() as http:
        kinds, count = (KINDS, LAN_CALLERS) if options.lan else (WITH_LARGE_KINDS, MIXED_CALLERS)
        load = Load(cluster, http, TOKENS, kinds, on_wrong=timeline.note)
        callers = [asyncio.create_task(call()) for _ in range(count)]
        callers += [] if options.lan else [asyncio.create_task(call_now_and_then())]
        try:
            await until(lambda: load.done >= 4 * count, 90)  # the first ones import libraries
            for number, at_once in enumerate(plan, 1):
                gaps = load.longest_gap_s = {True: 0.0, False: 0.0}
                await asyncio.sleep(rng.uniform(0.1, 0.5))
                await inject(cluster, load, at_once, options, rng, timeline)
                pauses.append((at_once, gaps[True], gaps[False] - TOKENS * TOKEN_S))
                timeline.note(
                    f"recovered from fault {number}: a pause of {gaps[True]:.2f} s, "
                    f"{load.done} requests so far, {len(load.wrong)} wrong"
                )
            await until(lambda: load.done >= options.requests, 60 + options.requests / 5)
        except AssertionError as error:  # a wait has run out
            load.note_wrong(f"The cluster did not recover: {error}")
        finally:
            stopping = True
            await asyncio.wait(callers, timeout=90)
            await stop(*callers)
            timeline.note("stopping every part")
    for box in cluster.children["box"]:
        if not load.done_by_node[box.name]:
            load.note_wrong(f"{box.name} answered nothing, so the run does not cover it")
    return load, pauses


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=60, help="a double fault counts as one")
    parser.add_argument("--requests", type=int, default=2000, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--lan",
        action="store_true",
        help="time single faults, without shaped lines, large requests or unusual boxes",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        type=faults.parse,
        metavar="FAULT",
        help="repeat these faults, such as box:freeze, line:cut or box:kill+bridge:kill",
    )
    options = parser.parse_args()
    if options.lan and any(f.part == "line" for at_once in options.only or () for f in at_once):
        parser.error("--lan has no line to disturb")
    return options


def main():
    options = parse_options()
    if options.only:
        plan = itertools.cycle(options.only)
    elif options.lan:
        plan = faults.single_faults(faults.PROCESSES)
    else:
        plan = faults.mixed_faults(random.Random(options.seed))
    folder = Path(tempfile.mkdtemp(prefix="tokenroom-chaos-"))
    print(f"The logs are in {folder}", file=sys.stderr)
    cluster = (ProcessCluster if options.lan else MixedCluster)(folder, **_ENVIRONMENT)
    timeline, plan = Timeline(folder), itertools.islice(plan, options.faults)
    try:
        load, pauses = asyncio.run(run(cluster, plan, options, timeline))
    finally:
        timeline.write()
    print(report.pause_table(pauses, options.lan))
    doubles = sum(len(at_once) == 2 for at_once, *_ in pauses)
    print(f"{load.done} requests, {len(pauses)} faults ({doubles} double), ", end="")
    print(f"{len(load.wrong)} lost, repeated or garbled")
    print(", ".join(f"{kind}: {count}" for kind, count in load.done_by_kind.items()))
    if not options.lan:
        print(f"The sleepy box was woken {cluster.sleepy_box.output.count('box_awake')} times.")
    if load.wrong:
        print(*load.wrong[:20], f"{timeline.path} has the faults and all logs.", sep="\n")
    sys.exit(bool(load.wrong))


if __name__ == "__main__":
    main()
