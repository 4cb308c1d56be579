"""What HTTP clients send beside the body: upgrades, origins and mistaken paths."""

import asyncio
import json
import re
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.dialects import CHAT, serve
from tokenroom import SetupError
from tokenroom_cli.roles.http import build_app

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
WEBSOCKET = "Upgrade: websocket\r\nConnection: keep-alive, upgrade\r\n"


async def answer_on(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head
    body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    return json.loads(body)["choices"][0]["message"]["content"]


async def test_an_offer_to_upgrade_is_ignored_and_the_connection_stays_usable(cluster, caplog):
    await serve(cluster)
    body = json.dumps(CHAT.body("hi"))
    framings = {
        f"Content-Length: {len(body)}\r\n": body,
        "Transfer-Encoding: chunked\r\n": f"{len(body):x}\r\n{body}\r\n0\r\n\r\n",
    }
    for url in map(urlsplit, (cluster.gateway_url, cluster.boxes[0].url)):
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        for offer in (H2C, "", WEBSOCKET):
            for framing, payload in framings.items():
                head = f"POST {CHAT.path} HTTP/1.1\r\nHost: localhost\r\n{offer}{framing}"
                writer.write(f"{head}\r\n{payload}".encode() * 2)
                assert [await answer_on(reader), await answer_on(reader)] == ["hi", "hi"]
                writer.write(f"{head}Expect: 100-continue\r\n\r\n".encode())
                assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
                writer.write(payload.encode())
                assert await answer_on(reader) == "hi"
        writer.close()
        await writer.wait_closed()
    assert "upgrade" not in caplog.text.lower()


async def test_the_guard_and_cors_agree_on_origins_with_wildcards(cluster):
    written = ["chrome-extension://*", "HTTP://localhost:*", "app://obsidian.md*", "a.test:443/"]
    http, _ = await serve(cluster, {"allowed_origins": written})
    allowed = [
        "chrome-extension://abc",
        "http://localhost:3",
        "app://obsidian.md",
        "https://a.test",
    ]
    for origin in [*allowed, "http://localhost.b.test", "null"]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        preflight = await http.options(CHAT.path, headers=headers)
        answer = await http.post(CHAT.path, json=CHAT.body("hi"), headers={"Origin": origin})
        assert answer.status == (200 if origin in allowed else 403)
        for response in (preflight, answer):
            granted = response.headers.get("Access-Control-Allow-Origin")
            assert granted == (origin if origin in allowed else None)


async def test_an_origin_that_cannot_work_stops_the_start(cluster):
    await cluster.relay()
    settings = cluster.settings(allowed_origins=["https://a.test/chat"])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(SetupError, match="has a path"),
    ):
        build_app(settings, None, listener, "gateway", needs_model=False)


async def test_only_a_mistaken_base_url_is_blamed(cluster):
    http, _ = await serve(cluster)

    async def message(path):
        answer = await http.post(path, json={})
        assert answer.status == 404
        error = (await answer.json())["error"]
        return error if isinstance(error, str) else error["message"]

    for path, meant in {
        "/chat/completions": CHAT.path,
        "/v1//chat/completions": CHAT.path,
        "/api/v1/chat/completions": CHAT.path,
        "/my/proxy/v1/chat/completions": CHAT.path,
        "/v1/chat/completions/chat/completions": CHAT.path,
        "/v1/v1/messages": "/v1/messages",
        "/v1/api/tags": "/api/tags",
        "/models/m": "/v1/models/m",
    }.items():
        assert f"there is {meant}. Check the base URL" in await message(path)
    for path in ("/v1/images/generations", "/v1/threads/t/messages", "/api/me", "/v1/chat", "/x"):
        words = await message(path)
        assert (f"POST {path} is not served" in words, "base URL" in words) == (True, False)


async def test_a_long_text_is_cut_for_an_embedding_only_on_request(cluster):
    http, _ = await serve(cluster)
    await cluster.box("e", models=["e"], embedding=True, ctx=16)
    await cluster.serving(1, "e")
    body = {"model": "e", "input": "word " * 20}
    for wish in ({"truncate": True}, {"truncate_prompt_tokens": -1}, {"truncate": "END"}):
        answer = await (await http.post("/v1/embeddings", json=body | wish)).json()
        assert 0 < answer["usage"]["prompt_tokens"] <= 16
    for path in ("/v1/embeddings", "/api/embed"):
        refused = await http.post(path, json=body | {"truncate": False})
        words = await refused.text()
        assert (refused.status, "`truncate`" in words, "messages" in words) == (400, True, False)
