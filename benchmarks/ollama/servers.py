"""Starts `tokenroom up` and Ollama on loopback, with the same model, threads, context and slots."""

import contextlib
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.compare.subjects import cpu_s, started
from benchmarks.ollama.client import UnfairError
from benchmarks.ollama.workloads import USERS
from benchmarks.process_cluster import TOKENROOM, ChildProcess
from tests.conftest import CACHE, from_conda_forge
from tests.support import debian
from tests.support.ports import free_port, free_ports
from tests.support.releases import Releases
from tests.support.waiting import until
from tokenroom_boxagent.builds.build import TESTED_TAG
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.model_folders import ModelFolders

CONTEXT = 4096
"""The context size of each request. It is Ollama's default."""
START_S = 600
OLLAMA = "ollama 0.24.* cpu*"


@dataclass(frozen=True)
class Server:
    name: str
    http: aiohttp.ClientSession
    child: ChildProcess

    def cpu_s(self):
        """Return the CPU time of the server and its engine together."""
        return cpu_s(self.child)

    def engine_commands(self):
        commands = []
        for child in psutil.Process(self.child.process.pid).children():
            with contextlib.suppress(psutil.Error):
                commands.append(child.cmdline())
        return [command for command in commands if "--model" in command]


def starter_model():
    folders = ModelFolders(CACHE / "models")
    return sources.obtain(sources.STARTER_SOURCE, folders, lambda *_: None).parts[0]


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


@contextlib.asynccontextmanager
async def tokenroom(folder, pins, threads, releases, **settings):
    """Run `tokenroom up` with an empty cache, so that it fetches its engine from `releases`."""
    port, relay_port, box_port = free_ports(3)
    command = [*TOKENROOM, "up", *(f"--model={name}={path}" for name, path in pins.items())]
    command += ["--threads", threads, "--ctx", CONTEXT, "--slots", USERS]
    command += ["--port", port, "--relay-port", relay_port, "--box-port", box_port]
    settings |= {"TOKENROOM_CACHE": str(folder / "cache"), "TOKENROOM_LLAMA_RELEASES": releases}
    child = ChildProcess(folder, "tokenroom", command, "", **settings)
    async with _running(child, port, "tokenroom is ready") as server:
        yield server


@contextlib.asynccontextmanager
async def ollama(folder, models, threads, **settings):
    port, program = free_port(), from_conda_forge("ollama", OLLAMA)
    settings |= {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "ollama-models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": str(USERS),
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    # Ollama penalises repeats by default and llama-server does not, so greedy answers would differ.
    parameters = {"num_thread": threads, "num_ctx": CONTEXT, "repeat_penalty": 1}
    lines = [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    child = ChildProcess(folder, "Ollama", [program, "serve"], "", **settings)
    async with _running(child, port, "Listening on") as server:
        for name, path in models.items():
            (folder / "Modelfile").write_text("\n".join([f"FROM {path}", *lines]))
            child.run([program, "create", name], START_S)
        yield server


@contextlib.asynccontextmanager
async def _running(child, port, ready):
    with started([child]):
        await until(lambda: ready in child.output or child.process.poll() is not None, START_S)
        if ready not in child.output:
            raise SystemExit(f"{child.name} did not start:\n{child.output}")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            yield Server(child.name, http, child)
