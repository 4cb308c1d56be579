"""Runs a redundant cluster as separate processes on loopback, with scripted engines."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.scripted_engine import MODELS
from tests.support.ports import free_ports
from tests.support.waiting import until
from tokenroom import AsyncClient, TokenroomError

ROOT = Path(__file__).parents[1]
TOKEN = "benchmark-room"
TOKENROOM = [sys.executable, "-m", "tokenroom_cli"]


def system_program(name):
    return shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")


def nats_server():
    return system_program("nats-server")


class ChildProcess:
    """A program with its own home folder and log. It is ready once the log matches `ready`."""

    def __init__(self, folder, name, command, ready, **environment):
        self.name = name
        self._log = folder / f"{name}.log"
        self._command = list(map(str, command))
        self._ready = ready
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("RVS_", "TOKENROOM_"))
        }
        own = {"TOKENROOM_HOME": str(folder / name), "RVS_TOKEN": TOKEN, "PYTHONPATH": str(ROOT)}
        own["TOKENROOM_FIND_MODELS"] = "off"
        self._environment = inherited | own | {"PYTHONUNBUFFERED": "1"} | environment
        self.process = None

    def start(self):
        with self._log.open("ab") as log:
            self._from = log.tell()
            self.process = subprocess.Popen(
                self._command, env=self._environment, cwd=self._log.parent, stdout=log, stderr=log
            )

    def run(self, command, timeout_s):
        """Run another command with this program's settings, and return when it has succeeded."""
        options = {"env": self._environment, "cwd": self._log.parent, "timeout": timeout_s}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr

    @property
    def output(self):
        return self._log.read_bytes()[self._from :].decode(errors="replace")

    async def ready(self, seconds=180):
        deadline = time.monotonic() + seconds
        while not re.search(self._ready, self.output):
            assert self.process.poll() is None, f"{self.name} has ended: {self.output}"
            assert time.monotonic() < deadline, f"{self.name} is not ready: {self.output}"
            await asyncio.sleep(0.02)

    def connections(self):
        return psutil.Process(self.process.pid).net_connections()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class ProcessCluster:
    """Two NATS nodes, two relays, two bridges, some boxes with their engines, and a gateway."""

    def __init__(self, folder, boxes=3, **environment):
        self.ports = free_ports(7 + boxes)
        self._folder, self._environment = folder, environment
        nats, routes, relays, engines, (gateway,) = _split(self.ports, 2, 2, 2, boxes, 1)
        self._relay_ports = relays
        self.urls = [f"ws://127.0.0.1:{port}" for port in relays]
        self.gateway_url = f"http://127.0.0.1:{gateway}"
        nats_urls = [f"nats://127.0.0.1:{port}" for port in nats]

        child = self.child

        def nats_node(n):
            cluster = ["--cluster_name", "benchmark", "--cluster", f"nats://127.0.0.1:{routes[n]}"]
            other = ["--routes", f"nats://127.0.0.1:{routes[1 - n]}"]
            command = [nats_server(), "-a", "127.0.0.1", "-p", nats[n], *cluster, *other]
            return child(f"nats{n}", command, "Route connection created")

        def relay(n):
            joins = ["--nats", nats_urls[n], "--nats", nats_urls[1 - n]]
            command = [*TOKENROOM, "relay", "--port", relays[n], *joins]
            return child(f"relay{n}", command, "nats_connected")

        def box(n):
            flags = ["--node", f"box{n}", "--port", 0, "--engine", f"http://127.0.0.1:{engines[n]}"]
            return child(f"box{n}", [*self.command_for(f"box{n}"), "box", *flags], "card_ready", n)

        def engine(n):
            script = [sys.executable, "-m", "benchmarks.scripted_engine"]
            return child(f"engine{n}", [*script, engines[n], *self.models_of(f"box{n}")], "Running")

        self.children = {
            "nats": [nats_node(n) for n in range(2)],
            "relay": [relay(n) for n in range(2)],
            "engine": [engine(n) for n in range(boxes)],
            "bridge": [
                child(f"bridge{n}", [*self.command_for(f"bridge{n}"), "bridge"], "relay_conn", n)
                for n in range(2)
            ],
            "box": [box(n) for n in range(boxes)],
            "gateway": [
                child("gateway", [*TOKENROOM, "gateway", "--port", gateway], "relay_conn", 1)
            ],
        }

    def child(self, name, command, ready, turn=0, **environment):
        """Return a part that dials both relays. `turn` says which of them first."""
        ports = self.relay_ports_for(name)
        urls = ",".join(f"ws://127.0.0.1:{ports[(turn + n) % 2]}" for n in range(2))
        environment |= self._environment
        return ChildProcess(self._folder, name, command, ready, RVS_URL=urls, **environment)

    @property
    def new_boxes(self):
        """The boxes that run this checkout."""
        return self.children["box"]

    def relay_ports_for(self, name):
        """Return the ports at which this part dials the two relays."""
        return self._relay_ports

    def command_for(self, name):
        return TOKENROOM

    def models_of(self, box):
        return MODELS

    @contextlib.asynccontextmanager
    async def running(self):
        children = [child for group in self.children.values() for child in group]
        try:
            for child in children:
                child.start()
            for child in children:
                await child.ready()
            async with AsyncClient(self.urls, TOKEN) as self.client:
                await until(self.is_healthy, 60)
                yield self
        finally:
            for child in children:
                child.stop()

    async def is_healthy(self):
        await asyncio.sleep(0.05)  # asking without a pause would slow the recovery
        with contextlib.suppress(TokenroomError):
            ready = sum(m.available for m in await self.client.models() if m.model in MODELS)
            overview = await self.client._room().overview()
            # A bridge that knows of no standby refuses requests while it stops, and rightly so.
            has_spare = overview.standbys == 1 and len(self.active_bridges()) == 1
            cards = sum(len(self.models_of(box.name)) for box in self.children["box"])
            return ready == cards and has_spare

    def in_use(self, part):
        """Return the part's processes that carry traffic. A fault in a spare proves nothing."""
        if part == "bridge":
            return self.active_bridges()
        users = {
            "nats": self.children["relay"],
            "relay": self.children["bridge"] + self.children["box"],
        }
        if part not in users:
            return self.children[part]
        dialled = {c.raddr.port for user in users[part] for c in user.connections() if c.raddr}
        return [
            child
            for child in self.children[part]
            if dialled & {c.laddr.port for c in child.connections() if not c.raddr}
        ]

    def active_bridges(self):
        return [
            bridge
            for bridge in self.children["bridge"]
            if re.findall("bridge_(active|standby)", bridge.output)[-1:] == ["active"]
        ]


def _split(items, *counts):
    return [items[sum(counts[:n]) : sum(counts[: n + 1])] for n in range(len(counts))]
