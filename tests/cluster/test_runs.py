"""A request's life on a box: which model it means, its deadline, and its abort."""

import asyncio

import pytest

from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import RequestTimeoutError
from tokenroom_gateway.keys import KeyStore

TOOLS = [{"type": "function", "function": {"name": "write"}}]
LONG = " ".join(["w"] * 60)
CAN_CHAT = {"chat_template_caps": {"supports_tools": True}, "chat_template": "{{ tools }}"}


def call_pieces(text):
    yield chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "write"}}])
    for char in f'{{"text": "{text}"}}':
        yield chunk(tool_calls=[{"index": 0, "function": {"arguments": char}}])


def leaked_call_pieces(text):
    yield chunk(content='<tool_call>{"name": "write", "arguments": ')
    for char in f'{{"text": "{text}"}}':
        yield chunk(content=char)
    yield chunk(content="}</tool_call>")


async def steadily(pieces):
    for piece in pieces:
        yield piece
        await asyncio.sleep(0.1)  # the engine's pace
    yield ending("tool_calls")


@pytest.mark.parametrize("pieces", [call_pieces, leaked_call_pieces])
@pytest.mark.slow
async def test_a_tool_call_may_take_longer_than_the_deadline_if_it_keeps_coming(cluster, pieces):
    cluster.limit(deadline_s=1.5)
    await cluster.start(props=CAN_CHAT)
    box = cluster.boxes[0]
    box.engine.scripts["go"] = lambda _: steadily(pieces("x" * 15))
    program, http = await cluster.program("&address=p"), await cluster.http(box.url)
    body = {"messages": user("go"), "tools": TOOLS, "stream": True}

    async def through_the_client():
        async with cluster.ask.stream("go", tools=TOOLS) as stream:
            return [delta async for delta in stream], await stream.result()

    async def over_the_boxs_own_port():
        return await (await http.post("/v1/chat/completions", json=body)).text()

    (deltas, result), raw, events = await asyncio.gather(
        through_the_client(),
        program.ask("llm_cluster_request", "llm_cluster_response", body, from_="p"),
        over_the_boxs_own_port(),
    )
    assert (deltas, result.attempts, result.elapsed_ms > 1500) == ([], 1, True)
    assert "x" * 15 in result.tool_calls[0].function.arguments
    assert raw["ok"] and program.got("llm_cluster_chunk") == []  # it did not ask for progress
    assert "x" * 15 in events
    with pytest.raises(RequestTimeoutError):  # only a stream's deadline is renewed
        await cluster.ask.chat("go", tools=TOOLS)


async def test_a_drain_also_ends_the_requests_that_wait_for_the_pool(cluster):
    cluster.limit(drain_s=0.2)
    await cluster.start(boxes=0)
    box = await cluster.box("b", settings={"trust_room": True}, slots=4, ctx=100)
    await cluster.serving(1)
    (card,), program = box.box.cards, await cluster.program()
    card.shares_context = True
    running = asyncio.create_task(program.direct(f"PAUSE {LONG}"))
    await until(lambda: box.engine.paused)
    waiting = asyncio.create_task(program.direct(f"PAUSE {LONG} too"))
    await until(lambda: card.in_flight == 2)
    assert "is drained" in await cluster.order("unload", drain=True)
    assert (card.in_flight, card.failures) == (0, 0)
    assert [(await task)["errorCode"] for task in (running, waiting)] == [
        "box_offline",
        "overloaded",
    ]
    assert len(box.engine.requests) == 1


async def test_an_unnamed_request_gets_the_only_model_that_can_do_it_on_every_path(cluster):
    await cluster.start(boxes=0)
    chat = await cluster.engine(models=["talker"], props=CAN_CHAT)
    embedder = await cluster.engine(models=["vectors"], embedding=True)
    box = await cluster.box("b", chat, {"engines": [chat.url, embedder.url]})
    await cluster.serving(1, "talker")
    await cluster.serving(1, "vectors")
    assert (await cluster.ask.chat("hi")).model == "talker"
    assert (await cluster.ask.embed("hi")).model == "vectors"
    assert (await (await cluster.program()).direct("hi"))["model"] == "talker"
    key = KeyStore(cluster.home).add("both", models=["talker", "vectors"], concurrency=None)
    for http in (await cluster.gateway(), await cluster.http(box.url)):
        headers = {"Authorization": f"Bearer {key}"}
        answer = await http.post(
            "/v1/chat/completions", json={"messages": user("hi")}, headers=headers
        )
        assert (await answer.json())["model"] == "talker"
