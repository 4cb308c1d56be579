"""Boxes with a scripted llama.cpp and a stand-in for NVML, and the operator of their library.

The scripted estimate is 600 MiB and 1 MiB for every 8 tokens of context, and 1,024 MiB stay free.
"""

import json

from tests.support import llama_server, nvml
from tests.support.gguf import write_gguf
from tests.support.waiting import stop, until
from tokenroom._library import LibraryEditor
from tokenroom._operator import connect_operator
from tokenroom_protocol.commands import Order

MIB = 1 << 20
ONE_MODEL, TWO_MODELS = 2400, 3400
"""Cards for this many models with a context of 4,096."""


class Home:
    def __init__(self, cluster, folder, monkeypatch):
        self.cluster, self.folder, self.monkeypatch = cluster, folder, monkeypatch
        self.nodes = set()

    async def box(self, node="b", *sizes, files=True):
        cards = [
            nvml.gpu(f"GPU-{n}", total=mib * MIB) for n, mib in enumerate(sizes or [ONE_MODEL])
        ]
        nvml.install(self.monkeypatch, cards)
        models = self.folder / node / "models"
        if files and not models.exists():
            for number, name in enumerate(["a", "b", "c", "faulty"]):
                write_gguf(models / f"{name}.gguf", block_count=number + 1)
            write_gguf(models / "e.gguf", "bert", pooling_type=1, context_length=512)
        program = llama_server.install(self.folder / node, nvml.listing(cards))
        self.nodes.add(node)
        return await self.cluster.own_box(node, model_dir=models, llama_server=program)

    async def kill(self, box):
        self.nodes.remove(box.box.node)
        await stop(box.task)

    async def editor(self):
        room = await self.cluster.exits.enter_async_context(
            connect_operator(self.cluster.settings())
        )

        async def everyone():
            boxes = await room.boxes()
            return self.nodes == {box.status.node for box in boxes} and boxes

        return LibraryEditor(room, await until(everyone))

    async def add(self, *models, source=None, ctx=4096, **policy):
        for model in models:
            order = Order(source=source or f"{model}.gguf", ctx=ctx)
            await (await self.editor()).add(model, order, lambda _: None, **policy)
            await self.state_is(model, "unloaded", "loaded", "loading", "unavailable")

    async def listed(self):
        return {info.model: info for info in await self.cluster.ask.models()}

    async def state_is(self, model, *states):
        async def matches():
            return (info := (await self.listed()).get(model)) and info.state in states

        await until(matches)

    async def launch_of(self, model):
        return json.loads((await self.cluster.ask.chat("launch", model=model)).content)
