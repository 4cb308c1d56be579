import asyncio
import socket

import aiohttp

from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom_common.aliases import Aliases
from tokenroom_gateway.access import Access
from tokenroom_gateway.app import create_app
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.server import serve_http
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta


class EndlessAnswer:
    cancelled = False

    async def run(self, request, on_delta):
        self.on_delta = on_delta
        on_delta(Delta("one"))
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled = True


async def test_a_client_that_stops_reading_is_dropped_but_a_quiet_answer_is_not(tmp_path, caplog):
    backend, limits = EndlessAnswer(), Limits(http_quiet_s=0.3, http_stall_s=0.2)
    app = create_app(backend, Access(KeyStore(tmp_path)), Aliases(), limits, needs_model=False)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
    serving = asyncio.create_task(serve_http(app, listener, limits, asyncio.Event()))
    body = {"messages": user("hi"), "stream": True}
    async with aiohttp.ClientSession() as http, http.post(url, json=body) as response:
        _role, *events = [await response.content.readuntil(b"\n\n") for _ in range(5)]
        assert [b'"delta":{}' in event for event in events] == [False, True, True, True]
        assert not backend.cancelled
        backend.on_delta(Delta("x" * 2**25))  # more than the sockets' buffers hold
        await until(lambda: backend.cancelled)
    await stop(serving)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
