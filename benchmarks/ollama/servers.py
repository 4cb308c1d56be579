"""Starts `tokenroom up` and Ollama on loopback, with the same model, threads, context and slots."""

import contextlib
import os
import subprocess
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.compare.subjects import cpu_s, started
from benchmarks.ollama.client import MODEL
from benchmarks.ollama.workloads import USERS
from benchmarks.process_cluster import TOKENROOM, ChildProcess
from tests.support.ports import free_port, free_ports
from tests.support.waiting import until

CONTEXT = 4096
"""The context size of each request. It is Ollama's default."""
START_S = 600


@dataclass(frozen=True)
class Server:
    name: str
    http: aiohttp.ClientSession
    child: ChildProcess

    def cpu_s(self):
        """Return the CPU time of the server and its engine together."""
        return cpu_s(self.child)

    def engine_command(self):
        children = psutil.Process(self.child.process.pid).children()
        return next(child.cmdline() for child in children if "--model" in child.cmdline())


@contextlib.asynccontextmanager
async def tokenroom(folder, model, threads, releases):
    """Run `tokenroom up` with an empty cache, so that it fetches its engine from `releases`."""
    port, relay_port, box_port = free_ports(3)
    command = [*TOKENROOM, "up", "--model", f"{MODEL}={model}", "--threads", threads]
    command += ["--ctx", CONTEXT, "--slots", USERS]
    command += ["--port", port, "--relay-port", relay_port, "--box-port", box_port]
    settings = {"TOKENROOM_CACHE": str(folder / "cache"), "TOKENROOM_LLAMA_RELEASES": releases}
    child = ChildProcess(folder, "tokenroom", command, "", **settings)
    async with _running(child, port, "tokenroom is ready") as server:
        yield server


@contextlib.asynccontextmanager
async def ollama(folder, model, threads, program):
    port = free_port()
    settings = {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "ollama-models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": str(USERS),
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    # Ollama penalises repeats by default and llama-server does not, so greedy answers would differ.
    parameters = {"num_thread": threads, "num_ctx": CONTEXT, "repeat_penalty": 1}
    lines = [f"FROM {model}", *(f"PARAMETER {name} {value}" for name, value in parameters.items())]
    (folder / "Modelfile").write_text("\n".join(lines))
    child = ChildProcess(folder, "Ollama", [program, "serve"], "", **settings)
    async with _running(child, port, "Listening on") as server:
        _create_model(program, folder, settings)
        yield server


def _create_model(program, folder, settings):
    command, environment = [program, "create", MODEL], os.environ | settings
    subprocess.run(
        command, cwd=folder, env=environment, check=True, capture_output=True, timeout=START_S
    )


@contextlib.asynccontextmanager
async def _running(child, port, ready):
    with started([child]):
        await until(lambda: ready in child.output or child.process.poll() is not None, START_S)
        if ready not in child.output:
            raise SystemExit(f"{child.name} did not start:\n{child.output}")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            yield Server(child.name, http, child)
