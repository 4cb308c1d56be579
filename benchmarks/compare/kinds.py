"""Measures the latency that tokenroom adds to a completion, beside that of a chat."""

import statistics
import time
from collections import defaultdict

from benchmarks.compare.client import SHORT_TOKENS, question
from benchmarks.compare.scripted_card import Spec
from benchmarks.compare.subjects import ALONE, all_running


async def measure(peers, seconds):
    """Return the added milliseconds by kind. The kinds alternate, request by request."""
    times = defaultdict(list)
    async with all_running([ALONE, "tokenroom"], Spec(), peers) as subjects:
        alone, ours = subjects.values()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for subject in (alone, ours):
                # Whichever follows the other subject finds the processes asleep, so both get to.
                kinds = {"chat": subject.client.ask, "completion": subject.client.complete}
                turn = len(times[subject is ours, "chat"]) % 2
                for kind in sorted(kinds, reverse=bool(turn)):
                    answer = await kinds[kind](question(), SHORT_TOKENS, stream=True)
                    times[subject is ours, kind].append(answer.seconds)
    return {
        kind: 1e3 * (statistics.median(times[True, kind]) - statistics.median(times[False, kind]))
        for kind in ("chat", "completion")
    }
