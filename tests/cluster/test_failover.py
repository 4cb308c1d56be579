"""Boxes and engines that die, hang, fail or stop in the middle of an answer."""

import asyncio

import pytest

from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom import BoxOfflineError, ModelError, ModelUnavailableError, RequestCancelledError

TEXT = {"continues": ["content"]}


async def victim_and_survivor(cluster):
    (victim,) = await until(lambda: [box for box in cluster.boxes if box.engine.paused])
    (survivor,) = [box for box in cluster.boxes if box is not victim]
    survivor.engine.go.set()
    return victim, survivor


async def strike(victim, fault):
    match fault:
        case "box dies":
            await victim.kill()
        case "box freezes":
            victim.line.open.clear()
        case "engine dies":
            await victim.engine.stop()
        case "engine hangs":
            victim.engine.alive.clear()


@pytest.mark.parametrize("fault", ["box dies", "box freezes", "engine dies", "engine hangs"])
async def test_sixteen_of_sixteen_streams_arrive_whole(cluster, fault):
    await cluster.start(boxes=2, **TEXT)

    async def read(number):
        async with cluster.ask.stream(f"{number} a PAUSE b c", max_tokens=10) as stream:
            pieces = []
            async for delta in stream:
                pieces.append(delta.content)
                seen.append(delta)
            return pieces, await stream.result()

    seen = []
    reading = asyncio.gather(*map(read, range(16)))
    await until(lambda: len(seen) == 32)
    victim, survivor = cluster.boxes
    await strike(victim, fault)
    survivor.engine.go.set()
    answers = await reading
    assert [pieces for pieces, _ in answers] == [[str(n), " a", " b", " c"] for n in range(16)]
    assert {(r.usage.prompt_tokens, r.usage.completion_tokens) for _, r in answers} == {(7, 4)}
    assert sorted(result.attempts for _, result in answers) == [1] * 8 + [2] * 8
    assert [body["max_tokens"] for body in survivor.engine.requests] == [10] * 8 + [8] * 8
    if fault == "box freezes":
        victim.line.open.set()
        await until(lambda: victim.engine.aborted == 8)


@pytest.mark.parametrize("can", [True, False])
async def test_reasoning_goes_on_only_where_the_template_allows(cluster, can):
    await cluster.start(continues=["content", "reasoning_content"] if can else ["content"])
    engine = cluster.boxes[0].engine
    scripts = iter(
        [chunk(reasoning="so"), chunk(reasoning=" then") + chunk(content="42") + ending()]
    )
    engine.scripts["x"] = lambda _: next(scripts)
    async with cluster.ask.stream("x") as stream:
        if not can:
            with pytest.raises(BoxOfflineError, match="no card can continue"):
                await stream.result()
            assert len(engine.requests) == 1
            return
        assert [(d.reasoning, d.content) async for d in stream] == [
            ("so", ""),
            (" then", ""),
            ("", "42"),
        ]
        assert (await stream.result()).reasoning == "so then"
    assert engine.requests[1]["messages"][-1]["reasoning_content"] == "so"


async def test_a_spent_budget_ends_the_answer_and_a_prefill_stays_one_turn(cluster):
    await cluster.start(**TEXT)
    engine = cluster.boxes[0].engine
    engine.scripts["x"] = lambda body: (
        chunk(content="!") + (ending() if len(engine.requests) > 2 else b"")
    )
    async with cluster.ask.stream("x", max_tokens=1) as stream:
        result = await stream.result()
    assert (result.content, result.finish_reason, len(engine.requests)) == ("!", "length", 1)
    counted = await cluster.ask.count_tokens("x")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (
        counted.usage.prompt_tokens,
        1,
    )
    async with cluster.ask.stream([*user("x"), {"role": "assistant", "content": "Oh"}]) as stream:
        assert (await stream.result()).content == "!!"
    assert engine.requests[2]["messages"][1:] == [{"role": "assistant", "content": "Oh!"}]


async def test_a_slow_engine_is_left_alone_until_it_falls_silent_mid_answer(cluster):
    cluster.limit(box_silence_s=0.3, engine_silence_s=1)
    await cluster.start(boxes=2, **TEXT)
    reading = asyncio.create_task(cluster.ask.chat("PAUSE read"))
    slow, other = await victim_and_survivor(cluster)
    await until(lambda: slow.box.cards[0].traffic.silent_s > 1.5)
    slow.engine.go.set()
    assert (await reading).attempts == 1
    for box in (slow, other):
        box.engine.go.clear()
    async with cluster.ask.stream("one PAUSE two") as stream:
        await victim_and_survivor(cluster)
        assert ((await stream.result()).content, (await stream.result()).attempts) == ("one two", 2)


async def test_a_card_that_fails_every_request_cools_down_and_is_probed(cluster):
    cluster.limit(card_failures=2, box_grace_s=20)
    await cluster.start(boxes=2)
    bad = cluster.boxes[0]
    bad.engine.scripts |= dict.fromkeys(["x", "Hi"], (500, {"error": "CUDA error"}))
    while bad.box.cards[0].state != "cooling":
        assert (await cluster.ask.chat("x")).node == "b1"
    await cluster.serving(1)
    tried = len(bad.engine.requests)
    await asyncio.gather(*(cluster.ask.chat("x") for _ in range(5)))
    assert len(bad.engine.requests) == tried
    bad.engine.scripts.clear()
    await cluster.serving(2)


async def test_a_request_that_crashes_engines_never_takes_the_last_card(cluster):
    cluster.limit(box_silence_s=20, box_grace_s=20, quarantine_s=10, heartbeat_s=0.2)
    await cluster.start(boxes=2)
    poison = asyncio.create_task(cluster.ask.chat("PAUSE"))
    for _ in range(2):
        (crashing,) = await until(lambda: [b.engine for b in cluster.boxes if b.engine.paused])
        await crashing.stop()
        await cluster.serving(1)
        assert (await cluster.ask.chat("fine")).content == "fine"
        assert not any(box.engine.paused for box in cluster.boxes)
        if not poison.done():
            await crashing.start()
    with pytest.raises(ModelError, match="crashed twice"):
        await poison
    with pytest.raises(ModelError, match="quarantine_s"):
        await cluster.ask.chat("PAUSE")


@pytest.mark.parametrize("fault", ["engine dies", "engine hangs"])
async def test_a_request_that_flees_into_a_hung_engine_is_not_blamed(cluster, fault):
    await cluster.start(boxes=3)
    asking = asyncio.create_task(cluster.ask.chat("PAUSE innocent"))
    spared = list(cluster.boxes)
    for kind in (fault, "engine hangs"):
        (victim,) = await until(lambda: [box for box in spared if box.engine.paused])
        spared.remove(victim)
        await strike(victim, kind)
    spared[0].engine.go.set()
    result = await asking
    assert (result.content, result.node, result.attempts) == ("innocent", spared[0].box.node, 3)


async def test_a_drain_finishes_or_hands_over_takes_no_more_and_can_be_undone(cluster):
    cluster.limit(drain_s=0.3)
    await cluster.start(boxes=0)
    settings = {"trust_room": True}
    cluster.boxes = [await cluster.box(n, settings=settings, **TEXT) for n in ("b0", "b1")]
    await cluster.serving(2)
    async with cluster.ask.stream("one PAUSE two") as stream:
        victim, survivor = await victim_and_survivor(cluster)
        assert "handed to other" in await cluster.order("unload", victim.box.node, drain=True)
        assert [delta.content async for delta in stream] == ["one", " two"]
    await cluster.order("unload", survivor.box.node, drain=True)
    with pytest.raises(ModelUnavailableError):
        await cluster.ask.chat("hi", model="m")
    await cluster.order("unload", victim.box.node, drain=False)
    assert (await cluster.ask.chat("hi")).node == victim.box.node


async def test_a_stopping_box_and_gateway_finish_what_they_have(cluster):
    await cluster.start(boxes=2)
    http, body = await cluster.gateway(), {"messages": user("one PAUSE two")}
    answering = asyncio.create_task(http.post("/v1/chat/completions", json=body))
    victim, survivor = await victim_and_survivor(cluster)
    finishing = asyncio.gather(victim.role.service.finish(), cluster.gateway_role.finish())
    await cluster.serving(1)
    assert {(await cluster.ask.chat("hi")).node for _ in range(3)} == {survivor.box.node}
    assert not finishing.done()
    victim.engine.go.set()
    assert (await answering).headers["X-Aria-Node"] == victim.box.node
    await finishing


@pytest.mark.parametrize("plain", [False, True], ids=["our relay", "plain relay"])
@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_a_standby_adopts_the_requests_of_a_program_that_never_resends(cluster, plain, fault):
    await cluster.relay(plain=plain)
    line = await cluster.line()
    await cluster.bridge(rvs_url=[line.url])
    engine = (await cluster.box("b", slots=2)).engine
    cluster.ask = await cluster.client()
    await cluster.serving(1)
    program, spy = await cluster.program(), await cluster.program("&address=spy&role=bridges")
    async with cluster.ask.stream("one PAUSE two") as stream:
        await until(lambda: engine.paused == 1)
        asking = [asyncio.create_task(program.chat(f"PAUSE {n}")) for n in range(2)]
        await until(lambda: engine.paused == 2)
        cluster.limit(heartbeat_s=0.5)  # a new bridge takes over if it hears none for a heartbeat
        await cluster.bridge()  # after those requests, so it must be given them
        await until(lambda: [f for f in spy.frames if f["payload"].get("bridge", {}).get("lacks")])
        asking.append(asyncio.create_task(program.chat("PAUSE 2")))
        beats = len(spy.got("llm_cluster_models"))
        await until(lambda: len(spy.got("llm_cluster_models")) > beats + 6)
        line.accepting = False
        line.cut() if fault == "dies" else line.open.clear()
        engine.go.set()
        assert "".join([delta.content async for delta in stream]) == "one two"
    assert [answer["content"] for answer in await asyncio.gather(*asking)] == ["0", "1", "2"]
    line.accepting = True
    line.open.set()
    assert len(engine.requests) == 4
    assert (await program.chat("after"))["content"] == "after"


async def test_a_lone_bridge_recovers_what_boxes_hold_and_answers_nothing_twice(cluster):
    await cluster.start()
    program, box = await cluster.program(), cluster.boxes[0]
    await program.chat("before")
    asking = asyncio.create_task(program.chat("PAUSE held"))
    async with cluster.ask.stream("one PAUSE two") as stream:
        await anext(stream)
        await until(lambda: box.engine.paused == 2)
        await stop(cluster.bridge_task)
        box.engine.go.set()
        await until(lambda: not box.box.cards[0].in_flight)
        await cluster.bridge()
        assert [delta.content async for delta in stream] == [" two"]
    await asking
    await program.models()
    assert [answer["content"] for answer in program.got("llm_cluster_response")] == [
        "before",
        "held",
    ]
    assert len(box.engine.requests) == 3


async def test_a_drain_can_be_undone_while_it_is_still_waiting(cluster):
    await cluster.start(boxes=0)
    engine = (await cluster.box("b", settings={"trust_room": True})).engine
    await cluster.serving(1)
    running = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    await until(lambda: engine.paused)
    draining = asyncio.create_task(cluster.order("unload", drain=True))
    await cluster.serving(0)
    await cluster.order("unload", drain=False)
    with pytest.raises(RequestCancelledError):
        await draining
    assert (await cluster.ask.chat("new")).content == "new"
    engine.go.set()
    assert (await running).attempts == 1
