"""The official SDK on /v1/messages."""

import asyncio

import anthropic
import pytest

from tests.support.dialects import CITY, MESSAGES, anthropic_sdk, events_of, serve
from tests.support.engine import chunk, event
from tests.support.peers import user
from tests.support.waiting import until

ASK = {"model": "m", "max_tokens": 100}
TOOLS = [{"name": "weather", "input_schema": CITY}]


async def both_ways(messages, /, **request):
    async with messages.stream(**request) as events:
        return await events.get_final_message(), await messages.create(**request)


async def test_a_tool_round_trip_keeps_the_thinking_whether_displayed_or_not(cluster):
    _, engine = await serve(cluster)
    messages = (await anthropic_sdk(cluster)).messages
    for display, shown in [("summarized", "Two cities."), ("omitted", "")]:
        request = ASK | {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
        for first in await both_ways(messages, **request, messages=user("weather?")):
            thought, text, *calls = first.content
            assert (thought.thinking, text.text) == (shown, "Let me look.")
            assert [call.input for call in calls] == [{"city": "Paris"}, {"city": "Köln"}]
            assert first.stop_reason == "tool_use"
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": "sun"} for c in calls
            ]
            history = [*user("weather?"), {"role": "assistant", "content": first.content}]
            second = await messages.create(**request, messages=history + user(results))
            assert (second.content[0].text, second.stop_reason) == ("sun", "end_turn")
            _, turn, *answers = engine.requests[-1]["messages"]
            assert turn["reasoning_content"] == "Two cities."
            assert [c["id"] for c in turn["tool_calls"]] == [a["tool_call_id"] for a in answers]


async def test_events_stop_reasons_usage_models_and_the_sdks_errors(cluster):
    http, engine = await serve(cluster, {"wrapper_api_key": "k"}, models=["m", "n", "o"])
    sdk = await anthropic_sdk(cluster, "k")
    assert [model.id async for model in sdk.models.list(limit=2)] == ["m", "n", "o"]
    assert (await sdk.models.retrieve("m")).max_input_tokens == 4096

    body = MESSAGES.body("one", stream=True)
    answer = await http.post(f"{MESSAGES.path}?beta=true", json=body, headers={"x-api-key": "k"})
    assert [e["type"] async for e in events_of(answer)] == [
        *("message_start", "ping", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    counts = {"prompt_tokens": 30, "completion_tokens": 2}
    counts["prompt_tokens_details"] = {"cached_tokens": 24}
    engine.scripts["cached"] = chunk("length", content="x") + event({"usage": counts})
    for message in await both_ways(sdk.messages, **ASK, messages=user("cached")):
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
            6,
            24,
            2,
        )
        assert message.stop_reason == "max_tokens"
    for message in await both_ways(sdk.messages, **ASK, messages=user("silent")):
        assert [block.text for block in message.content] == [""]

    for client, change, error, kind in [
        (sdk, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        (sdk, {"max_tokens": -2}, anthropic.BadRequestError, "invalid_request_error"),
        (sdk, {"messages": user("crash")}, anthropic.InternalServerError, "api_error"),
        (sdk, {"messages": user("give up")}, anthropic.APIStatusError, "api_error"),
        (sdk.with_options(api_key="x"), {}, anthropic.AuthenticationError, "authentication_error"),
    ]:
        with pytest.raises(error) as refused:
            await both_ways(client.messages, **ASK | {"messages": user("hi")} | change)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", kind)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await sdk.models.retrieve("other")


async def test_40_counts_are_answered_while_every_slot_is_busy(cluster):
    http, engine = await serve(cluster, slots=1)
    messages = (await anthropic_sdk(cluster)).messages
    await http.post(MESSAGES.path, json=MESSAGES.body("one PAUSE", stream=True))
    await until(lambda: engine.paused)
    counts = await asyncio.gather(
        *(messages.count_tokens(model="m", messages=user("w " * n + "end")) for n in range(40))
    )
    assert [count.input_tokens for count in counts] == list(range(1, 41))
    assert (engine.paused, len(engine.requests)) == (1, 1)


async def test_a_limit_of_0_fills_the_prompt_cache_and_gives_no_answer(cluster):
    _, engine = await serve(cluster)
    claude = await anthropic_sdk(cluster)
    request = {"model": "m", "max_tokens": 0, "messages": user("one two")}
    whole = await claude.messages.create(**request)
    assert (whole.content, whole.stop_reason, whole.usage.output_tokens) == ([], "max_tokens", 0)
    assert (engine.requests[-1]["max_tokens"], whole.usage.input_tokens > 0) == (1, True)
    async with claude.messages.stream(**request) as stream:
        assert await stream.get_final_text() == ""
