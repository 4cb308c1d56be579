"""This checkout opens the homes of a hub and of a member, as the release's commands left them."""

import contextlib
import hashlib
import json
import re
import ssl
import tomllib
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.commands import is_alive
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.kinds import LMStudio
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.versions import losses
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# The relay makes a certificate only when it listens on more than loopback.
CONFIG = """
version = 1
relay_host = "0.0.0.0"
node = "hub"
currency = "EUR"
engines = ["{engine}"]
aliases = {{ gpt-4o = "plain" }}
prices = {{ "*" = "2/4" }}
limits = {{ usage_days = 40 }}
"""
# What running the roles must leave as it is.
LASTING_FILES = ("config", "room", "joined", "operator", "keys", "pins", "relay-cert", "relay-key")


def read_toml(path):
    return tomllib.loads(path.read_text())


def lasting_files(*homes):
    paths = [path for home in homes for path in home.rglob("*.*") if path.stem in LASTING_FILES]
    return {str(p): read_toml(p) if p.suffix == ".toml" else p.read_text() for p in paths}


def fingerprint_of(relay_url):
    certificate = ssl.get_server_certificate(("127.0.0.1", urlsplit(relay_url).port))
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()


class Gateway:
    def __init__(self, http, url):
        self._http, self._url = http, url

    async def get(self, path, key):
        headers = {"Authorization": f"Bearer {key}"}
        async with self._http.get(self._url + path, headers=headers) as response:
            return await response.json()

    async def chat(self, model, prompt, key):
        """Return the answer, or the status of a refusal."""
        request = {"json": {"model": model, "messages": user(prompt)}}
        request["headers"] = {"Authorization": f"Bearer {key}"}
        async with self._http.post(f"{self._url}/v1/chat/completions", **request) as response:
            if response.status != 200:
                return response.status
            return (await response.json())["choices"][0]["message"]["content"]

    async def until_it_lists(self, models, key):
        async def lists_them():
            return {m["id"] for m in (await self.get("/v1/models", key)).get("data", ())} >= models

        await until(lists_them)


async def test_a_hub_and_a_member_carry_on_after_an_upgrade(
    commands, old, new, start_engine, http, tmp_path
):
    hub_home, member_home = tmp_path / "home", tmp_path / "member"
    as_member = {"TOKENROOM_HOME": member_home, "TOKENROOM_CACHE": tmp_path / "member-cache"}
    weights = write_gguf(tmp_path / "cache" / "models" / "plain.gguf").read_bytes()
    hugging_face = await start_engine(ScriptedHub, files={"tuned-Q4_K_M.gguf": weights})
    studio = await start_engine(LMStudio)
    commands.environment |= {"HF_ENDPOINT": hugging_face.url, "TOKENROOM_RELAY_PORT": free_port()}
    hub_home.mkdir()
    engine = await start_engine(models=["attached"])
    (hub_home / "config.toml").write_text(CONFIG.format(engine=engine.url))
    box_command = ("box", "--node", "Cellar 1", "--engine", f"{studio.url}?capacity=2")

    # The release sets everything up.
    key = (await old.run("keys", "add", "everything")).strip()
    limits = ("--model", "plain", "--concurrency", 2)
    limited_key = (await old.run("keys", "add", "limited", *limits)).strip()
    hub = old.start("up")
    await hub.says("tokenroom is ready")
    invitation = await old.run("invite", "--address", "127.0.0.1")
    operators_invitation = await old.run("invite", "--address", "127.0.0.1", "--operator")
    await old.run("join", stdin=invitation, **as_member)
    box = old.start(*box_command, **as_member)
    await box.says("card_ready")
    await box.says("relay_connected")
    await old.run("load", "plain", "plain.gguf", "--node", "hub", "--gpu", "cpu", "--ctx", 512)
    there = ("--node", "Cellar 1", "--gpu")
    tuning = ("--ctx", 768, "--slots", 3, "--sampling", "temperature=0.25,top_k=7")
    await old.run("load", "tuned", "hf:org/repo:Q4_K_M", *there, "cpu1", *tuning)
    await old.run("load", "shared", "n", *there, "lmstudio")
    models = {"plain", "tuned", "shared", "attached", "m"}
    gateway = Gateway(http, await hub.url("gateway"))
    await gateway.until_it_lists(models, key)
    assert await gateway.chat("tuned", "one two three", key) == "one two three"
    assert await gateway.chat("plain", "four five", limited_key) == "four five"

    async def reports(version):
        return {
            "keys": json.loads(await version.run("keys", "list", "--json")),
            "models": json.loads(await version.run("models", "--json", **as_member)),
            "usage": await gateway.get("/v1/usage?days=40", key),
            "savings": await gateway.get("/v1/savings", key),
            "certificate": fingerprint_of(await hub.url("relay")),
        }

    before, files = await reports(old), lasting_files(hub_home, member_home)
    assert (before["usage"]["total"]["requests"], before["savings"]["currency"]) == (2, "EUR")
    assert len(files) == 9
    pins = [read_toml(next(home.rglob("pins.toml"))) for home in (hub_home, member_home)]
    assert [file["version"] for file in pins] == [1, 2]

    # The hub stops in order. The member crashes, and leaves its engines' records behind.
    hub.popen.terminate()
    assert await hub.ends() == 0
    (leftover,) = [child for child in psutil.Process(box.popen.pid).children() if is_alive(child)]
    for watcher in leftover.children():
        watcher.kill()
    box.popen.kill()
    await box.ends()
    downloaded = hugging_face.sent
    try:
        assert is_alive(leftover)
        hub, box = new.start("up"), new.start(*box_command, **as_member)
        await hub.says("tokenroom is ready")
        gateway = Gateway(http, await hub.url("gateway"))
        await gateway.until_it_lists(models, key)
        assert not is_alive(leftover)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            leftover.kill()

    assert losses(before, await reports(new)) == []
    assert losses(files, lasting_files(hub_home, member_home)) == []
    assert hugging_face.sent == downloaded
    launch = json.loads(await gateway.chat("tuned", "launch", key))
    assert (launch["temperature"], launch["top_k"]) == (0.25, 7)
    assert "--parallel 3" in " ".join(launch["flags"])
    assert await gateway.chat("gpt-4o", "an alias", key) == "an alias"
    assert await gateway.chat("plain", "allowed", limited_key) == "allowed"
    assert await gateway.chat("tuned", "not allowed", limited_key) == 403
    assert await gateway.chat("plain", "no such key", "tr-wrong") == 401
    assert (await gateway.get("/v1/usage", key))["total"]["completion_tokens"] > 5

    # The release's invitations admit new machines, and the member obeys the old operator's key.
    for line, home in ((invitation, "friend"), (operators_invitation, "deputy")):
        await new.run("join", stdin=line, TOKENROOM_HOME=tmp_path / home)
        joined = read_toml(tmp_path / home / "joined.toml")
        assert losses(files[str(member_home / "joined.toml")], joined) == []
    assert re.search("#sha256=(.*)", joined["rvs_url"][0])[1] == before["certificate"]
    await new.run("unload", "shared", "--node", "Cellar 1", TOKENROOM_HOME=tmp_path / "deputy")
    await until(lambda: studio.changes == ["+n", "-n"])  # it knew the model for its own

    # Machines that are not upgraded yet can still join.
    invitation = await new.run("invite", "--address", "127.0.0.1")
    await old.run("join", stdin=invitation, TOKENROOM_HOME=tmp_path / "late")
    answer = await old.run("chat", "-m", "plain", "still here", TOKENROOM_HOME=tmp_path / "late")
    assert answer.strip() == "still here"
