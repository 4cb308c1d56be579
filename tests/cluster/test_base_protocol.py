"""What programs of the base protocol see, through our relay and through a plain one."""

import asyncio
import json

import pytest

from tests.support.peers import BASE_TYPES, BaseProtocolBox, user
from tests.support.waiting import stop, until
from tokenroom import BoxOfflineError

pytestmark = pytest.mark.parametrize("plain", [False, True], ids=["our relay", "plain relay"])


async def test_list_and_request_have_exactly_the_fixed_shapes(cluster, plain):
    await cluster.start(plain=plain)
    program, engine = await cluster.program(), cluster.boxes[0].engine
    (model,) = await program.models()
    assert (model["model"], model["ctx"], model["available"]) == ("m", 4096, 1)
    assert model["cards"][0].keys() == {"node", "instanceId", "gpu", "gpuName", "state"}
    answer = await program.chat("one two", future_field=1)
    expected = {"ok": True, "content": "one two", "model": "m", "node": "b0", "attempts": 1}
    assert answer.items() >= expected.items()
    assert answer["gpu"] == model["cards"][0]["gpu"]
    usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
    assert answer["usage"].items() >= usage.items()
    assert isinstance(answer["elapsedMs"], int)
    assert "tool_calls" not in answer
    assert (engine.requests[0]["max_tokens"], engine.requests[0]["temperature"]) == (512, 0.7)
    assert all(frame["type"] in BASE_TYPES and frame["timestamp"] for frame in program.frames)
    assert not any("to" in f for f in program.frames if f["type"] == "llm_cluster_response")


async def test_a_request_id_is_any_string_and_may_be_used_again(cluster, plain):
    await cluster.start(plain=plain)
    program = await cluster.program()
    for request_id in ["", 'ü \n"', "x" * 10_000]:
        for count, text in enumerate(["first", "second"], 1):
            await program.send(
                "llm_cluster_request", {"requestId": request_id, "messages": user(text)}
            )
            answer = await program.expect("llm_cluster_response", request_id, count)
            assert answer["content"] == text


async def test_another_box_takes_over(cluster, plain):
    await cluster.start(boxes=2, plain=plain)
    answering = asyncio.create_task((await cluster.program()).chat("one PAUSE two"))
    (victim,) = await until(lambda: [box for box in cluster.boxes if box.engine.paused])
    (survivor,) = [box for box in cluster.boxes if box is not victim]
    await victim.kill()
    survivor.engine.go.set()
    answer = await answering
    assert (answer["content"], answer["node"]) == ("one two", survivor.box.node)
    assert answer["attempts"] == 2


async def test_bad_requests_are_refused_while_another_runs_on(cluster, plain):
    await cluster.start(plain=plain)
    program, engine = await cluster.program(), cluster.boxes[0].engine
    running = asyncio.create_task(program.chat("one PAUSE two"))
    await until(lambda: engine.paused)
    for fields in [
        {"messages": []},
        {"messages": {"role": "user"}},
        {"messages": [None]},
        {"model": ["m"]},
        {"max_tokens": "many"},
        {"tools": "hammer"},
        {"resumeFrom": -1},
        {"messages": user("x" * ((16 << 20) - 1000))},
    ]:
        assert (await program.chat("hi", **fields))["errorCode"] == "bad_request"
    deep = {"requestId": "deep", "messages": user("hi"), "x": json.loads("[" * 200 + "]" * 200)}
    await program.send("llm_cluster_request", deep)
    if not plain:  # through a plain relay it is dropped
        assert "json_depth" in (await program.expect("llm_cluster_response", "deep"))["error"]
    for kind in BASE_TYPES:
        await program.send(kind, {"requestId": "junk", "models": 5, "ok": [], "job": 1, "seq": {}})
    assert (await program.expect("llm_cluster_response", "junk"))["errorCode"] == "bad_request"
    engine.go.set()
    assert (await running)["content"] == "one two"
    assert len(engine.requests) == 1


async def test_boxes_answer_direct_messages_without_a_bridge(cluster, plain):
    await cluster.start(plain=plain)
    await cluster.box("other", models=["n"])
    await cluster.box("empty", models=[])
    await cluster.serving(1, "n")
    await stop(cluster.bridge_task)
    program = await cluster.program()
    await program.send("llm_models_request", {"requestId": "all"})
    await program.expect("llm_models", "all", count=3)
    reports = {report["instanceId"]: report for report in program.got("llm_models", "all")}
    assert reports["llm@b0"]["models"][0].keys() >= {"model", "gpu", "gpuName", "ctx", "state"}

    answer = await program.direct("hi", model="n")
    expected = {"ok": True, "content": "hi", "model": "n", "instanceId": "llm@other"}
    assert answer.items() >= expected.items()
    assert answer.keys() >= {"tool_calls", "node", "gpu", "usage", "elapsedMs"}
    wrong = await program.direct("hi", model="n", targetInstance="llm@b0")
    assert (wrong["errorCode"], wrong["loadedModels"]) == ("model_not_loaded", ["m"])
    empty = await program.direct("hi", model="n", targetInstance="llm@empty")
    assert empty["errorCode"] == "no_model_loaded"
    assert len([answer for answer in program.got("llm_response") if "ok" in answer]) == 3


async def test_a_box_of_the_base_protocol_is_polled_used_and_failed_over_from(cluster, plain):
    await cluster.start(boxes=0, plain=plain)
    old = await cluster.program(kind=BaseProtocolBox)
    await cluster.serving(1)
    async with cluster.ask.stream("hi") as stream:
        assert [delta.content async for delta in stream] == ["old: hi"]
    answering = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    await old.expect("llm_request", count=2)
    (await cluster.box("new")).engine.go.set()
    await cluster.serving(2)
    await old.close()
    result = await answering
    assert (result.node, result.attempts) == ("new", 2)


async def test_a_stream_arrives_in_pieces_or_through_a_plain_relay_in_one(cluster, plain):
    await cluster.start(plain=plain)
    async with cluster.ask.stream("one two") as stream:
        pieces = [delta.content async for delta in stream]
    assert pieces == (["one two"] if plain else ["one", " two"])


async def test_the_last_box_going_is_box_offline(cluster, plain):
    await cluster.start(plain=plain)
    answering = asyncio.create_task(cluster.ask.chat("PAUSE"))
    await until(lambda: cluster.boxes[0].engine.paused)
    await cluster.boxes[0].kill()
    with pytest.raises(BoxOfflineError, match="b0"):
        await answering
    assert await cluster.ask.models() == []


async def test_a_programs_own_fields_are_never_taken_for_ours(cluster, plain):
    await cluster.start(plain=plain)
    program, own = await cluster.program(), {"seq": 0, "job": "nightly", "gpu": 0, "model": "m"}
    for kind in ("llm_cluster_", "llm_"):
        for count, text in enumerate(["first", "second"], 1):
            await program.send(f"{kind}request", {"requestId": "r", "messages": user(text), **own})
            assert (await program.expect(f"{kind}response", "r", count))["content"] == text
