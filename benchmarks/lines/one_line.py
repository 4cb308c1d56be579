"""Measures one line from inside the home's namespace, and prints the figures as JSON."""

import argparse
import asyncio
import contextlib
import json
import signal
import warnings
from pathlib import Path

from benchmarks.lines import soak, workloads
from benchmarks.lines.site import Site
from benchmarks.lines.texts import Texts


async def measure(options):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    texts, figures = Texts(), {}
    async with Site(options.folder, options.line, options.hub).running() as site:
        for part in options.parts:
            if part == "soak":
                with soak.busy_cores() if options.busy else contextlib.nullcontext():
                    figures |= await soak.soak(site, texts, options.minutes)
            else:
                figures |= await getattr(workloads, part)(site, texts)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("line")
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--hub", required=True, help="the hub's namespace")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--busy", action="store_true")
    warnings.simplefilter("ignore", ResourceWarning)  # aiohttp's advice about large bodies
    with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        print(json.dumps(asyncio.run(measure(parser.parse_args()))))


if __name__ == "__main__":
    main()
