"""Usage and savings: what is counted, and that it survives."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from tests.support.waiting import stop, until
from tokenroom_cli.commands import app
from tokenroom_cli.settings import Settings
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.monitoring.counters import RequestCounters
from tokenroom_gateway.monitoring.prices import ASSUMED, Price
from tokenroom_gateway.monitoring.usage_file import UsageFile
from tokenroom_gateway.monitoring.usage_recorder import UsageRecorder
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatResult

ANSWER = ChatResult(model="m", usage=Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=2))


async def chat(http, model="m", key="any", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}], **fields}
    async with http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}) as reply:
        return await reply.json()


async def get(http, path, key="any", status=200):
    async with http.get(path, headers={"x-api-key": key}) as reply:
        assert reply.status == status
        return await reply.json()


def saved(home):
    return list(UsageFile(home, 1).read("", None, by_model=True).values())


async def test_usage_outlives_a_restart_and_is_priced(cluster):
    await cluster.start()
    cluster.limit(usage_save_s=1000)  # only the stop can save it
    http = await cluster.gateway(aliases=["nick=m"])
    used = (await chat(http, "nick"))["usage"]
    assert (await get(http, "/v1/savings"))["price"]["assumed"]
    for number in range(5):
        await chat(http, f"made-up-{number}")
    await stop(cluster.gateway_task)

    http = await cluster.gateway(prices=["1/1", "m*=2/10"], currency="EUR")
    await chat(http)
    other, row = (await get(http, "/v1/usage"))["rows"]
    assert (other["model"], other["requests"], other["errors"]) == ("(other)", 5, 5)
    assert (row["model"], row["key"], row["requests"], row["errors"]) == ("m", "(unnamed)", 2, 0)
    assert row["completion_tokens"] == 2 * used["completion_tokens"] > 0
    savings = await get(http, "/v1/savings")
    cost = 2 * (2 * used["prompt_tokens"] + 10 * used["completion_tokens"]) / 1e6
    assert savings["cost"] == pytest.approx(cost)
    assert (savings["currency"], savings["note"]) == ("EUR", None)
    assert savings["models"][0]["price"] == {"input": 2, "output": 10, "assumed": False}


async def test_a_limited_key_sees_only_its_own_usage_and_spans_are_bounded(cluster):
    await cluster.start()
    store = KeyStore(cluster.home)
    guest, owner = store.add("guest", ["m"], None), store.add("owner", [], None)
    long_ago = (datetime.now(UTC) - timedelta(days=40)).date().isoformat()
    UsageFile(cluster.home, 1).add({(long_ago, "m", "owner"): [4, 0, 1, 0, 1]})
    http = await cluster.gateway()
    for key in (guest, owner):
        await chat(http, key=key)
    assert [row["key"] for row in (await get(http, "/v1/usage", guest))["rows"]] == ["guest"]
    assert (await get(http, "/v1/savings", guest))["requests"] == 1
    assert (await get(http, "/v1/usage", owner))["total"]["requests"] == 2
    assert (await get(http, "/v1/usage?days=41", owner))["total"]["requests"] == 6
    assert (await get(http, "/v1/savings", owner))["from"] == long_ago
    for days in ("0", "367", "x", "-1", ""):
        refusal = await get(http, f"/v1/usage?days={days}", owner, 400)
        assert "usage_days" in refusal["error"]["message"]
    await get(http, "/v1/usage", "wrong", 401)


async def test_gateways_that_share_a_home_add_up_without_being_stopped(cluster):
    limits = Limits(usage_save_s=0.001)
    all_counters = [RequestCounters(limits), RequestCounters(limits)]
    for counters in all_counters:
        cluster.run(UsageRecorder(cluster.home, counters, limits).run())
    for count in range(2, 22, 2):
        for counters in all_counters:
            counters.answered(None, ANSWER)
        expected = [[count, 0, 7 * count, 2 * count, 3 * count]]
        await until(lambda expected=expected: saved(cluster.home) == expected)


async def test_a_corrupt_file_is_left_alone_and_counting_goes_on(cluster):
    cluster.home.mkdir()
    path, rubbish = cluster.home / "usage.sqlite", b"not a database" * 100
    path.write_bytes(rubbish)
    counters = RequestCounters(limits := Limits(usage_save_s=0.01))
    recorder = UsageRecorder(cluster.home, counters, limits)
    counters.answered("k", ANSWER)
    task = cluster.run(recorder.run())
    await recorder.read("", None)
    await stop(task)  # which tries to save
    assert path.read_bytes() == rubbish

    recorder = UsageRecorder(cluster.home, counters, limits)
    cluster.run(recorder.run())
    counters.answered("k", ANSWER)
    tally, warning = await recorder.read("", None)
    assert list(tally.values()) == [[1, 0, 7, 2, 3]] and "not a database" in warning
    path.rename(cluster.home / "broken")
    await until(lambda: saved(cluster.home) == [[1, 0, 7, 2, 3]] and not recorder.fault)


async def test_a_locked_file_loses_nothing(cluster):
    UsageFile(cluster.home, 1).add({("2020-01-01", "m", "k"): [1, 0, 0, 0, 0]})
    counters = RequestCounters(limits := Limits(usage_save_s=0.01, usage_lock_s=0.01))
    recorder = UsageRecorder(cluster.home, counters, limits)
    cluster.run(recorder.run())
    with closing(sqlite3.connect(cluster.home / "usage.sqlite", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        counters.answered("k", ANSWER)
        await until(lambda: recorder.fault)
        tally, warning = await recorder.read("", None)
        assert len(tally) == 2 and "not being saved" in warning
    await until(lambda: saved(cluster.home) == [[2, 0, 7, 2, 3]])


def test_a_later_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "usage.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SetupError, match=r"format version 2 .* Upgrade tokenroom"):
        UsageRecorder(tmp_path, RequestCounters(Limits()), Limits())


def test_models_are_bounded_and_a_cancel_is_no_error():
    counters = RequestCounters(Limits(usage_models=2))
    for name in "abcd":
        counters.answered(None, ChatResult(model=name))
    counters.failed(None, "a", "cancelled")
    counters.failed(None, "b", "a code of a later release")
    counts = {model: row[:2] for (_, model, _), row in counters.take_recent().items()}
    assert counts == {"a": [2, 0], "b": [2, 1], "(other)": [2, 0]}
    assert counters.totals["b"].outcomes == {"ok": 1, "other": 1}


def test_prices_come_from_a_table_or_a_variable(tmp_path, monkeypatch):
    assert Settings.load().cloud_prices.of("m") == ASSUMED
    (tmp_path / "home").mkdir()
    table = '[prices]\n"*" = "1/2"\n"qwen*" = "0.2 / .6"\nqwen2.5 = "3/4"\n'
    (tmp_path / "home" / "config.toml").write_text(table)
    prices = Settings.load().cloud_prices
    expected = [Price(1, 2), Price(0.2, 0.6), Price(3, 4)]
    assert [prices.of(name) for name in ("m", "qwen3", "qwen2.5")] == expected
    for bad in ("0,5/1,5", "m=-1/2", "m=nan/1", "m=1", "$1/$2"):
        monkeypatch.setenv("TOKENROOM_PRICES", bad)
        with pytest.raises(SetupError, match=r"TOKENROOM_PRICES.*INPUT/OUTPUT"):
            Settings.load()


async def test_a_stream_that_is_left_counts_as_a_request_without_an_error(cluster):
    await cluster.start()
    http = await cluster.gateway()
    await get(http, "/v1/models")
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "a b PAUSE c"}]}
    (await http.post("/v1/chat/completions", json=body)).close()

    async def rows():
        return (await get(http, "/v1/usage"))["rows"]

    (row,) = await until(rows)
    assert (row["model"], row["requests"], row["errors"], row["prompt_tokens"]) == ("m", 1, 0, 0)


def test_keys_are_listed_as_json_without_their_hashes(tmp_path):
    KeyStore(tmp_path / "home").add("kitchen", ["m*"], 2)
    (key,) = json.loads(CliRunner().invoke(app, ["keys", "list", "--json"]).stdout)["keys"]
    assert key == {"name": "kitchen", "models": ["m*"], "concurrency": 2, "created": key["created"]}
