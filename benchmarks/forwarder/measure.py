"""Runs the measurements from inside the member's namespace, and prints them.

python -m benchmarks.forwarder.measure FOLDER SERVER_NAMESPACE HUB_NAMESPACE PART ...
"""

import sys
from pathlib import Path

from benchmarks.compare.report import table
from benchmarks.forwarder.parts import PARTS
from benchmarks.forwarder.site import Site
from tokenroom_cli.roles.event_loop import run_until_stopped


async def measure(rows, folder, server, hub, *parts):
    for part in parts:
        print(f"Measuring: {part}", file=sys.stderr)
        (own := Path(folder, part)).mkdir()
        async with Site(own, server, hub) as site:
            rows[part] = await PARTS[part](site)


def main():
    by_part = {}
    run_until_stopped(measure(by_part, *sys.argv[1:]))
    if len(by_part) < len(sys.argv[4:]):
        sys.exit("The measurement was stopped.")
    rows = [row for part in by_part.values() for row in part]
    print(table(["", "Measured", "Target", ""], [row.cells for row in rows]))
    sys.exit(not all(row.is_met for row in rows))


if __name__ == "__main__":
    main()
