"""A box without a relay, to which a test puts chats directly."""

from pathlib import Path

from tests.support.kinds import SCRIPTED
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.real_engines import LlamaServer
from tests.support.waiting import until
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.count import CountRequest


def request(messages="x", **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    return ChatRequest.from_payload({"messages": messages, **fields})


def refusal(message, status=400):
    return status, {"error": {"message": message}}


class Asked:
    def __init__(self, backend, engine):
        self.backend, self.box, self.engine = backend, backend.box, engine

    @classmethod
    async def on(cls, cluster, kind=None, options=None, engine=None, **fields):
        """On a scripted engine of some kind, or on a given one."""
        cluster.port = cluster.port or free_port()
        engine = engine or await cluster.engine(*[SCRIPTED[kind]] if kind else [], **fields)
        address = engine.url + getattr(engine, "options", "")
        settings = {"engines": [address], "model_options": {"m": options or {}}}
        backend = (await cluster.own_box(f"b{engine.port}", **settings)).role.service.backend
        await until(lambda: backend.box.cards and backend.box.cards[0].warm)
        return cls(backend, engine)

    async def chat(self, *messages, **fields):
        return await self.backend.run(request(*messages, **fields))

    async def count(self, *messages, **fields):
        result = await self.backend.run(CountRequest(chat=request(*messages, **fields)))
        return result.usage.prompt_tokens, result.estimated

    async def sent(self, *messages, **fields):
        await self.chat(*messages, **fields)
        return self.engine.requests[-1]


class TemplateServer(LlamaServer):
    """The starter model under one of the templates in tests/engines."""

    def serving(self, real, template):
        flags = ["-m", real.model, "-a", "m", "-c", 2048, "-t", 1, "-np", 1, "--port", self.port]
        path = Path(__file__).parents[1] / "engines" / f"{template}.jinja"
        return self.running([real.llama_server, *flags, "--chat-template-file", path], "/props")
