"""Starts the subjects of the comparison: proxies with default settings, before scripted cards."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp
import psutil

from benchmarks.compare.client import CheckingClient
from benchmarks.process_cluster import TOKENROOM, ChildProcess
from tests.support.ports import free_ports
from tests.support.proxies import LITELLM_OFFLINE, peer_environment
from tests.support.waiting import until

ALONE = "engine alone"

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t; client_body_buffer_size 1m;
  upstream cards {{ least_conn; {servers} keepalive 64; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://cards; proxy_http_version 1.1; proxy_buffering off;
      proxy_set_header Connection "";
    }}
  }}
}}
"""


@dataclass
class Subject:
    client: CheckingClient
    children: list[ChildProcess]

    def cpu_s(self):
        """Return the CPU time of each process, by its name."""
        return {child.name: cpu_s(child) for child in self.children}

    def memory_mb(self):
        return (
            sum(p.memory_info().rss for child in self.children for p in _process_tree(child)) / 1e6
        )


def cpu_s(child):
    return sum(sum(process.cpu_times()[:2]) for process in _process_tree(child))


def _process_tree(child):
    process = psutil.Process(child.process.pid)
    return [process, *process.children(recursive=True)]


@contextlib.contextmanager
def started(children):
    try:
        for child in children:
            child.start()
        yield
    finally:
        for child in children:
            if child.process is not None and child.process.poll() is None:
                for descendant in _process_tree(child)[1:]:
                    descendant.kill()
            child.stop()


@contextlib.asynccontextmanager
async def running(name, specs, peers):
    port, *card_ports = free_ports(1 + len(specs))
    urls, key = [f"http://127.0.0.1:{p}" for p in card_ports], f"sk-{secrets.token_hex(16)}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        layout = json.dumps(dict(zip(card_ports, map(asdict, specs), strict=True)))
        cards = ChildProcess(
            folder, "cards", [sys.executable, "-m", f"{__package__}.scripted_card", layout], "Run"
        )
        children = _child_processes(name, folder, port, urls, key, peers)
        with started([cards]):
            await cards.ready()
            with started(children):
                url = urls[0] if name == ALONE else f"http://127.0.0.1:{port}"
                async with CheckingClient(url, key) as client:
                    await until(lambda: _serves(name, client, len(specs)), 180)
                    yield Subject(client, children)


@contextlib.asynccontextmanager
async def all_running(names, spec, peers):
    async with contextlib.AsyncExitStack() as stack:
        yield {n: await stack.enter_async_context(running(n, [spec], peers)) for n in names}


async def _serves(name, client, cards):
    with contextlib.suppress(aiohttp.ClientError, LookupError):
        if name == "sglang-router":
            workers = (await client.get("/workers"))["workers"]
            return sum(worker["is_healthy"] for worker in workers) == cards
        return (await client.get("/v1/models"))["data"][0].get("available", cards) == cards


def _child_processes(name, folder, port, urls, key, peers):
    match name:
        case "engine alone":
            return []
        case "nginx":
            servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
            (folder / "nginx.conf").write_text(NGINX.format(servers=servers, port=port))
            program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
            if program is None:
                sys.exit("nginx is missing. On Debian, install nginx-light.")
            return [ChildProcess(folder, name, [program, "-p", folder, "-c", "nginx.conf"], "")]
        case "sglang-router":
            command = [peer_environment(peers, "sglang") / "python", "-m"]
            command += ["sglang_router.launch_router", "--policy", "cache_aware"]
            command += ["--host", "127.0.0.1", "--port", port, "--log-level", "warn"]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", *free_ports(1)]
            return [ChildProcess(folder, name, [*command, "--worker-urls", *urls], "")]
        case "LiteLLM":
            cards = [{"model": "openai/m", "api_base": f"{u}/v1", "api_key": "none"} for u in urls]
            models = [{"model_name": "m", "litellm_params": card} for card in cards]
            (folder / "litellm.yaml").write_text(json.dumps({"model_list": models}))
            command = [peer_environment(peers, "litellm") / "litellm", "--config", "litellm.yaml"]
            command += ["--host", "127.0.0.1", "--port", port]
            offline = LITELLM_OFFLINE | {"LITELLM_MASTER_KEY": key}
            return [ChildProcess(folder, name, command, "", **offline)]
    return _tokenroom(name, folder, port, urls)


def _tokenroom(name, folder, port, urls):
    relay_port, box_port = free_ports(2)
    engines = [word for url in urls for word in ("--engine", url)]
    roles = {
        "relay": ["--port", relay_port],
        "bridge": ["--policy", name] if name == "earliest-finish" else [],
        "box": ["--port", box_port, *engines],
        "gateway": ["--port", port],
    }
    if name == "tokenroom up":
        roles = {
            "up": ["--port", port, "--relay-port", relay_port, "--box-port", box_port, *engines]
        }
    room = {"RVS_URL": f"ws://127.0.0.1:{relay_port}"}
    return [
        ChildProcess(folder, role, [*TOKENROOM, role, *flags], "", **room)
        for role, flags in roles.items()
    ]
