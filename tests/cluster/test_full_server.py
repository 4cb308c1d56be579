"""A gateway with more connections than it can take."""

import asyncio
from urllib.parse import urlsplit

import pytest

from tests.support.dialects import CHAT, DIALECTS, serve
from tests.support.waiting import until
from tokenroom_gateway import connections
from tokenroom_gateway.capacity import capacity_of
from tokenroom_protocol.limits import Limits

KEY = "a-key-of-some-length"


async def connect(cluster, data=b""):
    url = urlsplit(cluster.gateway_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    cluster.exits.callback(writer.close)
    writer.write(data)
    return reader


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/chat/comp", b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
async def test_idle_connections_do_not_keep_a_key_holder_out(cluster, caplog, monkeypatch, sent):
    monkeypatch.setattr(connections, "_GRACE_S", 0.2)
    cluster.limit(http_connections=30)
    http, engine = await serve(cluster, {"wrapper_api_key": KEY})
    http.headers["Authorization"] = f"Bearer {KEY}"
    running = await http.post(CHAT.path, json=CHAT.body("one PAUSE two", stream=True))
    for _ in range(200):
        await connect(cluster, sent)
    async with asyncio.timeout(cluster.limits.http_stall_s / 2):
        assert (await http.post(CHAT.path, json=CHAT.body("hi"))).status == 200
    engine.go.set()
    assert "two" in await running.text()
    # Those that have had an answer are closed with it, once the server is nearly full.
    assert caplog.text.count("idle_connections_closed") == (0 if sent.endswith(b"\n") else 1)


async def test_unused_connections_are_closed_before_a_clients_pool(cluster, monkeypatch):
    monkeypatch.setattr(connections, "_GRACE_S", 0.3)
    cluster.limit(http_connections=100)
    await serve(cluster)
    url = urlsplit(cluster.gateway_url)
    pooled, writer = await asyncio.open_connection(url.hostname, url.port)
    cluster.exits.callback(writer.close)

    async def is_healthy():
        writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return b" 200 " in await pooled.readuntil(b"}")

    assert await is_healthy()
    unused = [await connect(cluster) for _ in range(165)]
    assert (await unused[0].read()).startswith(b"HTTP/1.1 503")
    assert await is_healthy()


async def test_a_request_too_many_gets_503_in_its_dialect(cluster, caplog):
    cluster.limit(http_connections=2)
    http, engine = await serve(cluster)
    running = [await http.post(CHAT.path, json=CHAT.body("a PAUSE", True)) for _ in range(2)]
    for dialect in DIALECTS:
        refused = await http.post(dialect.path, json=dialect.body("long " * 100_000))
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert "limit http_connections: 2" in str((await refused.json())["error"])
    assert caplog.text.count("http_requests_refused") == 1
    engine.go.set()
    for response in running:
        await response.read()

    async def is_served():
        return (await http.post(CHAT.path, json=CHAT.body("hi"))).status == 200

    await until(is_served)


@pytest.mark.parametrize(
    ("files", "share", "requests"),
    [(None, 1, 4096), (65536, 0.1, 4096), (1024, 1, 832), (1024, 0.4, 314), (64, 0.1, 1)],
)
def test_the_open_file_limit_lowers_the_capacity(files, share, requests):
    capacity = capacity_of(Limits(), files, share)
    assert capacity.requests == requests < capacity.connections
    assert ("ulimit -n" in capacity.limit) == (requests < 4096)
