"""Load that the bridge and the box share, and tokens that travel together."""

import asyncio
import gc

import pytest

from tests.support.engine import chunk, event
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import ContextExceededError
from tokenroom_boxagent.engines import endpoint
from tokenroom_protocol.work.chat import ChatMessage

CHAT = "/v1/chat/completions"


async def load_of(room):
    overview = await room.overview()
    return sum(card.running for box in overview.boxes for card in box.cards), overview.waiting


def reports(program):
    return program.got("llm_models")


async def test_a_direct_request_holds_a_slot_that_the_bridge_waits_for(cluster):
    await cluster.start(slots=1)
    box, room = cluster.boxes[0], cluster.ask._room()
    http = await cluster.http(box.url)
    direct = asyncio.create_task(http.post(CHAT, json={"messages": user("PAUSE")}))

    async def shows(expected):
        return await load_of(room) == expected

    await until(lambda: shows((1, {})))
    waiting = asyncio.create_task(cluster.ask.chat("next"))
    await until(lambda: shows((1, {"m": 1})))
    assert len(box.engine.requests) == 1
    box.engine.go.set()
    assert ((await direct).status, (await waiting).content) == (200, "next")
    await until(lambda: shows((0, {})))


async def test_direct_requests_bring_no_flood_of_reports_to_a_plain_relay(cluster):
    cluster.limit(heartbeat_s=600, box_silence_s=900)
    await cluster.relay(plain=True)
    spy, box = await cluster.program(), await cluster.box("b")
    await until(lambda: any(c["state"] == "ready" for r in reports(spy) for c in r["models"]))
    http = await cluster.http(box.url)
    paused = asyncio.create_task(http.post(CHAT, json={"messages": user("PAUSE")}))
    await until(lambda: box.engine.paused)
    for _ in range(40):
        assert (await http.post(CHAT, json={"messages": user("hi")})).status == 200
    asked = await spy.ask("llm_models_request", "llm_models", {})
    assert [r for r in reports(spy) if any("direct" in c for c in r["models"])] == [asked]
    box.engine.go.set()
    await paused


async def test_two_programs_behind_one_gateway_take_turns(cluster):
    await cluster.start(slots=1)
    http, engine, room = await cluster.gateway(), cluster.boxes[0].engine, cluster.ask._room()

    async def ask(text, program, waiting):
        headers = {"User-Agent": program}
        task = asyncio.create_task(http.post(CHAT, json={"messages": user(text)}, headers=headers))

        async def has_arrived():
            return await load_of(room) == (1, {"m": waiting} if waiting else {})

        await until(has_arrived)
        return task

    tasks = [await ask(f"PAUSE {number}", "batch", number) for number in range(4)]
    tasks.append(await ask("chat", "chat", 4))
    engine.go.set()
    await asyncio.gather(*tasks)
    assert engine.requests[1]["messages"] == user("chat")


async def test_a_full_pool_is_learnt_and_then_avoided(cluster):
    await cluster.start(slots=4, ctx=100, continues=["content"])
    box, text = cluster.boxes[0], " ".join(["w"] * 60)
    full = chunk(content="w") + event({"error": {"message": "Context size has been exceeded."}})
    box.engine.scripts[text] = lambda body: full if len(body["messages"]) == 1 else None
    async with cluster.ask.stream(text) as stream:
        assert (await stream.result()).content == text
    long = [asyncio.create_task(cluster.ask.chat(f"PAUSE {text}")) for _ in range(2)]
    await until(lambda: box.engine.paused)
    (card,) = box.box.cards

    async def other_waits():
        return card.traffic.pool_gate._queue.locked() or (await load_of(cluster.ask._room()))[1]

    await until(other_waits)
    assert (card.report().pool, box.engine.paused) == (100, 1)
    box.engine.go.set()
    assert [result.attempts for result in await asyncio.gather(*long)] == [1, 1]


@pytest.mark.parametrize("batches", [True, False])
async def test_later_tokens_travel_together_but_a_first_one_never_waits(cluster, batches):
    cluster.limit(batch_s=1)
    await cluster.start()
    program, engine = await cluster.program("&address=p"), cluster.boxes[0].engine
    for name in "ab":
        payload = {"requestId": name, "messages": user("1 2 3 PAUSE"), "stream": True}
        await program.send("llm_cluster_request", payload | {"batches": batches}, from_="p")

    def chunks():
        return [one for got in program.got("llm_cluster_chunk") for one in got.get("batch", [got])]

    await until(lambda: len(chunks()) == 6)
    frames = program.got("llm_cluster_chunk")
    assert {frame["requestId"] for frame in frames if frame.get("seq") == 0} == {"a", "b"}
    assert any("batch" in frame for frame in frames) == batches
    for name in "ab":
        assert [c["content"] for c in chunks() if c["requestId"] == name] == ["1", " 2", " 3"]
    engine.go.set()


async def test_a_box_forgets_the_jobs_whose_receipts_came_late(cluster):
    await cluster.start()
    spy = await cluster.program("&address=spy")
    for _ in range(3):
        await cluster.ask.chat("hi")
    term = (await cluster.ask._room().overview()).term

    async def holds_nothing():
        asking = {"term": term}
        answer = await spy.ask(
            "llm_models_request", "llm_response", asking, from_="spy", to="boxes"
        )
        held, spy.frames = spy.got("llm_response"), []
        return held == [answer]

    await until(holds_nothing, 10)


async def test_a_remote_engine_streams_refuses_and_stops_like_a_local_one(cluster, monkeypatch):
    monkeypatch.setattr(endpoint, "is_local", lambda _: False)
    monkeypatch.setenv("no_proxy", "*")
    await cluster.start()
    engine = cluster.boxes[0].engine
    engine.scripts["long"] = (400, {"error": {"n_prompt_tokens": 9, "n_ctx": 4}})
    assert (await cluster.ask.chat("one two")).content == "one two"
    with pytest.raises(ContextExceededError):
        await cluster.ask.chat("long")
    async with cluster.ask.stream("one PAUSE") as stream:
        assert (await anext(stream)).content == "one"
    await until(lambda: engine.aborted)


async def test_an_answered_prompt_is_freed_without_the_garbage_collector(cluster):
    await cluster.start()
    http = await cluster.gateway()
    gc.disable()
    cluster.exits.callback(gc.enable)
    for stream in (False, True):
        body = {"messages": user("a prompt to forget"), "stream": stream}
        await (await http.post(CHAT, json=body)).read()

    def is_freed():
        turns = (one for one in gc.get_objects() if type(one) is ChatMessage)
        return all(turn.content != "a prompt to forget" for turn in turns)

    await until(is_freed, 10)
