"""A real nginx and a real Caddy, with the configurations that the docs point to."""

import asyncio
import re
import socket
import ssl
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import pytest
import trustme

from tests.support.cluster import TOKEN
from tests.support.dialects import CHAT, DIALECTS, events_of, serve
from tests.support.ports import free_port
from tests.support.waiting import stop, until
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console import login_codes
from tokenroom_gateway.console.routes import PREFIX

DEPLOY = Path(__file__).parents[2] / "deploy"
READ_TIMEOUT_S = 1.5
KEY = "the-api-key"


def adapted(name, replacements):
    text = (DEPLOY / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


def nginx(folder, https, wss, upstreams):
    changes = {
        "listen 443": f"listen 127.0.0.1:{https}",
        "listen 8443": f"listen 127.0.0.1:{wss}",
        "llm.example.com": "127.0.0.1",
        "/etc/tokenroom": str(folder),
        "/var/log/nginx": str(folder),
        "660s": f"{READ_TIMEOUT_S * 1000:.0f}ms",
    }
    site = adapted("nginx.conf", upstreams | changes)
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log error.log info; events {}\n"
        f"http {{ {''.join(f'{name}_temp_path temp;' for name in temporary)}\n{site}\n}}"
    )
    return ["-p", folder, "-e", "error.log", "-c", "nginx.conf"]


def caddy(folder, https, wss, upstreams):
    own = "{\n bind 127.0.0.1\n tls cert.pem key.pem"
    changes = {
        "\n{\n": "\n{\n admin off\n auto_https off\n debug\n",
        "llm.example.com {": f"https://127.0.0.1:{https} {own}",
        "llm.example.com:8443 {": f"https://127.0.0.1:{wss} {own}",
    }
    (folder / "Caddyfile").write_text(adapted("Caddyfile", upstreams | changes))
    return ["run", "--config", "Caddyfile"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Proxy:
    http: aiohttp.ClientSession
    gateway: str
    relay: str
    folder: Path
    engine: object

    async def ask(self, dialect, text, stream):
        body, key = dialect.body(text, stream), {"X-Api-Key": KEY}
        return await self.http.post(self.gateway + dialect.path, json=body, headers=key)

    def logs(self):
        return "".join(file.read_text() for file in self.folder.glob("*.log"))


@pytest.fixture(params=[nginx, caddy])
async def proxy(request, cluster, tmp_path, program_on_path):
    program = program_on_path(request.param.__name__)
    cluster.limit(http_quiet_s=0.1)
    _, engine = await serve(cluster, {"wrapper_api_key": KEY})
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    https, wss = free_port(), free_port()
    upstreams = {
        "127.0.0.1:8099": cluster.gateway_url.removeprefix("http://"),
        "127.0.0.1:8444": f"127.0.0.1:{cluster.port}",
    }
    command = [program, *request.param(tmp_path, https, wss, upstreams)]
    with (tmp_path / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, env={"HOME": tmp_path}, stderr=log)  # noqa: ASYNC220
    cluster.exits.callback(process.wait)
    cluster.exits.callback(process.kill)
    await until(lambda: listens(https) and listens(wss))
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust))
    http = await cluster.exits.enter_async_context(session)
    return Proxy(http, f"https://127.0.0.1:{https}", f"https://127.0.0.1:{wss}", tmp_path, engine)


@pytest.mark.parametrize("proxy", [nginx], indirect=True)
async def test_streams_outlast_the_read_timeout(proxy):
    async def outlast(dialect, text):
        events = events_of(await proxy.ask(dialect, text, stream=True))
        began, seen = time.monotonic(), []
        while time.monotonic() - began < 1.3 * READ_TIMEOUT_S:
            seen.append(await anext(events))
        return dialect, seen, events

    # The request without a stream shows that this silence is too long for this nginx.
    control, *streams = await asyncio.gather(
        proxy.ask(CHAT, "PAUSE", stream=False),
        *(outlast(d, text) for d in DIALECTS for text in ("PAUSE one two", "one PAUSE two")),
    )
    assert control.status == 504
    assert [dialect.text_in(seen) for dialect, seen, _ in streams] == ["", "one"] * len(DIALECTS)
    proxy.engine.go.set()
    for dialect, seen, events in streams:
        assert dialect.text_in(seen + [event async for event in events]) == "one two"


async def test_no_stream_is_held_back_and_pages_know_the_public_address(proxy):
    for dialect in DIALECTS:
        answer = await proxy.ask(dialect, "one PAUSE two", stream=True)
        texts = (dialect.text_in([event]) async for event in events_of(answer))
        assert await anext(text async for text in texts if text) == "one"
        answer.close()
    assert f"{proxy.gateway}/v1" in await (await proxy.http.get(proxy.gateway)).text()


async def test_a_request_under_a_loopback_name_is_not_passed_on(proxy):
    """A gateway without a key would answer it."""
    reply = await proxy.http.get(f"{proxy.gateway}/health", headers={"Host": "localhost"})
    assert '"ok"' not in await reply.text()


async def test_the_operator_can_log_in_and_no_log_has_the_session(proxy, cluster):
    (key := OperatorKey.make()).save(cluster.settings().home)

    async def call(method, name, credential, **headers):
        headers = {"Origin": proxy.gateway, "Authorization": f"Operator {credential}"} | headers
        return await proxy.http.request(method, proxy.gateway + PREFIX + name, headers=headers)

    login = await call("POST", "login", code := login_codes.make(key, time.time()))
    (cookie,), proof = login.cookies.values(), (await login.json())["proof"]
    assert cookie["secure"]
    session = {"Cookie": f"{cookie.key}={cookie.value}"}
    assert (await call("GET", "state", proof, **session)).status == 200
    assert (
        await call("GET", "viewer", proof, **session, Origin="https://other.test")
    ).status == 403
    await until(lambda: f"{PREFIX}viewer" in proxy.logs())
    assert not [secret for secret in (code, proof, cookie.value) if secret in proxy.logs()]


async def test_no_log_has_the_token_or_a_key_even_when_the_roles_are_down(proxy, cluster):
    room = f"{proxy.relay}/?token={TOKEN}"
    async with proxy.http.ws_connect(room) as peer:
        await peer.send_json({"type": "llm_cluster_models_request", "payload": {"requestId": "r"}})
        frames = (message.json() async for message in peer)
        listed = await anext(f async for f in frames if f["type"] == "llm_cluster_models")
    assert listed["payload"]["models"][0]["model"] == "m"
    assert (await proxy.ask(CHAT, "hi", stream=False)).status == 200
    await stop(cluster.relay_task, cluster.gateway_task)
    assert (await proxy.http.get(room)).status == 502
    assert (await proxy.ask(CHAT, "hi", stream=False)).status == 502
    await until(lambda: len(re.findall(r'" 502 |"size":0,"status":502', proxy.logs())) == 2)
    assert TOKEN not in proxy.logs() and KEY not in proxy.logs()
