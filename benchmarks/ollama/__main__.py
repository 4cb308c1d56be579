"""Measures `tokenroom up` beside Ollama on the starter model. Exits with 1 if a target is missed.

docs/performance.md describes the method.
"""

import argparse
import asyncio
import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.ollama import report, servers, workloads
from benchmarks.ollama.client import UnfairError
from tests.conftest import CACHE, from_conda_forge
from tests.support import debian
from tests.support.releases import Releases
from tokenroom_boxagent.builds.build import TESTED_TAG
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.model_folders import ModelFolders

OLLAMA = "ollama 0.24.* cpu*"
ROUND_LIMIT_S = 600


@contextlib.contextmanager
def release_list(engine):
    """Yield the value of TOKENROOM_LLAMA_RELEASES that makes a box fetch the chosen engine."""
    if engine == "conda-forge":
        yield "off"
        return
    archive = debian.archive(CACHE, TESTED_TAG)
    with Releases() as releases:
        releases.add(TESTED_TAG, {archive.name: archive})
        yield releases.url
        if not releases.downloads:
            raise UnfairError("the box did not fetch its engine from the release list")


async def measure(options, folder, model, ollama_program, releases):
    async with (
        servers.tokenroom(folder, model, options.threads, releases) as ours,
        servers.ollama(folder, model, options.threads, ollama_program) as theirs,
    ):
        comparison = workloads.Comparison([ours, theirs])
        await asyncio.wait_for(comparison.warm_up(), ROUND_LIMIT_S)
        for server in comparison.servers:
            say(f"{server.name} runs {shlex.join(server.engine_command())}")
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
    model = sources.obtain(
        sources.STARTER_SOURCE, ModelFolders(CACHE / "models"), lambda *_: None
    ).parts[0]
    ollama_program = from_conda_forge("ollama", OLLAMA)
    try:
        with release_list(options.engine) as releases, tempfile.TemporaryDirectory() as folder:
            pairs = asyncio.run(measure(options, Path(folder), model, ollama_program, releases))
    except UnfairError as error:
        sys.exit(f"The comparison is void: {error}.")
    except debian.UnavailableError as error:
        sys.exit(f"Debian's llama.cpp cannot be had: {error}. Try --engine conda-forge.")
    print(report.as_text(pairs))
    sys.exit(bool(report.missed(pairs)))


main()
