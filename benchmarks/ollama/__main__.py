"""Measures `tokenroom up` beside Ollama on the starter model. Exits with 1 if a target is missed.

docs/performance.md describes the method.
"""

import argparse
import asyncio
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.ollama import report, servers, workloads
from benchmarks.ollama.client import MODEL, UnfairError
from tests.support import debian

ROUND_LIMIT_S = 600


async def measure(options, folder, model, releases):
    async with (
        servers.tokenroom(folder, {MODEL: model}, options.threads, releases) as ours,
        servers.ollama(folder, {MODEL: model}, options.threads) as theirs,
    ):
        comparison = workloads.Comparison([ours, theirs])
        await asyncio.wait_for(comparison.warm_up(), ROUND_LIMIT_S)
        for server in comparison.servers:
            say(f"{server.name} runs {shlex.join(server.engine_commands()[0])}")
        for number in range(options.rounds):
            say(f"Round {number + 1} of {options.rounds}")
            await asyncio.wait_for(comparison.run_round(number), ROUND_LIMIT_S)
    workloads.check(comparison.pairs)
    return comparison.pairs


def say(line):
    print(line, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(prog="./scripts/bench ollama", description=__doc__)
    parser.add_argument(
        "--engine",
        choices=["release", "conda-forge"],
        default="release",
        help="our llama-server: Debian's from a stand-in release list (default), or conda-forge's",
    )
    parser.add_argument("--threads", type=int, default=1, help="for each engine (default: 1)")
    rounds = range(1, workloads.MAX_ROUNDS + 1)
    parser.add_argument("--rounds", type=int, choices=rounds, default=4, help="default: 4")
    options = parser.parse_args()
    for name, value in os.environ.items():
        if name.startswith(("LLAMA_ARG_", "OLLAMA_")):
            say(f"Not the defaults: {name}={value} is set.")

    say("Fetching the model and the engines, unless they are cached")
    model = servers.starter_model()
    try:
        with (
            servers.release_list(options.engine) as releases,
            tempfile.TemporaryDirectory() as folder,
        ):
            pairs = asyncio.run(measure(options, Path(folder), model, releases))
    except UnfairError as error:
        sys.exit(f"The comparison is void: {error}.")
    except debian.UnavailableError as error:
        sys.exit(f"Debian's llama.cpp cannot be had: {error}. Try --engine conda-forge.")
    print(report.as_text(pairs))
    sys.exit(bool(report.missed(pairs)))


main()
