"""An agent's tools over streamable HTTP, from the SDK's own server and from an older kind."""

import asyncio
import json
import socket

import pytest
import uvicorn
from aiohttp import web
from mcp.server import MCPServer

from tests.support.agents import ask, house, post, say, start
from tests.support.dialects import call
from tests.support.ports import free_port
from tests.support.waiting import until

PLAN = [say("", call(0, "lamp_on", room="den")), say("Done.")]


def servers(port, **fields):
    return {"lamps": {"url": f"http://127.0.0.1:{port}/mcp", "tools": ["lamp_on"], **fields}}


async def test_the_sdks_server_is_used_once_it_is_up_and_after_it_restarts(cluster):
    port, rooms = free_port(), []

    async def serve():
        tools = MCPServer("lamps")

        @tools.tool()
        def lamp_on(room: str) -> str:
            rooms.append(room)
            return f"{room} is lit"

        server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_config=None))
        task = asyncio.create_task(server.serve([socket.create_server(("127.0.0.1", port))]))

        async def end():
            server.should_exit = True
            await task

        cluster.exits.push_async_callback(end)
        await until(lambda: server.started)
        return end

    http, engine = await start(cluster, PLAN, house(servers(port)))
    assert "cannot be reached" in await (await post(http)).text()
    for _ in range(2):
        end = await serve()
        await ask(http)
        assert engine.results() == ["den is lit"]
        await end()
        assert await ask(http) == "Done."
        assert "cannot be reached" in engine.results()[0]
    assert rooms == ["den", "den"]


class SessionServer:
    """Speaks the MCP of 2025, in which a restarted server has forgotten its sessions."""

    def __init__(self):
        self.session, self.calls, self.headers = "first", 0, []
        self.text, self.as_events = "lit", False
        self.is_frozen = False

    async def start(self, cluster):
        app = web.Application()
        app.router.add_route("*", "/mcp", self.answer)
        await (
            runner := web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        ).setup()
        cluster.exits.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
        return port

    async def answer(self, request):
        if self.is_frozen or request.method == "DELETE":
            await asyncio.Future()
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        self.headers.append(request.headers.get("Authorization"))
        if message["method"] == "initialize":
            info = {"serverInfo": {"name": "lamps", "version": "1"}, "capabilities": {"tools": {}}}
            result = {"protocolVersion": "2025-06-18", **info}
        elif (session := request.headers.get("Mcp-Session-Id")) != self.session:
            return web.Response(status=404 if session else 400)
        elif message["method"] == "tools/list":
            result = {"tools": [{"name": "lamp_on", "inputSchema": {"type": "object"}}]}
        elif message["method"] == "tools/call":
            self.calls += 1
            result = {"content": [{"type": "text", "text": self.text}]}
        else:
            return web.Response(status=202)
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return web.Response(
            text=f"data: {body}\n\n" if self.as_events else body,
            content_type="text/event-stream" if self.as_events else "application/json",
            headers={"Mcp-Session-Id": self.session},
        )


async def test_a_lost_session_costs_no_call_and_only_the_servers_own_key_is_sent(cluster):
    server = SessionServer()
    config = servers(await server.start(cluster), headers={"Authorization": "Bearer its-own"})
    http, engine = await start(cluster, PLAN, house(config), settings={"wrapper_api_key": "ours"})
    for session in ("first", "second"):
        server.session = session
        await ask(http, key="ours")
        assert engine.results() == ["lit"]
    assert (server.calls, set(server.headers)) == (2, {"Bearer its-own"})


@pytest.mark.parametrize("as_events", [False, True])
async def test_an_answer_past_the_limit_is_not_read(cluster, as_events):
    cluster.limit(tool_message_bytes=10_000)
    server = SessionServer()
    server.text, server.as_events = "x" * 1_000_000, as_events
    http, engine = await start(cluster, PLAN, house(servers(await server.start(cluster))))
    await ask(http)
    assert engine.results()[0].startswith("Error: ")
    assert "xxx" not in engine.results()[0]
    server.text = "lit"
    await ask(http)
    assert (engine.results(), server.calls) == (["lit"], 2)


async def test_a_server_that_froze_is_connected_again(cluster):
    cluster.limit(tool_call_s=1, tool_start_s=1)
    server = SessionServer()
    http, engine = await start(cluster, PLAN, house(servers(await server.start(cluster))))
    await ask(http)
    server.is_frozen = True
    await ask(http)
    assert "tool_call_s" in engine.results()[0]
    server.is_frozen, server.session = False, "second"

    async def works():
        return await ask(http) and engine.results() == ["lit"]

    await until(works)
