"""An agent's run when a box, a tool or a tool server misbehaves."""

import asyncio
import json

import openai
import pytest

from tests.support.agents import Lamps, ask, house, post, say, start
from tests.support.dialects import CHAT, call, events_of
from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.waiting import stop, until


@pytest.fixture
def lamps(tmp_path):
    return Lamps(tmp_path)


def once(tool, **arguments):
    return [say("", call(0, tool, **arguments)), say("Done.")]


def stalling(pieces, stall_at, stalled):
    """A turn that stalls before one of its pieces, the first time. It continues a begun answer."""

    async def turn(body):
        last = body["messages"][-1]
        words_begun = len(last["content"].split()) if last["role"] == "assistant" else 0
        for number, piece in list(enumerate(pieces))[words_begun:]:
            if number == stall_at and not stalled.is_set():
                stalled.set()
                await asyncio.Future()
            yield piece

    return turn


def pieces_of(text, tool=None):
    if tool is None:
        return [chunk(content=text), chunk(content=" now."), ending()]
    half = chunk(tool_calls=[{"index": 0, "function": {"name": tool, "arguments": "{"}}])
    rest = chunk(tool_calls=[{"index": 0, "function": {"arguments": "}"}}])
    return [chunk(content=text), half, rest, ending()]


TURNS = [pieces_of("First.", "lamp_on"), pieces_of("Second.", "lamp_off"), pieces_of("Done")]
# Before a turn's text, after it, within its call, and after its whole call.
PHASES = [(turn, piece) for turn, pieces in enumerate(TURNS) for piece in range(len(pieces))]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("turn", "piece"), PHASES)
async def test_a_box_killed_in_any_phase_leaves_one_whole_answer(
    cluster, lamps, turn, piece, stream
):
    stalled = asyncio.Event()
    plan = [
        stalling(pieces, piece if n == turn else None, stalled) for n, pieces in enumerate(TURNS)
    ]
    agents = house({"lamps": lamps.config()})
    http, _ = await start(cluster, plan, agents, boxes=2, continues=("content",))
    answer = asyncio.create_task(ask(http, stream=stream))
    await until(stalled.is_set)
    (busy,) = [box for box in cluster.boxes if box.engine.running]
    await busy.kill()
    assert await answer == "First.\n\nSecond.\n\nDone now."
    assert lamps.calls == ["lamp_on", "lamp_off"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tools", [("wait", "lamp_on"), ("lamp_on", "wait")])
async def test_a_box_killed_while_a_tool_runs_leaves_one_whole_answer(
    cluster, lamps, tools, stream
):
    plan = [*(say("", call(0, tool)) for tool in tools), say("Done.")]
    http, _ = await start(cluster, plan, house({"lamps": lamps.config()}), boxes=2)
    answer = asyncio.create_task(ask(http, stream=stream))
    await until(lambda: "wait" in lamps.calls)
    await max(cluster.boxes, key=lambda box: len(box.engine.requests)).kill()
    lamps.notes.with_suffix(".go").touch()
    assert (await answer, lamps.calls) == ("Done.", list(tools))


async def test_a_react_turn_starts_over_if_no_card_can_continue_it(cluster, lamps):
    stalled = asyncio.Event()
    action = [chunk(content="Action: lamp_on\n"), chunk(content="Action Input: {}"), ending()]
    plan = [stalling(action, 1, stalled), say("Final Answer: Done.")]
    http, _ = await start(cluster, plan, house({"lamps": lamps.config()}, kind="react"), boxes=2)
    async with post(http, stream=True) as response:
        await until(stalled.is_set)
        await next(box for box in cluster.boxes if box.engine.running).kill()
        assert CHAT.text_in([event async for event in events_of(response)]) == "Done."
    assert lamps.calls == ["lamp_on"]


async def test_an_sdk_does_not_retry_a_run_that_has_called_a_tool(cluster, lamps):
    plan = [say("", call(0, "lamp_on")), (500, {"error": "oops"})]
    await start(cluster, plan, house({"lamps": lamps.config()}))
    async with openai.AsyncOpenAI(base_url=f"{cluster.gateway_url}/v1", api_key="any") as client:
        with pytest.raises(openai.InternalServerError):
            await client.chat.completions.create(model="house", messages=user("Light!"))
    assert lamps.calls == ["lamp_on"]


@pytest.mark.parametrize(
    ("tool", "result"),
    [
        ("fail", "Error: The fuse is out."),
        ("garble", "Error: The server's answer cannot be read."),
        ("ignore", "Error: No result came within 0.3 s (limit tool_call_s)."),
    ],
)
async def test_a_tools_error_is_its_result_and_its_server_goes_on(cluster, lamps, tool, result):
    cluster.limit(tool_call_s=0.3 if tool == "ignore" else 30)
    http, engine = await start(cluster, once(tool), house({"lamps": lamps.config()}))
    for _ in range(2):
        assert await ask(http) == "Done."
        assert engine.results()[0].startswith(result)
    assert len(lamps.noted("started")) == 1


@pytest.mark.parametrize(
    ("tool", "cause"),
    [("hang", "tool_call_s"), ("die", "status 3"), ("flood_for_ever", "tool_message_bytes")],
)
async def test_a_server_that_hangs_dies_or_floods_is_replaced(cluster, lamps, tool, cause):
    if tool == "hang":
        cluster.limit(tool_call_s=1, tool_start_s=2)
    http, engine = await start(cluster, once(tool), house({"lamps": lamps.config()}))
    assert await ask(http) == "Done."
    assert cause in engine.results()[0]
    assert "may or may not" in engine.results()[0]
    await until(lambda: len(lamps.noted("started")) == 2)
    await until(lambda: lamps.living() == lamps.noted("pid")[-1:])
    engine.plan = once("lamp_on")
    await ask(http)
    assert (engine.results(), lamps.calls) == (["The lamp in hall is on."], [tool, "lamp_on"])


async def test_a_long_result_is_cut_and_cut_further_until_it_fits(cluster, lamps):
    def last(body):
        if len(body["messages"][-1]["content"]) < 3000:
            return say("Done.")
        return 400, {"error": {"code": 400, "n_prompt_tokens": 9100, "n_ctx": 8192}}

    plan = [say("", call(0, "flood", size=5_000_000)), last]
    http, engine = await start(cluster, plan, house({"lamps": lamps.config()}), ctx=8192)
    assert await ask(http, stream=True) == "Done."
    sent = [request["messages"][-1]["content"] for request in engine.requests[1:]]
    assert [text.count("x") for text in sent] == [16_000, 8000, 4000, 2000]
    assert all("cut off" in text for text in sent)
    assert lamps.calls == ["flood"]


@pytest.mark.parametrize(
    ("vision", "most", "result"),
    [(True, 999, "[Image]"), (False, 999, "cannot read it"), (True, 9, "tool_image_bytes")],
)
async def test_a_picture_reaches_a_model_that_can_see(cluster, lamps, vision, most, result):
    cluster.limit(tool_image_bytes=most)
    props = {"chat_template_caps": {"supports_tools": True}, "modalities": {"vision": vision}}
    agents = house({"lamps": lamps.config()})
    http, engine = await start(cluster, once("picture"), agents, props=props)
    assert await ask(http) == "Done."
    sent = json.dumps(engine.requests[-1])
    assert (result in sent, "base64" in sent) == (True, result == "[Image]")


async def test_a_broken_picture_is_left_out(cluster, lamps):
    props = {"chat_template_caps": {"supports_tools": True}, "modalities": {"vision": True}}
    plan = once("picture", data="bm8gcGljdHVyZQ==")
    http, engine = await start(cluster, plan, house({"lamps": lamps.config()}), props=props)
    assert await ask(http) == "Done."
    assert "Image left out" in engine.results()[0]


async def test_a_run_has_a_time_limit(cluster, lamps):
    cluster.limit(agent_run_s=1)
    http, _ = await start(cluster, once("ignore"), house({"lamps": lamps.config()}))
    response = await post(http)
    assert (response.status, "agent_run_s" in await response.text()) == (504, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_the_tool_and_the_run(cluster, lamps, stream):
    http, engine = await start(cluster, once("ignore"), house({"lamps": lamps.config()}))
    asking = asyncio.create_task(ask(http, stream=stream))
    await until(lambda: lamps.calls)
    await stop(asking)
    await until(lambda: "notifications/cancelled" in lamps.noted("notification"))
    assert len(engine.requests) == 1


async def test_a_server_that_is_down_disturbs_nothing_else(cluster, lamps, tmp_path):
    broken = Lamps(tmp_path, "broken")
    broken.notes.with_suffix(".broken").touch()
    bad = broken.config(["lamp_off"], env={"LAMP_KEY": "s3cret"})
    agents = house({"lamps": lamps.config(["lamp_on", "lamp_dim"]), "bad": bad})
    agents["dark"] = {"model": "m", "servers": {"bad": bad}}
    agents["typo"] = {"model": "m", "servers": {"a": {"command": "no-such-program", "tools": "x"}}}
    http, engine = await start(cluster, once("lamp_on"), agents)

    response = await post(http)
    assert response.headers["x-tokenroom-left-out"] == "lamp_dim, lamp_off"
    assert "out of order right now: lamp_dim, lamp_off" in str(engine.requests[-1]["messages"])
    assert (await post(http, model="m")).status == 200
    for name, cause in (("dark", "exited with status 1"), ("typo", "cannot be started")):
        response = await post(http, model=name)
        assert (response.status, cause in await response.text()) == (503, True)

    broken.notes.with_suffix(".broken").unlink()
    engine.plan = once("lamp_off")
    assert await ask(http, model="dark") == "Done."
    assert broken.calls == ["lamp_off"]


async def test_a_server_that_never_answers_is_given_up(cluster):
    cluster.limit(tool_start_s=0.2)
    servers = {"mute": {"command": ["sh", "-c", "cat >/dev/null"], "tools": ["x"]}}
    http, _ = await start(cluster, once("x"), house(servers))
    assert "tool_start_s" in await (await post(http)).text()


async def test_a_server_gets_its_own_variables_and_none_of_ours(cluster, lamps, monkeypatch):
    for name in ("RVS_TOKEN", "WRAPPER_API_KEY", "TOKENROOM_ENGINE_API_KEY", "HF_TOKEN", "MY_KEY"):
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("SSL_CERT_DIR", "certificates")  # `uvx` needs it behind a private CA
    agents = house({"lamps": lamps.config(env={"LAMP_KEY": "its own"})})
    http, engine = await start(cluster, once("environment"), agents)
    await ask(http)
    seen = json.loads(engine.results()[0])
    assert (seen["LAMP_KEY"], seen["SSL_CERT_DIR"]) == ("its own", "certificates")
    assert "s3cret" not in engine.results()[0]


async def test_a_gateway_that_stops_leaves_no_process(cluster, lamps):
    http, _ = await start(cluster, once("hang"), house({"lamps": lamps.config()}))
    asking = asyncio.create_task(ask(http))
    await until(lambda: len(lamps.living()) == 2)
    await stop(cluster.gateway_task)
    await asyncio.gather(asking, return_exceptions=True)
    await until(lambda: not lamps.living())
