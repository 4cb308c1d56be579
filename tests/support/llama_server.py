"""A scripted llama.cpp: llama-server and llama-fit-params.

The model's file name says how the server behaves, and so does the build's `fault`.
"""

import asyncio
import io
import itertools
import json
import os
import signal
import sys
import tarfile
from pathlib import Path

from tests.support.engine import ScriptedEngine

ROOT = Path(__file__).parents[2]
SERVER = """#!/bin/sh
case $1 in
--version) echo 'version: 0.7.0 (build {number}, commit 0)' >&2; exit;;
--help) echo '--spec-type none,draft-simple,ngram-simple'; exit;;
--list-devices) exec '{python}' -I -S '{root}/tests/support/llama_tools.py' list "$0.devices";;
esac
SCRIPTED_PROGRAM=$0 SCRIPTED_FAULT='{fault}' PYTHONPATH='{root}' \\
    exec '{python}' -m tests.support.llama_server "$@"
"""
FIT_PARAMS = f"""#!/bin/sh
exec '{sys.executable}' -I -S '{ROOT}/tests/support/llama_tools.py' fit "$@"
"""
CUDA_CRASH = """\
0.00.912.001 E ggml_cuda_compute_forward: RMS_NORM failed
0.00.912.002 E CUDA error: device kernel image is invalid
0.00.912.003 E   current device: 0, in function ggml_cuda_compute_forward
/src/ggml/src/ggml-cuda/ggml-cuda.cu:96: CUDA error
"""


def programs(devices="", fault="", number=11669):
    """`devices` are lines of the device list. With `fault`, the server dies at its first token."""
    server = SERVER.format(python=sys.executable, root=ROOT, fault=fault, number=number)
    return {
        "llama-server": server,
        "llama-fit-params": FIT_PARAMS,
        "llama-server.devices": devices,
    }


def install(folder, devices="", **behaviour):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in programs(devices, **behaviour).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder / "llama-server"


def install_as_conda(prefix, devices="", flavour="cpu_mkl", **behaviour):
    """As conda-forge's build lies in the cache."""
    install(prefix / "bin", devices, **behaviour)
    (prefix / "conda-meta").mkdir()
    (prefix / "conda-meta" / f"llama.cpp-9222-{flavour}_h0_0.json").touch()
    (prefix / ".complete").touch()


def archive(files, *members):
    """Packs texts by name as a release does. `members` are further entries, without content."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for member in members:
            tar.addfile(member)
        for name, text in files.items():
            member = tarfile.TarInfo(name if name.startswith("/") else f"llama-b/{name}")
            member.size, member.mode = len(text.encode()), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


class Engine(ScriptedEngine):
    """PAUSE lasts until a file `go` exists, and the prompt `launch` tells how it was started."""

    async def pause(self):
        Path("paused").touch()
        while not Path("go").exists():
            await asyncio.sleep(0.01)

    async def echo(self, body, response):
        if fault := os.environ["SCRIPTED_FAULT"]:
            if fault == "hang":
                await asyncio.Event().wait()
            if fault == "crash" or fault in " ".join(sys.argv):
                print(CUDA_CRASH, file=sys.stderr, flush=True)
                os._exit(134)
        if body["messages"][-1]["content"] == "launch":
            launch = {"flags": sys.argv[1:], "visible": os.environ.get("CUDA_VISIBLE_DEVICES")}
            launch["variables"] = {k: v for k, v in os.environ.items() if "LLAMA_ARG_" in k}
            launch["program"] = os.environ["SCRIPTED_PROGRAM"]
            launch |= {name: body.get(name) for name in ("temperature", "top_k")}
            body["messages"][-1]["content"] = json.dumps(launch | {"pid": os.getpid()})
        await super().echo(body, response)


async def main():
    flags = dict(itertools.pairwise(sys.argv[1:]))
    if "faulty" in flags["--model"]:
        sys.exit("error loading model: the tensors are in a muddle")
    if "heavy" in flags["--model"] and os.environ.get("LLAMA_ARG_LOAD_MODE") == "none":
        os.kill(os.getpid(), signal.SIGKILL)  # as at a container's memory limit
    engine = Engine(ctx=int(flags.get("--ctx-size", 8192)), slots=int(flags.get("--parallel", 4)))
    engine.port, engine.api_key = int(flags["--port"]), os.environ["LLAMA_API_KEY"]
    engine.embedding, engine.continues = "--embeddings" in sys.argv, ["content"]
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
