import asyncio
import contextlib
import signal
import socket

import pytest

from tests.support.waiting import PATIENCE_S, stop, until
from tokenroom_gateway.server import serve_http
from tokenroom_protocol.limits import Limits

STALL_S = 0.2
BODY = b"x" * 2**19


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


async def app(scope, receive, send):
    body = b"" if scope["path"] == "/empty" else BODY
    await send({"type": "http.response.start", "status": 200, "headers": []})
    is_stream = scope["path"] == "/stream"
    await send({"type": "http.response.body", "body": body, "more_body": is_stream})
    while is_stream and (await receive())["type"] != "http.disconnect":
        pass


@pytest.fixture
async def connect():
    """To a server with one place, and with buffers too small to hide a client that is stuck."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    limits = Limits(http_stall_s=STALL_S, http_connections=1)
    serving = asyncio.create_task(serve_http(app, listener, limits, asyncio.Event()))
    with contextlib.ExitStack() as clients:

        def connect(data):
            client = clients.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            client.connect(listener.getsockname())
            client.sendall(data)
            client.setblocking(False)
            return client

        yield connect
    await stop(serving)


async def read(client):
    return await asyncio.get_running_loop().sock_recv(client, 2**16)


@pytest.mark.parametrize("sent", [b"", b"GET / HT", get("/whole"), get("/stream")])
async def test_a_client_that_stops_sending_or_reading_gives_up_its_place(connect, caplog, sent):
    async def is_served():
        with connect(get("/empty")) as client:
            return b" 200 " in await read(client)

    stalled = connect(sent)
    if sent.endswith(b"\r\n"):
        assert b" 200 " in await read(stalled)
    await until(is_served)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_half_a_head_is_dropped_on_a_connection_that_was_used_before(connect):
    client, answer = connect(get("/empty")), b""
    while not answer.endswith(b"0\r\n\r\n"):
        answer += await read(client)
    client.sendall(b"GET / HT")
    assert await asyncio.wait_for(read(client), PATIENCE_S) == b""


async def test_the_process_keeps_its_own_signal_handlers():
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    listener, before = socket.create_server(("127.0.0.1", 0)), handlers()
    serving = asyncio.create_task(serve_http(app, listener, Limits(), asyncio.Event()))
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    writer.write(get("/empty"))
    assert b" 200 " in await reader.readline()
    assert handlers() == before
    writer.close()
    await stop(serving)


async def test_a_slow_reader_and_an_idle_connection_are_kept(connect):
    client, answer = connect(get("/whole")), b""
    while not answer.endswith(b"0\r\n\r\n"):
        await asyncio.sleep(STALL_S / 20)  # the slowness under test
        piece = await read(client)
        assert piece
        answer += piece
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read(client), 2 * STALL_S)
