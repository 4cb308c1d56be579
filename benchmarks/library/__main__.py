"""Measures loading on demand beside Ollama, and the planner's time. Exits with 1 on a miss.

docs/performance.md describes the method.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.compare.report import table
from benchmarks.library import planning, switching
from benchmarks.ollama import servers
from benchmarks.ollama.client import UnfairError

LIMIT_S = 1800


async def measure(folder, releases, rounds):
    """Return each row's pairs of seconds, and the most that their ratio may be."""
    cold, alternating = await switching.measure(folder, releases, rounds)
    return {
        "First token of a model on disk: tokenroom / Ollama": (cold, 1),
        "40 requests that alternate two models: tokenroom / Ollama": (alternating, 1),
        "A planning step: 200 boxes / 20 boxes": ([await planning.step_seconds(200, 20)], 20),
    }


def main():
    parser = argparse.ArgumentParser(prog="./scripts/bench library", description=__doc__)
    parser.add_argument("--engine", choices=["release", "conda-forge"], default="release")
    parser.add_argument("--rounds", type=int, choices=range(1, 11), default=3, help="default: 3")
    options = parser.parse_args()
    try:
        with servers.release_list(options.engine) as releases, tempfile.TemporaryDirectory() as tmp:
            work = measure(Path(tmp), releases, options.rounds)
            figures = asyncio.run(asyncio.wait_for(work, LIMIT_S))
    except UnfairError as error:
        sys.exit(f"The comparison is void: {error}.")
    rows = []
    for name, (pairs, most) in figures.items():
        times = " / ".join(f"{median(side) * 1000:,.1f}" for side in zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        verdict = "met" if median(ratios) <= most else "**missed**"
        rows.append([name, times, f"{median(ratios):.2f}", spread, f"≤ {most}", verdict])
    print(table(["", "ms", "Ratio", "Range", "Target", ""], rows))
    sys.exit(any(row[-1] != "met" for row in rows))


main()
