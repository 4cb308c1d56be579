"""A real nginx with the configuration that the docs point to."""

import asyncio
import contextlib
import socket
import ssl
import subprocess
import time
from pathlib import Path

import aiohttp
import trustme

from tests.support.cluster import TOKEN, free_port
from tests.support.dialects import CHAT, DIALECTS, events_of, serve
from tests.support.waiting import stop, until

CONFIG = Path(__file__).parents[2] / "deploy" / "nginx.conf"
READ_TIMEOUT_S = 1.5


@contextlib.contextmanager
def running(program, folder, replacements):
    site = CONFIG.read_text()
    for old, new in replacements.items():
        assert old in site
        site = site.replace(old, new)
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log error.log info; events {}\n"
        f"http {{ {''.join(f'{name}_temp_path temp;' for name in temporary)}\n{site}\n}}"
    )
    process = subprocess.Popen([program, "-p", folder, "-e", "error.log", "-c", "nginx.conf"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_streams_outlast_its_read_timeout_and_the_token_is_in_no_log(
    cluster, tmp_path, program_on_path
):
    cluster.limit(http_quiet_s=0.1)
    _, engine = await serve(cluster, {"wrapper_api_key": "k"})
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    https, wss = free_port(), free_port()
    replacements = {
        "listen 443": f"listen 127.0.0.1:{https}",
        "listen 8443": f"listen 127.0.0.1:{wss}",
        "http://127.0.0.1:8099": cluster.gateway_url,
        "127.0.0.1:8444": f"127.0.0.1:{cluster.port}",
        "/etc/tokenroom": str(tmp_path),
        "/var/log/nginx": str(tmp_path),
        "660s": f"{READ_TIMEOUT_S * 1000:.0f}ms",
    }
    cluster.exits.enter_context(running(program_on_path("nginx"), tmp_path, replacements))
    await until(lambda: listens(https) and listens(wss))
    connector, key = aiohttp.TCPConnector(ssl=trust), {"Authorization": "Bearer k"}
    http = await cluster.exits.enter_async_context(aiohttp.ClientSession(connector=connector))

    async def ask(dialect, text, stream):
        url = f"https://127.0.0.1:{https}{dialect.path}"
        return await http.post(url, json=dialect.body(text, stream), headers=key)

    async def outlast(dialect, text):
        events = events_of(await ask(dialect, text, stream=True))
        began, seen = time.monotonic(), []
        while time.monotonic() - began < 1.3 * READ_TIMEOUT_S:
            seen.append(await anext(events))
        return dialect, seen, events

    # The request without a stream shows that this silence is too long for this nginx.
    control, *streams = await asyncio.gather(
        ask(CHAT, "PAUSE", stream=False),
        *(outlast(d, text) for d in DIALECTS for text in ("PAUSE one two", "one PAUSE two")),
    )
    assert control.status == 504
    assert [dialect.text_in(seen) for dialect, seen, _ in streams] == ["", "one"] * len(DIALECTS)
    engine.go.set()
    for dialect, seen, events in streams:
        assert dialect.text_in(seen + [event async for event in events]) == "one two"

    room = f"127.0.0.1:{wss}/?token={TOKEN}"
    async with http.ws_connect(f"wss://{room}") as peer:
        await peer.send_json({"type": "llm_cluster_models_request", "payload": {"requestId": "r"}})
        frames = (message.json() async for message in peer)
        listed = await anext(f async for f in frames if f["type"] == "llm_cluster_models")
    assert listed["payload"]["models"][0]["model"] == "m"
    await stop(cluster.relay_task)
    assert (await http.get(f"https://{room}")).status == 502
    log = tmp_path / "tokenroom.log"
    await until(lambda: '"GET /" 101' in log.read_text() and '"GET /" 502' in log.read_text())
    assert TOKEN not in log.read_text() + (tmp_path / "error.log").read_text()
