"""Every body and event, checked against the types of its vendor's SDK."""

import asyncio
import json
from datetime import UTC, datetime

import anthropic
import ollama
import openai
import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.dialects import (
    CHAT,
    CITY,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    TOOLS,
    WEATHER,
    anthropic_sdk,
    call,
    events_of,
    ollama_sdk,
    openai_sdk,
    serve,
)
from tests.support.engine import chunk, ending
from tests.support.peers import user

ABLE = {"chat_template_caps": {"supports_tools": True}, "chat_template": "<think>"}
SCRIPTS = {
    "odd end": chunk(content="a") + ending("eos_token"),
    "patch": call(0, "patch", input="+x") + ending(),
    "json": chunk(content='{"city": "Rome"}') + ending(),
    "call": call(0, "weather", city="Rome") + ending(),
}
PROMPTS = ("one two", "cut off", "silent", "odd end")
CHATS = [
    *({"messages": user(text)} for text in PROMPTS),
    {"messages": user("weather?"), "tools": TOOLS, "n": 2},
    {"messages": user("weather?"), "functions": [WEATHER]},
    {"messages": user("one two"), "logprobs": True, "top_logprobs": 2},
]
FUNCTION = {"type": "function", "name": "weather"}
RESPONSE_REQUESTS = [
    *({"input": text} for text in PROMPTS),
    {"input": "weather?", "tools": [FUNCTION | WEATHER, {"type": "web_search"}]},
    {"input": "call", "tools": TOOLS, "tool_choice": TOOLS[0], "reasoning": {"effort": "off"}},
    {
        "input": "call",
        "tools": [FUNCTION, {"type": "namespace", "name": "sky", "tools": [FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]},
    },
    {"input": "patch", "tools": [{"type": "custom", "name": "patch"}], "instructions": "Go."},
    {"input": "json", "text": {"format": {"type": "json_schema", "schema": CITY}}, "store": False},
    {"input": "one two", "top_logprobs": 2, "metadata": {"a": "b"}, "temperature": 0},
]
ANTHROPIC_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


async def start(cluster):
    http, engine = await serve(cluster, props=ABLE)
    engine.scripts |= SCRIPTS
    await cluster.box("e", models=["e"], embedding=True)
    await cluster.serving(1, "e")
    return http, engine


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions
async def test_openais_strict_sdk_takes_every_answer(cluster):
    http, _ = await start(cluster)
    sdk = await openai_sdk(cluster, strict=True)
    for request in CHATS:
        whole = await sdk.chat.completions.create(model="m", **request)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last = [
            c async for c in await sdk.chat.completions.create(model="m", **request, **options)
        ]
        assert last.usage == whole.usage
    for request in RESPONSE_REQUESTS:
        whole = await sdk.responses.create(model="m", **request)
        events = [e async for e in await sdk.responses.create(model="m", stream=True, **request)]
        assert events[-1].response.output_text == whole.output_text
    scores = whole.output[0].content[0].logprobs
    assert [(score.token, len(score.top_logprobs)) for score in scores] == [("one", 2), (" two", 2)]
    assert events[-1].response.output[0].content[0].logprobs == scores
    streamed = [e.logprobs for e in events if e.type == "response.output_text.delta"]
    assert [score.logprob for some in streamed for score in some] == [s.logprob for s in scores]

    completion = {"model": "m", "prompt": "a b >", "logprobs": 1, "n": 2}
    assert len((await sdk.completions.create(**completion)).choices) == 2
    answer = await http.post("/v1/completions", json=completion | {"stream": True})
    async for event in events_of(answer):
        event["choices"][0]["finish_reason"] = event["choices"][0]["finish_reason"] or "stop"
        Completion.model_validate(
            event
        )  # its type forgets that OpenAI too sends null until the end
    assert (await sdk.embeddings.create(model="e", input="a", encoding_format="float")).data
    assert [model.id async for model in sdk.models.list()] == ["e", "m"]

    with pytest.raises(openai.APIError, match="gave up") as failed:
        async for _ in await sdk.chat.completions.create(
            model="m", messages=user("give up"), stream=True
        ):
            pass
    ErrorObject.model_validate(failed.value.body)
    *_, last = [
        e async for e in await sdk.responses.create(model="m", input="give up", stream=True)
    ]
    assert (await sdk.responses.retrieve(last.response.id)).status == "failed"


async def test_anthropics_strict_sdk_and_ollamas_types_take_every_answer(cluster):
    await start(cluster)
    claude, llama = await anthropic_sdk(cluster), await ollama_sdk(cluster)
    for text in (*PROMPTS, "weather?"):
        tools = [{"name": "weather", "input_schema": CITY}]
        request = {"model": "m", "messages": user(text), "max_tokens": 9, "tools": tools}
        whole = await claude.messages.create(**request)
        async with claude.messages.stream(**request) as events:
            assert (await events.get_final_message()).stop_reason == whole.stop_reason
        for ask, prompt in [(llama.chat, user(text)), (llama.generate, text)]:
            *_, last = [line async for line in await ask("m", prompt, stream=True)]
            assert last.done_reason == (await ask("m", prompt)).done_reason
    scored = await llama.chat("m", user("one two"), logprobs=True, top_logprobs=1)
    assert [score.token for score in scored.logprobs] == ["one", " two"]
    assert (await claude.messages.count_tokens(model="m", messages=user("a"))).input_tokens == 1
    embedder, model = [model async for model in claude.models.list()]
    abilities = model.to_dict()["capabilities"]  # older SDKs have no type for them
    assert abilities["thinking"]["types"]["enabled"]["supported"]
    assert not abilities["image_input"]["supported"]
    assert not embedder.to_dict()["capabilities"]["structured_outputs"]["supported"]
    assert model.created_at == (await llama.list()).models[1].modified_at
    assert model.created_at > datetime(2020, 1, 1, tzinfo=UTC)


def check_event(dialect, event):
    if dialect is CHAT:
        ChatCompletionChunk.model_validate(event)
    elif dialect is RESPONSES:
        RESPONSE_EVENT.validate_python(event)
    elif dialect is not MESSAGES:
        is_chat = dialect.prompt_field == "messages"
        (ollama.ChatResponse if is_chat else ollama.GenerateResponse).model_validate(event)
    elif event != {"type": "ping"}:  # the SDK has no type for it
        ANTHROPIC_EVENT.validate_python(event)


async def test_keepalives_and_errors_have_their_types_too(cluster):
    cluster.limit(http_quiet_s=0.02)
    http, engine = await serve(cluster)
    answers = await asyncio.gather(
        *(http.post(d.path, json=d.body("PAUSE one", stream=True)) for d in DIALECTS)
    )
    streams = [events_of(answer) for answer in answers]
    for dialect, events in zip(DIALECTS, streams, strict=True):
        for _ in range(4):
            check_event(dialect, await anext(events))
    engine.go.set()
    for dialect, events in zip(DIALECTS, streams, strict=True):
        async for event in events:
            check_event(dialect, event)
    for fields in ({"model": "other"}, {"temperature": "hot"}, {}):
        for dialect in (CHAT, RESPONSES, MESSAGES):
            answer = await http.post(dialect.path, json=dialect.body("crash", **fields))
            body = json.loads(await answer.read())
            if dialect is MESSAGES:
                error = anthropic.types.ErrorResponse.model_validate(body)
                assert error.request_id == answer.headers["X-Request-Id"]
            else:
                assert ErrorObject.model_validate(body["error"]).model_fields_set >= {
                    "param",
                    "code",
                }
    answer = await http.post(MESSAGES.path, json=MESSAGES.body("give up", stream=True))
    *_, last = [event async for event in events_of(answer)]
    assert anthropic.types.ErrorResponse.model_validate(last).error.type == "api_error"
