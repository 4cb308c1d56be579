"""A scripted llama-server program. The model's file name says how it behaves."""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

from tests.support.engine import ScriptedEngine

PROGRAM = f"""#!/bin/sh
if [ "$1" = --list-devices ]; then cat "$0.devices"; exit; fi
PYTHONPATH='{Path(__file__).parents[2]}' exec '{sys.executable}' -m tests.support.llama_server "$@"
"""


def install(folder, devices=""):
    (folder / "llama-server").write_text(PROGRAM)
    (folder / "llama-server").chmod(0o755)
    (folder / "llama-server.devices").write_text(f"Available devices:\n{devices}")
    return folder / "llama-server"


class Engine(ScriptedEngine):
    """PAUSE lasts until a file `go` exists, and the prompt `launch` tells how it was started."""

    async def pause(self):
        Path("paused").touch()
        while not Path("go").exists():
            await asyncio.sleep(0.01)

    async def echo(self, body, response):
        if body["messages"][-1]["content"] == "launch":
            launch = {"flags": sys.argv[1:], "visible": os.environ["CUDA_VISIBLE_DEVICES"]}
            launch |= {name: body.get(name) for name in ("temperature", "top_k")}
            body["messages"][-1]["content"] = json.dumps(launch | {"pid": os.getpid()})
        await super().echo(body, response)


async def main():
    flags = dict(itertools.pairwise(sys.argv[1:]))
    if "faulty" in flags["--model"]:
        sys.exit("error loading model: the tensors are in a muddle")
    engine = Engine(ctx=int(flags.get("--ctx-size", 8192)), slots=int(flags.get("--parallel", 4)))
    engine.port, engine.api_key = int(flags["--port"]), os.environ["LLAMA_API_KEY"]
    engine.embedding = "--embeddings" in sys.argv
    await engine.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
