"""A cluster as people have it: with parts behind home lines, and a box that nobody has upgraded."""

import contextlib
import os
import sys
from pathlib import Path

import platformdirs

from benchmarks.chaos.line import ProxyLine
from benchmarks.process_cluster import ProcessCluster
from tests.support import versions
from tests.support.ports import free_ports

# Mbit/s up and down, and the round trip in seconds.
_LINES = {"box2": (1.5, 16, 0.08), "gateway": (10, 50, 0.04)}
_RELEASED_BOX = "box3"


class MixedCluster(ProcessCluster):
    """Any two faults leave one of the first three boxes. The released one can only chat."""

    def __init__(self, folder, **environment):
        if not versions.has_released_commit():
            sys.exit("The released commit is missing. Run `git fetch --unshallow`, or pass --lan.")
        cache = os.environ.get("TOKENROOM_CACHE") or platformdirs.user_cache_path("tokenroom")
        python = versions.install_release(Path(cache).absolute() / "tests")
        self._released_command = [python.with_name("tokenroom")]
        self._lines = {}
        super().__init__(folder, boxes=4, **environment)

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
        # Among this many free ports, enough are not meant for a part that has yet to start.
        taken = {*self.ports, *(port for line in self._lines.values() for port in line.ports)}
        own = [port for port in free_ports(len(taken) + len(relays)) if port not in taken]
        ports = dict(zip(own, relays, strict=False))
        self._lines[name] = ProxyLine(f"{name}'s line", ports, *_LINES[name])
        return list(ports)

    def command_for(self, box):
        return self._released_command if box == _RELEASED_BOX else super().command_for(box)

    def models_of(self, box):
        return ("m",) if box == _RELEASED_BOX else super().models_of(box)
