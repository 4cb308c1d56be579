"""Compares tokenroom with other proxies. Exits with 1 if a target is missed.

docs/performance.md describes the method.
"""

import argparse
import json
import resource
import sys
from pathlib import Path

import platformdirs
import uvloop

from benchmarks.compare import cost, kinds, latency, placement, report, scale

PARTS = ["latency", "cost", "kinds", "placement", "scale"]


async def measure(options):
    figures, seconds = {}, options.seconds

    def keep(part, name, row):
        figures.setdefault(part, {})[name] = row
        print(f"{name}: {json.dumps(row)}", file=sys.stderr)

    for run in range(latency.RUNS) if "latency" in options.only else ():
        keep("latency", f"Run {run + 1}", await latency.measure(options.peers, seconds))
    if "cost" in options.only:
        for name, row in (await cost.measure(options.peers, seconds)).items():
            keep("cost", name, row)
    if "kinds" in options.only:
        keep("kinds", "Added latency, ms", await kinds.measure(options.peers, 2 * seconds))
    for name, mix in placement.MIXES.items() if "placement" in options.only else ():
        keep("placement", name, await placement.measure(mix, options.peers, 4 * seconds))
    for name, crowd in scale.ROOMS.items() if "scale" in options.only else ():
        keep("scale", name, await scale.measure(*crowd, 2 * seconds))
    return figures


def main():
    parser = argparse.ArgumentParser(prog="./scripts/bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=10, help="scales every measurement")
    peers = platformdirs.user_cache_path("tokenroom") / "peers"
    parser.add_argument("--peers", type=Path, default=peers, help="where to install the proxies")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options = parser.parse_args()
    if options.plot and not {"cost", "placement"} <= set(options.only):
        parser.error("--plot needs the parts cost and placement")
    options.peers = options.peers.absolute()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10240), most_files))
    figures = uvloop.run(measure(options))
    print(report.as_text(figures))
    if options.plot:
        report.plot(figures, options.plot)
    sys.exit(any(ratio > most for _, ratio, most in report.targets(figures)))


main()
