"""Plans the faults, and carries them out."""

import asyncio
import itertools
import signal
from typing import NamedTuple

from benchmarks.load import PATIENCE_S
from benchmarks.process_cluster import TOKENROOM
from tests.support.waiting import until

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "restart": signal.SIGTERM}
PROCESSES = ["box", "engine", "bridge", "relay", "nats"]
WAYS = dict.fromkeys(PROCESSES, tuple(SIGNALS)) | {"line": ("stall", "cut")}
WAYS["box"] += ("pause",)
# Of bridges, relays and NATS nodes there are two, and one of each must remain.
_PAIRS = [*itertools.combinations(WAYS, 2), ("box", "box"), ("engine", "engine"), ("line", "line")]
_LINE_DOWN_S = {"stall": (1, 4), "cut": (0, 2)}


class Fault(NamedTuple):
    part: str
    how: str


def parse(text):
    """Read one fault such as `box:freeze`, or two at once such as `box:kill+bridge:kill`."""
    faults = tuple(Fault(*word.partition(":")[::2]) for word in text.split("+"))
    parts = tuple(fault.part for fault in faults)
    is_known = all(fault.how in WAYS.get(fault.part, ()) for fault in faults)
    if not is_known or not (len(parts) == 1 or parts in _PAIRS or parts[::-1] in _PAIRS):
        raise ValueError(text)
    return faults


def single_faults(parts):
    """Yield faults without end. Each round covers every part, and four cover every fault."""
    for turn in itertools.count():
        for n, part in enumerate(parts, turn):
            yield (Fault(part, WAYS[part][n % len(WAYS[part])]),)


def double_faults(rng):
    """Yield pairs of faults without end. Each round covers every pair of parts."""
    yield Fault("box", "kill"), Fault("bridge", "kill")  # which lose the most at once
    while True:
        for pair in rng.sample(_PAIRS, len(_PAIRS)):
            yield tuple(Fault(part, rng.choice(WAYS[part])) for part in rng.sample(pair, 2))


def mixed_faults(rng):
    """Yield a double fault and two single ones in turn."""
    singles = single_faults(["line", *PROCESSES])
    for double in double_faults(rng):
        yield from (double, next(singles), next(singles))


def choose_victims(cluster, faults, rng):
    victims = []
    for fault in faults:
        able = cluster.new_boxes if fault.how == "pause" else cluster.in_use(fault.part)
        victims.append(rng.choice([victim for victim in able if victim not in victims]))
    return victims


async def outlast_requests(load, rounds):
    """Wait until the running requests have ended, and in each further round, their successors."""
    for _ in range(rounds):
        affected = set(load.running)
        await until(lambda affected=affected: not affected & load.running, PATIENCE_S + 10)


async def disturb(victim, how, while_down, rng):
    """Carry out one fault and undo it. A killed or frozen process waits for `while_down`."""
    if how in _LINE_DOWN_S:
        getattr(victim, how)()
        await asyncio.sleep(rng.uniform(*_LINE_DOWN_S[how]))
        victim.mend()
        return
    if how == "pause":
        await asyncio.to_thread(victim.run, [*TOKENROOM, "pause"], 90)
        await while_down()
        await asyncio.to_thread(victim.run, [*TOKENROOM, "resume"], 90)
        return
    victim.process.send_signal(SIGNALS[how])
    if how != "restart":
        await while_down()
    if how == "freeze":
        victim.process.send_signal(signal.SIGCONT)
    else:
        await until(lambda: victim.process.poll() is not None, 90)
        victim.start()
        await victim.ready()
