"""A cluster as people have it: with home lines, a box that sleeps, and one that is not upgraded."""

import contextlib
import os
import sys
from pathlib import Path

import platformdirs

from benchmarks.chaos.line import ProxyLine
from benchmarks.process_cluster import ProcessCluster
from tests.support import loopback_lan, sleeping_machine, versions
from tests.support.ports import free_ports

# Mbit/s up and down, and the round trip in seconds.
_LINES = {"box2": (1.5, 16, 0.08), "gateway": (10, 50, 0.04)}
_RELEASED_BOX = "box3"
SLEEPY_MODEL = "s"
# These share the sleepy box's LAN. No two faults take all of them for long.
_ON_THE_LAN = {"bridge0": 2, "bridge1": 3, "box0": 4, "sleepy": 9}


class MixedCluster(ProcessCluster):
    """Any two faults leave one of the first three boxes. The released one can only chat."""

    def __init__(self, folder, **environment):
        if not versions.has_released_commit():
            sys.exit("The released commit is missing. Run `git fetch --unshallow`, or pass --lan.")
        cache = os.environ.get("TOKENROOM_CACHE") or platformdirs.user_cache_path("tokenroom")
        python = versions.install_release(Path(cache).absolute() / "tests")
        self._released_command = [python.with_name("tokenroom")]
        self._lines = {}
        self._lan_ports = free_ports(2)
        super().__init__(folder, boxes=4, **environment)
        self.sleepy_box, engine = self._sleepy_box_and_engine()
        self.children["sleepy"] = [engine, self.sleepy_box]

    def _sleepy_box_and_engine(self):
        (port,) = self._more_ports(1)
        script = [sys.executable, "-m", "benchmarks.scripted_engine", port, SLEEPY_MODEL]
        flags = ["--node", "sleepy", "--port", 0, "--engine", f"127.0.0.1:{port}"]
        mac = loopback_lan.card(_ON_THE_LAN["sleepy"]).mac
        freeze = sleeping_machine.command(mac, loopback_lan.BROADCAST, self._lan_ports[1])
        command = [*self.command_for("sleepy"), "box", *flags, "--sleep-after", 1]
        box = self.child("sleepy", command, "card_ready", TOKENROOM_SLEEP_COMMAND=freeze)
        return box, self.child("sleepy-engine", script, "Running")

    @property
    def new_boxes(self):
        return [box for box in super().new_boxes if box.name != _RELEASED_BOX]

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            for line in self._lines.values():
                await stack.enter_async_context(line.running())
            yield await stack.enter_async_context(super().running())

    def in_use(self, part):
        return list(self._lines.values()) if part == "line" else super().in_use(part)

    def relay_ports_for(self, name):
        relays = super().relay_ports_for(name)
        if name not in _LINES:
            return relays
        ports = dict(zip(self._more_ports(len(relays)), relays, strict=True))
        self._lines[name] = ProxyLine(f"{name}'s line", ports, *_LINES[name])
        return list(ports)

    def _more_ports(self, count):
        # Among this many free ports, enough are not meant for a part that has yet to start.
        taken = {*self.ports, *(port for line in self._lines.values() for port in line.ports)}
        return [port for port in free_ports(len(taken) + count) if port not in taken][:count]

    def command_for(self, name):
        if name in _ON_THE_LAN:
            return loopback_lan.command(_ON_THE_LAN[name], *self._lan_ports)
        return self._released_command if name == _RELEASED_BOX else super().command_for(name)

    def models_of(self, box):
        return ("m",) if box == _RELEASED_BOX else super().models_of(box)
