"""The real llama-server, its router and Ollama, run as another program's engines would be."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from tests.support.kinds import CTX
from tests.support.ports import free_port

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(self.url + path, data, timeout=60) as response:
            return json.load(response)

    @contextlib.contextmanager
    def running(self, command, ready_path, **environment):
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pid = process.pid
        try:
            self.wait_for(lambda: self.call(ready_path))
            yield self
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @staticmethod
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(OSError):
                if condition():
                    return
            assert time.monotonic() < deadline
            time.sleep(0.05)


class LlamaServer(Server):
    def serving(self, real):
        flags = ["-m", real.model, "-a", "m", "-c", CTX, "-t", 1, "--port", self.port]
        return self.running([real.llama_server, *flags], "/props")

    def resident(self):
        return {"m": CTX}

    def is_generating(self, model):
        return any(
            slot["is_processing"] for slot in self.call(f"/slots?model={model}&autoload=false")
        )


class Embedder(LlamaServer):
    """The starter model as an embedding model `e`, with mean pooling: 576 numbers a vector."""

    def serving(self, real):
        flags = ["-m", real.model, "-a", "e", "-c", CTX, "-t", 1, "--port", self.port]
        flags += ["--embeddings", "--pooling", "mean"]
        return self.running([real.llama_server, *flags], "/props")


class Thinker(LlamaServer):
    """The starter model under a template that thinks, on a server told to leave tags in."""

    def serving(self, real):
        flags = ["-m", real.model, "-a", "m", "-c", CTX, "-t", 1, "--port", self.port, "--jinja"]
        flags += ["--chat-template-file", Path(__file__).with_name("thinking.jinja")]
        return self.running([real.llama_server, *flags, "--reasoning-format", "none"], "/props")


class Router(LlamaServer):
    """Has the models `theirs`, `a`, `b` and `broken`, and holds two at once."""

    def serving(self, real, folder):
        for name in ("theirs", "a", "b"):
            (folder / f"{name}.gguf").symlink_to(real.model)
        (folder / "broken.gguf").write_text("not a model")
        flags = ["--models-dir", folder, "--models-max", 2, "-c", CTX, "-t", 1, "--port", self.port]
        return self.running([real.llama_server, *flags], "/props")

    def resident(self):
        entries = self.call("/models")["data"]
        return {e["id"]: CTX for e in entries if e["status"]["value"] in ("loaded", "sleeping")}

    def load(self, name):
        self.call("/models/load", {"model": name})
        self.wait_for(lambda: name in self.resident())

    def unload(self, name):
        self.call("/models/unload", {"model": name})
        self.wait_for(lambda: name not in self.resident())


class Ollama(Server):
    """Has the same models as the router, and `twin` with the weights of `theirs`."""

    @contextlib.contextmanager
    def serving(self, program, real, folder):
        environment = {"HOME": str(folder), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        environment["OLLAMA_MAX_LOADED_MODELS"] = "2"
        self._set_up = program, folder, environment
        weights = real.model.read_bytes()
        with self.running([program, "serve"], "/api/version", **environment):
            for name, mark in (
                ("theirs", "0"),
                ("twin", "0"),
                ("a", "1"),
                ("b", "2"),
                ("broken", "3"),
            ):
                # Ollama gives equal files one runner, so each gets a name of its own inside.
                own = weights.replace(b"SmolLM2-135M", f"SmolLM{mark}-135M".encode(), 1)
                if name == "broken":
                    own = own.replace(b"blk.0.attn_q.weight", b"blk.0.attn_X.weight", 1)
                self.create(name, own)
            yield self

    def create(self, name, weights):
        program, folder, environment = self._set_up
        (folder / "model.gguf").write_bytes(weights)
        (folder / "Modelfile").write_text("FROM ./model.gguf\nPARAMETER num_thread 1\n")
        create = [program, "create", name]
        subprocess.run(create, cwd=folder, env=environment, check=True, capture_output=True)

    def entries(self):
        return {e["name"].removesuffix(":latest"): e for e in self.call("/api/ps")["models"]}

    def resident(self):
        return {name: entry["context_length"] for name, entry in self.entries().items()}

    def load(self, name, ctx=CTX, keep_alive="1h"):
        self.call(
            "/api/chat", {"model": name, "keep_alive": keep_alive, "options": {"num_ctx": ctx}}
        )

    def unload(self, name):
        self.call("/api/chat", {"model": name, "keep_alive": 0})
        self.wait_for(lambda: name not in self.resident())

    def is_generating(self, _):
        """No route says so, but its runners use the CPU only then."""
        runners = psutil.Process(self.pid).children()
        return sum(runner.cpu_percent(0.3) for runner in runners) > 20
