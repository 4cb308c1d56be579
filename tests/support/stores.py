"""Boxes that hold and copy weights, and files for them."""

import random
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster import RunningBox
from tests.support.gguf import write_gguf
from tests.support.waiting import until
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.system.threads import run_in_thread


def quiet(*_):
    pass


def write_model(path, size=300_000, seed=0):
    """A sound header, then random bytes."""
    header = write_gguf(path).read_bytes()
    path.write_bytes(header + random.Random(seed).randbytes(size - len(header)))
    return path


@dataclass
class Holder:
    running: RunningBox
    models: Path

    @property
    def store(self):
        return self.running.weights

    async def share(self, *names):
        """Describes some sources, and makes them its library."""
        library = [await self.store.describe(name, quiet) for name in names]
        self.store.offer(library)
        return library

    async def files(self, source):
        return await run_in_thread(sources.obtain, source, self.store._folders, quiet)

    async def contents(self, weights, progress=quiet):
        files = await self.files(await self.store.obtain(weights, progress))
        return [path.read_bytes() for path in files.paths]

    @property
    def partial_bytes(self):
        return sum(path.stat().st_size for path in self.models.rglob(".*.part"))

    @property
    def whole_files(self):
        return sorted(path.name for path in self.models.rglob("[!.]*.gguf"))


async def stored_on(cluster, node):
    """What a box lists as removable, once it lists anything."""

    async def stored():
        return (await cluster.operator(node))[1].status.detail.stored

    return await until(stored)


async def holder(cluster, node, bytes_per_s=None, **settings):
    """A box with a home, a model folder and a line of its own."""
    models, line = cluster.home.parent / node / "models", await cluster.line(bytes_per_s)
    models.mkdir(parents=True, exist_ok=True)
    running = await cluster.own_box(node, **{"model_dir": models, "rvs_url": [line.url]} | settings)
    running.line = line
    await until(lambda: running.weights._exchange.is_up)
    return Holder(running, models)
