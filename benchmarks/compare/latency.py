"""Measures the latency that tokenroom adds to a lone request, beside LiteLLM's, in several runs."""

import random
import statistics
import time
from collections import defaultdict

from benchmarks.compare.client import SHORT_TOKENS, keep_asking, question
from benchmarks.compare.scripted_card import Spec
from benchmarks.compare.subjects import ALONE, all_running

SUBJECTS = [ALONE, "LiteLLM", "tokenroom"]
RUNS = 5
IN_TURNS, BY_REQUEST = "in turns", "request by request"
TURN_S = 0.25


async def alternate(subjects, seconds, turn_s):
    """Return the median milliseconds that each subject adds to those of the engine alone.

    The subjects take turns, so all meet the same drift in the CPU's speed. A turn lasts `turn_s`,
    and has at least one request. With 0, each request finds the CPU's caches filled by another
    subject. A proxy may go on working after its answer, so the order changes from round to round.
    """
    times, end = defaultdict(list), time.monotonic() + seconds
    order, mixer = list(subjects), random.Random(0)
    while not times or time.monotonic() < end:
        mixer.shuffle(order)
        for name in order:
            times[name] += await _take_turn(subjects[name].client, turn_s)
    medians = {name: 1e3 * statistics.median(times[name]) for name in subjects}
    return {name: ms - medians[ALONE] for name, ms in medians.items() if name != ALONE}


async def _take_turn(client, turn_s):
    times, end = [], time.monotonic() + turn_s
    while not times or time.monotonic() < end:
        times.append((await client.ask(question(), SHORT_TOKENS)).seconds)
    return times


async def measure(peers, seconds):
    """Return one run's added milliseconds by method and subject. It starts its own processes."""
    async with all_running(SUBJECTS, Spec(), peers) as subjects:
        for subject in subjects.values():
            await keep_asking(subject.client, 8, seconds / 10)
        return {
            IN_TURNS: await alternate(subjects, seconds, TURN_S),
            BY_REQUEST: await alternate(subjects, seconds / 2, 0),
        }
