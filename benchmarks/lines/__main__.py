"""Compares tokenroom with nginx over shaped home lines. Exits with 1 if a target is missed.

It needs Linux and root, because it makes network namespaces. docs/performance.md has the method.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.lines import report
from benchmarks.lines.shaper import LINES
from benchmarks.process_cluster import system_program
from tests.support.network import namespace

PARTS = ["conversation", "tokens", "picture", "soak"]
BUSY = "busy"
"""The LAN, with busy cores. Only the soak runs on it."""


@contextlib.contextmanager
def started(folder, name, arguments, cores=None):
    """Start the measurement of one line, in a pair of new namespaces."""
    ip = system_program("ip")
    folder.mkdir()
    with namespace(ip, f"{name}-home") as home, namespace(ip, f"{name}-hub") as hub:
        command = [ip, "netns", "exec", home, sys.executable, "-m", f"{__package__}.one_line"]
        command += ["--hub", hub, "--folder", folder]
        command += ["--busy", "lan"] if name == BUSY else [name]
        pin = cores and (lambda: os.sched_setaffinity(0, cores))
        with subprocess.Popen(
            [*command, *arguments], stdout=subprocess.PIPE, preexec_fn=pin
        ) as process:
            try:
                yield process
            finally:
                process.terminate()


def figures_of(name, process):
    if not (output := process.communicate()[0]):
        sys.exit(f"The measurement of the line {name} broke off.")
    print(f"{name}: {output.decode().strip()}", file=sys.stderr)
    return json.loads(output)


def measure_timings(folder, lines, parts):
    """Measure one line at a time. The targets for conversations and tokens are those of DSL."""
    timings = {}
    for name in lines:
        own = [part for part in parts if part == "picture" or name == "dsl"]
        if own and name != BUSY:
            with started(folder / name, name, own) as process:
                timings[name] = figures_of(name, process)
    return timings


def measure_soaks(folder, lines, minutes):
    """Run all lines at once. The busy one gets a core to itself, so that it slows no other."""
    *others, last = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in lines:
            cores = None if BUSY not in lines else [last] if name == BUSY else others
            soak = started(folder / f"{name}-soak", name, ["soak", f"--minutes={minutes}"], cores)
            processes[name] = stack.enter_context(soak)
        return {name: figures_of(name, process) for name, process in processes.items()}


def main():
    parser = argparse.ArgumentParser(prog="./scripts/bench lines", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--line", nargs="+", choices=[*LINES, BUSY], default=[*LINES, BUSY])
    parser.add_argument("--minutes", type=float, default=10, help="the length of the soak")
    options = parser.parse_args()
    if sys.platform != "linux" or os.geteuid() or not Path("/dev/net/tun").exists():
        sys.exit("This benchmark needs Linux with /dev/net/tun, and root. Run it with sudo.")
    if not (system_program("ip") and system_program("nginx")):
        sys.exit("ip or nginx is missing. On Debian, install iproute2 and nginx-light.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed
    folder = Path(tempfile.mkdtemp(prefix="tokenroom-lines-"))
    print(f"The logs are in {folder}", file=sys.stderr)
    lines = list(dict.fromkeys(options.line))
    timings = measure_timings(folder, lines, [part for part in options.only if part != "soak"])
    soaks = measure_soaks(folder, lines, options.minutes) if "soak" in options.only else {}
    if not timings and not soaks:
        parser.error(f"conversation and tokens run only on dsl, and {BUSY} runs only the soak")
    print(report.as_text(timings, soaks, options.minutes))
    sys.exit(not report.all_met(timings, soaks))


main()
