"""A redundant cluster of separate processes on loopback, with scripted engines."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.ports import free_ports
from tests.support.waiting import until
from tokenroom import AsyncClient, TokenroomError

ROOT = Path(__file__).parents[1]
TOKEN = "benchmark-room"
TOKENROOM = [sys.executable, "-m", "tokenroom_cli"]


def nats_server():
    return shutil.which("nats-server", path=os.environ["PATH"] + ":/usr/sbin")


class Member:
    def __init__(self, folder, name, command, ready, **environment):
        self.name = name
        self._log = folder / f"{name}.log"
        self._command = list(map(str, command))
        self._ready = ready
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("RVS_", "TOKENROOM_"))
        }
        own = {"TOKENROOM_HOME": str(folder / name), "RVS_TOKEN": TOKEN, "PYTHONPATH": str(ROOT)}
        self._environment = inherited | own | {"PYTHONUNBUFFERED": "1"} | environment
        self.process = None

    def start(self):
        with self._log.open("ab") as log:
            self._from = log.tell()
            self.process = subprocess.Popen(
                self._command, env=self._environment, cwd=self._log.parent, stdout=log, stderr=log
            )

    @property
    def output(self):
        return self._log.read_bytes()[self._from :].decode(errors="replace")

    async def ready(self):
        await until(lambda: re.search(self._ready, self.output), 60)

    def connections(self):
        return psutil.Process(self.process.pid).net_connections()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class Yard:
    """Two NATS nodes, two relays, two bridges, some boxes with their engines, and a gateway."""

    def __init__(self, folder, boxes=3, **environment):
        nats, routes, relays, engines, (gateway,) = _deal(free_ports(7 + boxes), 2, 2, 2, boxes, 1)
        self.urls = [f"ws://127.0.0.1:{port}" for port in relays]
        self.gateway_url = f"http://127.0.0.1:{gateway}"
        nats_urls = [f"nats://127.0.0.1:{port}" for port in nats]

        def member(name, command, ready, turn=0):
            urls = ",".join(self.urls[turn % 2 :] + self.urls[: turn % 2])
            return Member(folder, name, command, ready, RVS_URL=urls, **environment)

        def nats_node(n):
            cluster = ["--cluster_name", "yard", "--cluster", f"nats://127.0.0.1:{routes[n]}"]
            other = ["--routes", f"nats://127.0.0.1:{routes[1 - n]}"]
            command = [nats_server(), "-a", "127.0.0.1", "-p", nats[n], *cluster, *other]
            return member(f"nats{n}", command, "Route connection created")

        def relay(n):
            joins = ["--nats", nats_urls[n], "--nats", nats_urls[1 - n]]
            command = [*TOKENROOM, "relay", "--port", relays[n], *joins]
            return member(f"relay{n}", command, "nats_connected")

        def box(n):
            engine = ["--engine", f"http://127.0.0.1:{engines[n]}"]
            command = [*TOKENROOM, "box", "--node", f"box{n}", "--port", 0, *engine]
            return member(f"box{n}", command, "card_ready", n)

        script = [sys.executable, "-m", "benchmarks.engine"]
        self.members = {
            "nats": [nats_node(n) for n in range(2)],
            "relay": [relay(n) for n in range(2)],
            "engine": [
                member(f"engine{n}", [*script, p], "Running") for n, p in enumerate(engines)
            ],
            "bridge": [
                member(f"bridge{n}", [*TOKENROOM, "bridge"], "relay_conn", n) for n in range(2)
            ],
            "box": [box(n) for n in range(boxes)],
            "gateway": [
                member("gateway", [*TOKENROOM, "gateway", "--port", gateway], "relay_conn", 1)
            ],
        }

    @contextlib.asynccontextmanager
    async def running(self):
        everyone = [member for group in self.members.values() for member in group]
        try:
            for member in everyone:
                member.start()
            for member in everyone:
                await member.ready()
            async with AsyncClient(self.urls, TOKEN) as self.client:
                await until(self.is_whole, 60)
                yield self
        finally:
            for member in everyone:
                member.stop()

    async def is_whole(self):
        with contextlib.suppress(TokenroomError):
            ready = sum(model.available for model in await self.client.models())
            return ready == len(self.members["box"]) and len(self.active_bridges()) == 1

    def in_use(self, part):
        """A fault in a spare would prove nothing."""
        if part == "bridge":
            return self.active_bridges()
        users = {
            "nats": self.members["relay"],
            "relay": self.members["bridge"] + self.members["box"],
        }
        if part not in users:
            return self.members[part]
        dialled = {c.raddr.port for user in users[part] for c in user.connections() if c.raddr}
        return [
            member
            for member in self.members[part]
            if dialled & {c.laddr.port for c in member.connections() if not c.raddr}
        ]

    def active_bridges(self):
        return [
            bridge
            for bridge in self.members["bridge"]
            if re.findall("bridge_(active|standby)", bridge.output)[-1:] == ["active"]
        ]


def _deal(items, *counts):
    return [items[sum(counts[:n]) : sum(counts[: n + 1])] for n in range(len(counts))]
