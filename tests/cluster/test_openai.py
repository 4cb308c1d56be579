"""The official SDK on chat completions, models and embeddings."""

import json
import math

import openai
import pytest

from tests.support.dialects import CHAT, TOOLS, WEATHER, call, events_of, openai_sdk, serve
from tests.support.engine import ending, vector_of
from tests.support.peers import user


async def test_parallel_calls_and_reasoning_make_the_round_trip(cluster):
    _, engine = await serve(cluster)
    completions = (await openai_sdk(cluster)).chat.completions
    request = {"model": "m", "messages": user("weather?"), "tools": TOOLS}
    async with completions.stream(**request) as events:
        streamed = await events.get_final_completion()
    for completion in (streamed, await completions.create(**request)):
        message = completion.choices[0].message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
        cities = [json.loads(c.function.arguments)["city"] for c in message.tool_calls]
        assert cities == ["Paris", "Köln"]
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "sun"} for c in message.tool_calls
        ]
        messages = [*user("weather?"), message, *results]
        second = await completions.create(**request | {"messages": messages})
        assert second.choices[0].message.content == "sun"
        assert engine.requests[-1]["messages"][1]["reasoning_content"] == "Two cities."
        assert engine.requests[-1]["messages"][2:] == results
    quiet = await completions.create(**request, extra_body={"reasoning": {"exclude": True}})
    assert quiet.choices[0].message.model_extra == {}


async def test_reasoning_has_both_names_but_for_clients_that_would_read_both(cluster):
    http, _ = await serve(cluster)
    for agent, names in [
        ("OpenAI/JS 6.1", {"reasoning", "reasoning_content"}),
        ("Zed/0.230.1 (linux; x86_64)", {"reasoning_content"}),
        ("kimi-code-cli/1.0", {"reasoning_content"}),
        ("", {"reasoning_content"}),
    ]:
        for stream, count in [(False, 1), (True, 1), (True, 2)]:
            body = CHAT.body("weather?", stream, n=count)
            answer = await http.post(CHAT.path, json=body, headers={"User-Agent": agent})
            choices = [event["choices"][0] async for event in events_of(answer)]
            parts = [
                c.get("delta") or c.get("message", {}) for c in choices if c["index"] == count - 1
            ]
            for name in ("reasoning", "reasoning_content"):
                thought = "".join(part.get(name, "") for part in parts)
                assert thought == ("Two cities." if name in names else "")


async def test_legacy_functions_and_custom_tools_are_answered_in_their_own_shape(cluster):
    _, engine = await serve(cluster)
    completions = (await openai_sdk(cluster)).chat.completions
    legacy = {"model": "m", "messages": user("weather?"), "functions": [WEATHER]}
    (choice,) = (await completions.create(**legacy)).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    *_, called, last = [c.choices[0] async for c in await completions.create(**legacy, stream=True)]
    assert (last.finish_reason, called.delta.function_call.name) == ("function_call", "weather")
    engine.scripts["run"] = call(0, "shell", input="ls -l") + ending()
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    answer = await completions.create(model="m", messages=user("run"), tools=tools)
    assert answer.choices[0].message.tool_calls[0].custom.input == "ls -l"


async def test_embeddings_come_as_floats_or_base64_and_errors_as_the_sdks_classes(cluster):
    await serve(cluster, {"wrapper_api_key": "k"})
    await cluster.box("e", models=["e"], embedding=True, ctx=16)
    sdk = await openai_sdk(cluster, "k")
    await cluster.serving(1, "e")
    texts = ["one", "two three"]
    for encoding in ({}, {"encoding_format": "float"}):  # the SDK's own default is base64
        answer = await sdk.embeddings.create(model="e", input=texts, **encoding)
        assert ([entry.index for entry in answer.data], answer.usage.total_tokens) == ([0, 1], 3)
        for entry, raw in zip(answer.data, map(vector_of, texts), strict=True):
            assert entry.embedding == pytest.approx([x / math.hypot(*raw) for x in raw])
    (short,) = (await sdk.embeddings.create(model="e", input="one", dimensions=3)).data
    assert (len(short.embedding), math.hypot(*short.embedding)) == (3, pytest.approx(1))
    assert (await sdk.models.retrieve("e")).capabilities == ["embedding"]
    for given, words in [([[1, 2]], "token arrays"), ("word " * 20, "maximum context length")]:
        with pytest.raises(openai.BadRequestError, match=words) as refused:
            await sdk.embeddings.create(model="e", input=given)
        assert refused.value.param == "input"
    with pytest.raises(openai.NotFoundError):
        await sdk.models.retrieve("other")
    with pytest.raises(openai.InternalServerError, match="oops"):
        await sdk.chat.completions.create(model="m", messages=user("crash"))
    with pytest.raises(openai.AuthenticationError):
        await sdk.with_options(api_key="wrong").embeddings.create(model="e", input="one")
