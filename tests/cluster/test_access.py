"""Named API keys, aliases and the default model."""

import asyncio

import pytest
from typer.testing import CliRunner

from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import BadRequestError, SetupError
from tokenroom_cli.commands import app
from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_gateway.keys import KeyStore


def keys(*arguments):
    return CliRunner().invoke(app, ["keys", *arguments], catch_exceptions=False).stdout.strip()


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


async def ask(http, model=None, key=None, text="hi"):
    """The model that answered, or the status."""
    body = {"model": model, "messages": user(text)}
    async with http.post("/v1/chat/completions", json=body, headers=bearer(key)) as response:
        return (await response.json()).get("model", response.status)


async def listed(http, key=None):
    listing = await (await http.get("/v1/models", headers=bearer(key))).json()
    return [entry["id"] for entry in listing["data"]]


async def test_keys_come_and_go_without_a_restart_and_revoking_the_last_opens_nothing(cluster):
    await cluster.start()
    http = await cluster.gateway()
    assert await ask(http) == "m"
    first, second = keys("add", "first"), keys("add", "second")
    stored = (cluster.home / "keys.toml").read_text()
    assert first not in stored + keys("list")
    assert "second" in keys("list")
    assert [await ask(http, key=key) for key in (first, second, None, "x")] == ["m", "m", 401, 401]
    both = {"x-api-key": first} | bearer("placeholder")
    assert (await http.get("/v1/models", headers=both)).status == 200
    keys("remove", "first")
    assert [await ask(http, key=key) for key in (first, second)] == [401, "m"]
    keys("remove", "second")
    assert [await ask(http, key=key) for key in (second, None)] == [401, 401]
    (cluster.home / "keys.toml").unlink()
    assert await ask(http) == 401


async def test_a_broken_key_file_keeps_the_earlier_keys_and_stops_a_start(cluster):
    await cluster.start()
    key = keys("add", "a")
    http = await cluster.gateway(wrapper_api_key="master")
    (cluster.home / "keys.toml").write_text("[[key]]\nname = 5")
    assert [await ask(http, key=k) for k in (key, "master", None)] == ["m", "m", 401]
    with pytest.raises(SetupError, match=r"key\[0\].name in .*keys.toml"):
        KeyStore(cluster.home)


async def test_a_key_sees_and_uses_only_its_models_under_any_name(cluster):
    await cluster.start(models=["m", "private"])
    await cluster.serving(1, "private")
    aliases = {"mine": "private", "other": "m", "gpt-*": "private"}
    http = await cluster.gateway(aliases=aliases, default_model="private")
    key = keys("add", "guest", "--model", "m*")
    assert await listed(http, key) == ["m", "other"]
    asked = ["m", "other", None, "private", "mine", "gpt-5"]
    assert [await ask(http, model, key) for model in asked] == ["m", "m", "m", 403, 403, 403]


async def test_a_catch_all_alias_takes_no_key_beyond_its_models(cluster):
    await cluster.start()
    http = await cluster.gateway(aliases={"*": "m", "gpt-4o": "m"})
    key = keys("add", "guest", "--model", "z*", "--model", "unloaded")
    assert [await ask(http, model, key) for model in ("z*", "unloaded", None)] == [403] * 3
    assert await ask(http, "gpt-4o", keys("add", "named", "--model", "gpt-4o")) == "m"


async def test_a_key_at_its_concurrency_is_refused_and_disturbs_no_other(cluster):
    await cluster.start()
    http, engine = await cluster.gateway(), cluster.boxes[0].engine
    narrow, other = keys("add", "narrow", "--concurrency", "1"), keys("add", "other")
    running = asyncio.create_task(ask(http, key=narrow, text="PAUSE"))
    await until(lambda: engine.paused)
    assert [await ask(http, key=narrow), await ask(http, key=other)] == [429, "m"]
    running.cancel()
    await until(lambda: not engine.paused)
    assert [await ask(http, "unknown", narrow), await ask(http, key=narrow)] == [404, "m"]


async def test_aliases_patterns_and_the_default(cluster):
    await cluster.start(models=["m", "n[1]"])
    await cluster.serving(1, "n[1]")
    aliases = {"gpt-4.1": "m", "gone": "nowhere", "*": "m", "claude-*": "n[1]"}
    http = await cluster.gateway(aliases=aliases, default_model="gpt-4.1")
    assert await listed(http) == ["m", "n[1]", "gpt-4.1"]
    asked = [None, "gpt-4.1", "claude-x", "anything", "n[1]", "gone"]
    assert [await ask(http, model) for model in asked] == ["m", "m", "n[1]", "m", "n[1]", 404]


def test_aliases_are_read_from_a_table_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text('[aliases]\ngpt-4.1 = "a"\n"c-*" = "b"\n')
    assert Settings.load().model_aliases.targets == {"gpt-4.1": "a", "c-*": "b"}
    monkeypatch.setenv("TOKENROOM_ALIASES", " x = y ,")
    assert Settings.load().model_aliases.targets == {"x": "y"}
    monkeypatch.setenv("TOKENROOM_ALIASES", "x")
    with pytest.raises(SetupError, match=r"TOKENROOM_ALIASES.*NAME=MODEL"):
        Settings.load()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["add", "taken"], "There is a key called"),
        (["add", "a\nb"], "name should be"),
        (["add", "b", "--concurrency", "0"], "concurrency should be"),
        (["remove", "unknown"], "There are: taken"),
    ],
)
def test_a_mistake_with_keys_changes_nothing(arguments, words):
    keys("add", "taken")
    before = keys("list")
    with pytest.raises(BadRequestError, match=words):
        keys(*arguments)
    assert keys("list") == before


def test_a_named_key_suffices_off_loopback(monkeypatch):
    monkeypatch.setattr(ports, "bind", lambda *_: "bound")
    with pytest.raises(SetupError, match="keys add"):
        ports.bind_http(Settings.load(), "0.0.0.0", 0, "gateway", "--port")
    keys("add", "a")
    assert ports.bind_http(Settings.load(), "0.0.0.0", 0, "gateway", "--port") == "bound"
