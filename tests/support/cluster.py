"""Roles in this process, joined by real sockets, with scripted engines."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import aiohttp

from tests.support.engine import ScriptedEngine
from tests.support.line import Line
from tests.support.peers import Program, plain_relay
from tests.support.waiting import stop, until
from tokenroom import AsyncClient, Limits, UnreachableError
from tokenroom._operator import connect_operator
from tokenroom._room_backend import RoomBackend
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_boxagent.serving.run import Run
from tokenroom_bridge.service import BridgeService
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.box import BoxRole
from tokenroom_cli.roles.gateway import GatewayRole
from tokenroom_cli.settings import Settings
from tokenroom_common.link import WebSocketLink
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.frames import Role
from tokenroom_relay.rooms import Rooms
from tokenroom_relay.service import RelayService

TOKEN = "the-room-token"
QUICK = {"heartbeat_s": 0.05, "box_silence_s": 1, "box_grace_s": 1, "legacy_poll_s": 0.1}
QUICK["bridge_silence_s"] = 1
QUICK["box_suspect_s"] = 60  # on a busy machine, jobs must not move before `box_silence_s`


async def run_on(box, work, dispatch=None):
    """Gives work straight to a box, past the room."""
    return await BoxBackend(box).execute(Run(work, box, dispatch))


@dataclass
class RunningBox:
    box: Box
    engine: ScriptedEngine
    task: asyncio.Task
    url: str
    line: Line
    role: BoxRole

    @property
    def weights(self):
        return self.role.service._controller.weights

    async def kill(self):
        """Vanishes without a last word."""
        self.line.accepting = False
        self.line.cut()
        await stop(self.task)


class Cluster:
    def __init__(self, home):
        self.home = home
        self.limits = Limits(**QUICK)
        self.port = 0
        self.exits = contextlib.AsyncExitStack()

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    def limit(self, **changes):
        """Applies to the roles started from now on."""
        self.limits = Limits(**self.limits.model_dump() | changes)

    def settings(self, **changes):
        values = {"home": self.home, "cache": self.home / "cache", "limits": self.limits}
        values |= {"rvs_url": [self.url], "rvs_token": [TOKEN], "box_port": 0, "gateway_port": 0}
        values |= {"llama_releases": "off", "find_models": False}
        return Settings(**values | changes)

    def run(self, work):
        task = asyncio.create_task(work)
        self.exits.push_async_callback(stop, task)
        return task

    async def start(self, boxes=1, plain=False, **engine_options):
        """A relay, a bridge, some boxes with the model `m`, and a client."""
        await self.relay(plain=plain)
        await self.bridge()
        self.boxes, self.ask = [], await self.client()
        await self.serving(0)
        for n in range(boxes):  # one by one, because ties go to the box that joined first
            self.boxes.append(await self.box(f"b{n}", **engine_options))
            await self.serving(n + 1)
        return self

    async def serving(self, count, model="m"):
        async def matches():
            with contextlib.suppress(UnreachableError):
                return (
                    sum(m.available for m in await self.ask.models() if m.model == model) == count
                )

        await until(matches)

    async def relay(self, plain=False, tokens=(TOKEN,)):
        listener = ports.bind("127.0.0.1", self.port, "relay", "")
        self.port = listener.getsockname()[1]
        self.rooms = Rooms(tokens, self.limits)
        work = plain_relay(listener) if plain else RelayService(self.rooms, listener).run()
        self.relay_task = self.run(work)
        await asyncio.sleep(0)

    async def bridge(self, **changes):
        link = WebSocketLink(settings := self.settings(**changes), Role.BRIDGES)
        self.bridge_task = self.run(BridgeService(link, self.limits, settings.home).run())
        return self.bridge_task

    async def engine(self, kind=ScriptedEngine, **options):
        engine = await kind(**options).start()
        self.exits.push_async_callback(engine.stop)
        return engine

    async def line(self, bytes_per_s=None):
        line = await Line(self.port, bytes_per_s).start()
        self.exits.push_async_callback(line.stop)
        return line

    async def box(self, node, engine=None, settings=None, **engine_options):
        engine = engine or await self.engine(**engine_options)
        line = await self.line()
        changes = {"node": node, "engines": [engine.url], "rvs_url": [line.url]}
        settings = self.settings(**changes | (settings or {}))
        role = BoxRole(settings)
        task = self.run(role.run(WebSocketLink(settings, Role.BOXES)))
        return RunningBox(role.service.box, engine, task, role.url, line, role)

    async def own_box(self, node="b", **changes):
        """A box with the given settings and no scripted engine, which obeys `order`."""
        if OperatorKey.load(self.home) is None:
            OperatorKey.make().save(self.home)
        settings = self.settings(node=node, **changes)
        role = BoxRole(settings)
        task = self.run(role.run(WebSocketLink(settings, Role.BOXES)))
        await until(lambda: role.service.has_initial_cards or task.done())
        return RunningBox(role.service.box, None, task, role.url, None, role)

    async def operator(self, node="b"):
        room = await self.exits.enter_async_context(connect_operator(self.settings()))

        async def found():
            return [box for box in await room.boxes() if box.status.node == node]

        return room, (await until(found))[0]

    async def order(self, kind, node="b", on_progress=lambda _: None, **fields):
        room, box = await self.operator(node)
        kind = {"unload": CommandType.UNLOAD, "remove": CommandType.REMOVE}.get(
            kind, CommandType.LOAD
        )
        return (await room.command(box, kind, Order(**fields), on_progress, lambda _: None)).message

    async def fit(self, node="b", **fields):
        """What `fit` says, by card."""
        room, box = await self.operator(node)
        order, ignore = Order(fit=True, **fields), lambda _: None
        outcome = await room.command(box, CommandType.LOAD, order, ignore, ignore)
        return {fit.gpu: fit for fit in outcome.fits}

    async def launch_of(self, model):
        """How the scripted llama-server of a model was started."""
        await self.serving(1, model)
        return json.loads((await self.ask.chat("launch", model=model)).content)

    async def gateway(self, **changes):
        settings = self.settings(**changes)
        role = GatewayRole(settings)
        room = RoomBackend(WebSocketLink(settings, Role.CLIENTS), self.limits)
        self.gateway_task = self.run(role.run(room))
        await room.tried.wait()
        self.gateway_url, self.gateway_role = role.url, role
        return await self.http(role.url)

    async def http(self, url):
        session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))
        return await self.exits.enter_async_context(session)

    async def client(self, url=None):
        client = AsyncClient(url or self.url, TOKEN, limits=self.limits)
        return await self.exits.enter_async_context(client)

    async def program(self, query="", token=TOKEN, kind=Program, **options):
        program = await kind.connect(f"{self.url}/?token={token}{query}", **options)
        self.exits.push_async_callback(program.close)
        return program
