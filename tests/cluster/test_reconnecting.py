import asyncio

import pytest

from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.simulated_line import picture
from tests.support.waiting import stop, until
from tokenroom import BoxOfflineError
from tokenroom_protocol.cards import PROBE_ID


async def test_roles_start_in_any_order(cluster):
    cluster.port = free_port()
    http = await cluster.gateway()
    engine = await cluster.engine()
    await engine.stop()
    await cluster.box("b", engine)
    await cluster.bridge()
    assert (await http.get("/health")).status == 503
    await cluster.relay()
    await engine.start()
    cluster.ask = await cluster.client()
    await cluster.serving(1)
    answer = await http.post("/v1/chat/completions", json={"messages": user("hi")})
    assert answer.status == 200


@pytest.mark.parametrize("who", ["client", "box", "bridge", "relay"])
async def test_a_stream_goes_on_after_a_lost_connection(cluster, who):
    cluster.limit(box_silence_s=20, box_grace_s=20)
    await cluster.relay()
    lines = {"client": await cluster.line(), "bridge": await cluster.line()}
    await cluster.bridge(rvs_url=[lines["bridge"].url])
    box = await cluster.box("b")
    lines["box"] = box.line
    cluster.ask = await cluster.client(lines["client"].url)
    await cluster.serving(1)
    async with cluster.ask.stream("one PAUSE two three") as stream:
        assert (await anext(stream)).content == "one"
        if who == "relay":
            await stop(cluster.relay_task)
        else:
            lines[who].accepting = False
            lines[who].cut()
        box.engine.go.set()
        await until(lambda: not box.box.cards[0].in_flight)  # said while nobody could hear
        if who == "relay":
            await cluster.relay()
        else:
            lines[who].accepting = True
        assert [delta.content async for delta in stream] == [" two", " three"]
    assert len(box.engine.requests) == 1


async def test_a_request_made_before_the_bridge_started_is_answered(cluster):
    await cluster.start()
    await stop(cluster.bridge_task)
    answering = asyncio.create_task(cluster.ask.chat("hi"))
    await asyncio.sleep(0)
    cluster.limit(heartbeat_s=0.5)
    await cluster.bridge()
    assert (await answering).content == "hi"


async def test_a_silent_connection_is_replaced(cluster, caplog):
    cluster.limit(link_silence_s=0.6)
    await cluster.start()
    line = await cluster.line()
    client = await cluster.client([line.url, cluster.url])
    line.open.clear()
    line.accepting = False
    assert (await client.chat("hi")).content == "hi"
    assert any("silent for too long" in getattr(record, "reason", "") for record in caplog.records)


async def test_a_frozen_box_is_failed_over_from_and_stopped_when_it_returns(cluster):
    await cluster.start(boxes=2)
    answering = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    (frozen,) = await until(lambda: [box for box in cluster.boxes if box.engine.paused])
    frozen.line.open.clear()
    next(box for box in cluster.boxes if box is not frozen).engine.go.set()
    assert (await answering).attempts == 2
    frozen.line.open.set()
    await until(lambda: frozen.engine.aborted)
    await cluster.serving(2)


@pytest.mark.parametrize("plain", [False, True])
async def test_a_probe_brings_a_heartbeat_that_describes_the_line(cluster, plain):
    await cluster.relay(plain=plain)
    bridge = await cluster.program("&address=probing&role=bridges")
    cluster.limit(heartbeat_s=600, box_silence_s=900, link_reply_s=900, link_silence_s=900)
    await cluster.box("a")
    await bridge.expect("llm_models")
    address = bridge.frames[0]["from"]

    async def measured_line():
        count = len(bridge.got("llm_models"))
        await bridge.send("llm_models_request", {"requestId": PROBE_ID}, to=address)
        line = (await bridge.expect("llm_models", count=count + 1))["agent"]["line"]
        return "roundTripMs" in line and line

    assert (await until(measured_line)).get("wholeFrames", False) is plain


async def test_a_stream_whose_last_box_dies_ends_with_a_typed_error(cluster):
    await cluster.start()
    async with cluster.ask.stream("one PAUSE two") as stream:
        await anext(stream)
        await cluster.boxes[0].kill()
        with pytest.raises(BoxOfflineError):
            await anext(stream)


@pytest.mark.parametrize("plain", [False, True], ids=["our relay", "plain relay"])
@pytest.mark.parametrize("slow", ["client", "bridge"])
@pytest.mark.slow
async def test_a_large_image_on_a_slow_line_gets_nobody_taken_for_dead(cluster, plain, slow):
    cluster.limit(box_silence_s=0.6, link_silence_s=1.2)
    await cluster.relay(plain=plain)
    line = await cluster.line(bytes_per_s=4_000_000)
    await cluster.bridge(rvs_url=[line.url if slow == "bridge" else cluster.url])
    box = await cluster.box("b", settings={"rvs_url": [cluster.url]})
    cluster.ask = await cluster.client(line.url if slow == "client" else None)
    await cluster.serving(1)
    image = picture(4_500_000)
    running = asyncio.create_task(cluster.ask.chat("one PAUSE two"))
    await until(lambda: box.engine.paused)
    uploading = asyncio.create_task(cluster.ask.chat(user([image])))
    await until(lambda: line.carried > 100_000)
    if not plain:
        assert (await cluster.ask.chat("passing")).content == "passing"
        assert not uploading.done()
    assert (await uploading).content.endswith("bytes of parts")
    box.engine.go.set()
    assert (await running).content == "one two"
    assert len(box.engine.requests) == (2 if plain else 3)


async def test_the_later_box_with_a_taken_name_waits_its_turn(cluster, caplog):
    await cluster.start()
    await cluster.box("b0", models=["n"], settings={"home": cluster.home / "elsewhere"})
    await until(lambda: "already called 'b0'" in caplog.text)
    assert [model.model for model in await cluster.ask.models()] == ["m"]
    await cluster.boxes[0].kill()
    await cluster.serving(1, "n")
    assert (await cluster.ask.chat("hi", model="n")).content == "hi"
