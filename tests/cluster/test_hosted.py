"""A vendor's models: reached only by name, and every answer says so. A script plays the vendor."""

import asyncio
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tests.support.cluster import run_on
from tests.support.dialects import CHAT, events_of
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import BadRequestError, ModelError, ModelUnavailableError
from tokenroom_boxagent.engines.vendors import VENDORS
from tokenroom_cli.actions.chat import run_chat
from tokenroom_cli.commands import app
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.kinds import CHAT as CHAT_KIND

KEY = "sk-the-vendors-key"


@pytest.fixture
async def vendor(cluster, monkeypatch):
    """It is known by the name `localhost`, so that engines at 127.0.0.1 stay our own."""
    engine = await cluster.engine()
    engine.api_key = KEY
    stand_in = replace(VENDORS["anthropic"], url=f"http://localhost:{engine.port}/v1")
    monkeypatch.setitem(VENDORS, "anthropic", stand_in)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    return engine


async def hosted_box(cluster, vendor, model="cloud", others=()):
    engines = [f"anthropic?model={model}", *others]
    running = await cluster.box("hub", vendor, {"engines": engines, "engine_api_key": "local"})
    cards = running.box.cards
    await until(lambda: len(cards) == len(engines) and all(card.warm for card in cards))
    return running


async def test_a_hosted_answer_says_so_everywhere_and_the_key_stays_secret(cluster, vendor, capsys):
    await cluster.start(boxes=0)
    await hosted_box(cluster, vendor)
    await cluster.serving(1, "cloud")
    assert (await cluster.ask.models())[0].cards[0].hosted == "anthropic"
    async with cluster.ask.stream("a b") as stream:  # there is no other model
        assert (await anext(stream)).hosted == (await stream.result()).hosted == "anthropic"
    http = await cluster.gateway(fallbacks=["m=cloud"])
    for fields in ({}, {"stream": True}, {"n": 2}, {"stream": True, "n": 2}):
        async with http.post(CHAT.path, json=CHAT.body("hi", **fields)) as response:
            assert response.headers["x-tokenroom-hosted"] == "anthropic"
    async with http.post("/console/chat", json=CHAT.body("hi")) as response:
        first, *_, last = [event async for event in events_of(response)]
    for line in (first, last["done"]):
        assert (line["hosted"], line["fallbackFor"]) == ("anthropic", "m")
    await asyncio.to_thread(run_chat, cluster.settings(), "hi", None, False, {})
    assert "cloud is hosted by anthropic" in capsys.readouterr().err
    for status in (401, 403):
        vendor.scripts["leak"] = (status, {"error": {"message": f"Bad key {KEY}"}})
        with pytest.raises(ModelError, match=r"Check ANTHROPIC_API_KEY|Bad key \[key\]"):
            await cluster.ask.chat("leak")


async def test_a_request_without_a_model_stays_in_the_house(cluster, vendor):
    await cluster.start()
    hub = await hosted_box(cluster, vendor)
    await cluster.serving(1, "cloud")
    assert (await cluster.ask.chat("hi")).model == "m"
    assert hub.role.service.backend.admission.models_meant(CHAT_KIND, None) == []  # a broadcast
    http = await cluster.gateway()
    cluster.boxes[0].box.is_paused = True
    cluster.boxes[0].box.announce_change()
    await cluster.serving(0)
    with pytest.raises(ModelUnavailableError, match="paused"):
        await cluster.ask.chat("hi")
    page = await (await http.get("/")).text()
    assert 'data-state="hosted" >' in page  # offered, and not selected
    key = CliRunner().invoke(app, ["keys", "add", "k", "--model", "m", "--model", "cloud"]).stdout
    headers = {"Authorization": f"Bearer {key.strip()}"}
    async with http.post(CHAT.path, json={"messages": user("hi")}, headers=headers) as response:
        assert "is paused" in await response.text()
    await cluster.boxes[0].kill()
    with pytest.raises(ModelUnavailableError):
        await cluster.ask.chat("hi")
    async with http.post(CHAT.path, json={"messages": user("hi")}, headers=headers) as response:
        assert "leaves for a vendor only" in await response.text()
    assert vendor.requests == []


async def test_a_name_that_a_vendor_shares_is_no_default(cluster, vendor):
    await cluster.start(boxes=0)
    local = await cluster.engine()
    local.api_key = "local"
    hub = await hosted_box(cluster, vendor, "m", [local.url])
    await cluster.serving(2)
    for ask in (cluster.ask.chat("hi"), run_on(hub.box, ChatRequest(messages=user("hi")))):
        with pytest.raises(BadRequestError, match="leaves for a vendor only"):
            await ask
    assert (await run_on(hub.box, ChatRequest(model="m", messages=user("hi")))).hosted is None
    assert vendor.requests == []
