"""The official SDK on /v1/responses."""

import itertools
import json

import openai
import pytest
from openai.types.responses import Response

from tests.support.dialects import RESPONSES, WEATHER, call, events_of, openai_sdk, serve
from tests.support.engine import ending
from tests.support.peers import user

TOOLS = [{"type": "function", "strict": False, **WEATHER}]


def text_item(kind):
    return [
        *("output_item.added", "content_part.added"),
        *(f"{kind}.delta", f"{kind}.done", "content_part.done", "output_item.done"),
    ]


def call_item(kind):
    return ["output_item.added", f"{kind}.delta", f"{kind}.done", "output_item.done"]


async def checked_events(http, text, **fields):
    """The kinds of event, repeats merged, and the last response."""
    answer = await http.post(RESPONSES.path, json=RESPONSES.body(text, stream=True, **fields))
    events = [event async for event in events_of(answer)]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    response = events[-1]["response"]
    for event in events:
        if "output_index" in event:
            item = response["output"][event["output_index"]]
            assert (event.get("item_id") or event["item"]["id"]) == item["id"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == response["output"]
    kinds = (event["type"].removeprefix("response.") for event in events)
    return [kind for kind, _ in itertools.groupby(kinds)], response


async def test_every_item_and_part_is_opened_and_closed_by_its_own_events(cluster):
    http, _ = await serve(cluster)
    start, message = ["created", "in_progress"], text_item("output_text")
    kinds, response = await checked_events(http, "weather?", tools=TOOLS)
    calls = 2 * call_item("function_call_arguments")
    assert kinds == [*start, *text_item("reasoning_text"), *message, *calls, "completed"]
    assert Response.model_validate(response).output_text == "Let me look."
    kinds, response = await checked_events(http, "cut off")
    assert kinds == [*start, *message, "incomplete"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    kinds, response = await checked_events(http, "give up")
    assert (kinds, response["error"]["code"]) == ([*start, *message, "failed"], "server_error")
    kinds, response = await checked_events(http, "overflow")
    assert (kinds, response["error"]["code"]) == ([*start, "failed"], "context_length_exceeded")
    assert Response.model_validate((await checked_events(http, "silent"))[1]).output_text == ""


async def test_a_tool_round_trip_and_the_sdks_errors(cluster):
    _, engine = await serve(cluster)
    responses = (await openai_sdk(cluster)).responses
    request = {"model": "m", "input": "weather?", "tools": TOOLS}
    async with responses.stream(**request) as events:
        streamed = await events.get_final_response()
    for first in (streamed, await responses.create(**request)):
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.usage.input_tokens) == ("Two cities.", 7)
        assert [json.loads(c.arguments)["city"] for c in calls] == ["Paris", "Köln"]
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "sun"} for c in calls
        ]
        history = [*user("weather?"), *first.output, *results]
        assert (await responses.create(**request | {"input": history})).output_text == "sun"
        _, turn, *answers = engine.requests[-1]["messages"]
        assert (turn["reasoning_content"], turn["content"]) == ("Two cities.", "Let me look.")
        assert [c["id"] for c in turn["tool_calls"]] == [a["tool_call_id"] for a in answers]
    assert (await responses.input_tokens.count(model="m", input="one two")).input_tokens == 2
    with pytest.raises(openai.BadRequestError) as refused:
        await responses.create(**request, conversation="conv_1")
    assert refused.value.param == "conversation"
    with pytest.raises(openai.NotFoundError):
        await responses.create(model="other", input="hi", stream=True)


async def test_the_kinds_of_tool_that_codex_offers(cluster):
    http, engine = await serve(cluster)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "Outside.", "tools": TOOLS},
        {"type": "web_search", "external_web_access": False},
    ]
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    engine.scripts["go"] = call(0, "patch", input="+x") + call(1, "sky__weather") + ending()
    kinds, response = await checked_events(http, "go", tools=tools, **extras)
    assert kinds[2:6] == call_item("custom_tool_call_input")
    patch, weather = Response.model_validate(response).output
    assert (patch.input, weather.namespace, weather.name) == ("+x", "sky", "weather")
    assert response["tools"] == tools[:2]
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": weather.call_id, "output": "sun"},
    ]
    body = {"input": [*user("go"), *response["output"], *results], "tools": tools}
    answer = await http.post(RESPONSES.path, json=body)
    assert answer.headers["X-Tokenroom-Left-Out"] == "web_search"
    sent = engine.requests[-1]
    assert "start: PATCH" in sent["tools"][0]["function"]["description"]
    assert [c["function"] for c in sent["messages"][1]["tool_calls"]] == [
        {"name": "patch", "arguments": '{"input":"+x"}'},
        {"name": "sky__weather", "arguments": "{}"},
    ]
