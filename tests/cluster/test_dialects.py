"""What must hold in every dialect."""

import asyncio
import base64
import gzip
import json

import pytest

from tests.support.dialects import (
    CHAT,
    DIALECTS,
    MESSAGES,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    PNG,
    RESPONSES,
    anthropic_sdk,
    events_of,
    ollama_sdk,
    openai_sdk,
    serve,
)
from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.waiting import stop, until

OPENAI_OVERFLOW = (
    "This model's maximum context length is 8192 tokens. However, your messages resulted in "
    "9100 tokens. Please reduce the length of the messages."
)


async def streamed_text(http, dialect, text, **fields):
    answer = await http.post(dialect.path, json=dialect.body(text, stream=True, **fields))
    assert answer.status == 200, await answer.text()
    return dialect.text_in([event async for event in events_of(answer)])


async def message_of(dialect, answer):
    """Also checks that the error has the dialect's shape."""
    body = await answer.json()
    if dialect.path.startswith("/api/"):
        assert isinstance(body["error"], str)
        return body["error"]
    assert ("type" in body) == (dialect is MESSAGES)
    assert answer.status < 500 or body["error"]["type"] != "invalid_request_error"
    return body["error"]["message"]


async def test_an_overflow_has_the_wording_that_agents_look_for_and_a_limit_is_no_overflow(cluster):
    http, engine = await serve(cluster, ctx=16384)
    for dialect in DIALECTS:
        # A Responses stream reports it as an event.
        for stream in [False] if dialect is RESPONSES else [False, True]:
            answer = await http.post(dialect.path, json=dialect.body("overflow", stream))
            message = await message_of(dialect, answer)
            assert answer.status == 400
            if dialect is MESSAGES:
                assert message == "prompt is too long: 9100 tokens > 8192 maximum"
            else:
                assert message.endswith(OPENAI_OVERFLOW)
        answer = await http.post(dialect.path, json=dialect.body("crash"))
        assert "oops" in await message_of(dialect, answer)
        assert await streamed_text(http, dialect, "hi", limit=32000) == "hi"
        assert await streamed_text(http, dialect, "hi", limit=9) == "hi"
        assert engine.requests[-1]["max_tokens"] == 9
        assert await streamed_text(http, dialect, "hi") == "hi"
        assert "max_tokens" not in engine.requests[-1]


async def test_a_full_shared_context_is_not_the_callers_fault(cluster):
    http, _ = await serve(cluster, boxes=2)
    full = (500, {"error": {"code": 500, "message": "Context size has been exceeded."}})
    outcomes = []
    for box in cluster.boxes:
        box.engine.scripts["long"] = lambda _: outcomes.pop(0)
    for dialect in DIALECTS:
        outcomes += [full, chunk(content="answered") + ending()]
        assert await streamed_text(http, dialect, "long") == "answered"


async def test_model_names_are_opaque_and_any_text_survives_the_stream(cluster):
    names = ["hf.co/Org/Model-GGUF:Q4_K_M", "/models/a b%2F?#.gguf", "../ü%b", "tagged:latest"]
    http, engine = await serve(cluster, models=["m", *names])
    engine.scripts["odd"] = chunk(content=(odd := 'a\u2028b\x85c\n\n"%s\0😀')) + ending()
    sdks = await openai_sdk(cluster), await anthropic_sdk(cluster)
    ollama = await ollama_sdk(cluster)
    for name in names:
        for sdk in sdks:
            assert (await sdk.models.retrieve(name)).id == name
        assert (await ollama.show(name)).modelinfo["general.basename"] == name
        for dialect in DIALECTS:
            assert await streamed_text(http, dialect, "odd", model=name) == odd
            assert engine.requests[-1]["model"] == name
    for dialect in DIALECTS:
        for name in ("m:latest", "tagged"):
            answer = await http.post(dialect.path, json=dialect.body("hi", model=name))
            assert answer.status == (200 if dialect.path.startswith("/api/") else 404)


async def test_system_turns_merge_and_bodies_browsers_and_keys_are_treated_alike(cluster):
    origin = {"Origin": "https://app.test"}
    keyless, engine = await serve(cluster)
    http = await cluster.gateway(wrapper_api_key="k", allowed_origins=[origin["Origin"]])
    key = {"Authorization": "Bearer k"}
    for dialect in DIALECTS:
        body = dialect.body("hi")
        if dialect is not OLLAMA_GENERATE:
            second = "system" if dialect is MESSAGES else "developer"
            leading = [{"role": "system", "content": "A"}, {"role": second, "content": "B"}]
            body[dialect.prompt_field] = leading + user("hi")
        else:
            body["system"] = "A\n\nB"
        data = gzip.compress(json.dumps(body).encode())
        answer = await http.post(
            dialect.path, data=data, headers=key | {"Content-Encoding": "gzip"}
        )
        assert answer.status == 200
        assert engine.requests[-1]["messages"] == [
            {"role": "system", "content": "A\n\nB"},
            *user("hi"),
        ]
        wish = {"Access-Control-Request-Method": "POST"}
        wish["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
        assert (await http.options(dialect.path, headers=origin | wish)).status == 200
        for session, headers, status, words in [
            (http, origin | key | {"Content-Encoding": "br"}, 415, "gzip"),
            (http, origin, 401, "key"),
            (keyless, origin, 403, "TOKENROOM_ALLOWED_ORIGINS"),
            (keyless, {"Host": "other.test"}, 403, "TOKENROOM_ALLOWED_HOSTS"),
        ]:
            answer = await session.post(dialect.path, data=data, headers=headers)
            assert (answer.status, words in await message_of(dialect, answer)) == (status, True)
            assert ("Access-Control-Allow-Origin" in answer.headers) == (session is http)


@pytest.mark.slow
async def test_a_slowly_uploaded_6_mb_image_and_a_running_stream_both_arrive(cluster):
    http, engine = await serve(cluster)
    running = await http.post(CHAT.path, json=CHAT.body("one PAUSE two", stream=True))
    image = base64.b64encode(base64.b64decode(PNG).ljust(4_500_000)).decode()
    url = f"data:image/png;base64,{image}"
    source = {"type": "base64", "media_type": "image/png", "data": image}
    halfway = asyncio.Event()

    async def upload(data):
        yield data[:3_000_000]
        await halfway.wait()
        yield data[3_000_000:]

    posts = [
        asyncio.create_task(http.post(dialect.path, data=upload(json.dumps(body).encode())))
        for dialect, body in [
            (CHAT, CHAT.body([{"type": "image_url", "image_url": {"url": url}}])),
            (RESPONSES, RESPONSES.body([{"type": "input_image", "image_url": url}])),
            (MESSAGES, MESSAGES.body([{"type": "image", "source": source}])),
            (OLLAMA_GENERATE, OLLAMA_GENERATE.body("", images=[image])),
        ]
    ]
    engine.go.set()
    assert CHAT.text_in([event async for event in events_of(running)]) == "one two"
    halfway.set()
    assert [answer.status for answer in await asyncio.gather(*posts)] == [200] * 4
    for body in engine.requests[1:]:
        assert body["messages"][0]["content"] == [{"type": "image_url", "image_url": {"url": url}}]


async def test_a_client_that_leaves_frees_its_slot_at_any_stage(cluster):
    http, engine = await serve(cluster, slots=1)

    async def ask(dialect, text, stream):
        async with http.post(dialect.path, json=dialect.body(text, stream)) as response:
            await response.read()

    for dialect in (RESPONSES, MESSAGES, OLLAMA_CHAT):
        for text, stream in [("PAUSE", False), ("PAUSE", True), ("one PAUSE", True)]:
            running_and_queued = [asyncio.create_task(ask(dialect, text, stream)) for _ in range(2)]
            await until(lambda: engine.paused)
            await stop(*running_and_queued)
            assert await streamed_text(http, dialect, "next") == "next"
            await until(lambda: engine.running == 0)
    embedder = (await cluster.box("e", models=["e"], embedding=True)).engine
    await cluster.serving(1, "e")
    embedding = asyncio.create_task(
        http.post("/v1/embeddings", json={"model": "e", "input": "PAUSE"})
    )
    await until(lambda: embedder.paused)
    await stop(embedding)
    await until(lambda: not embedder.paused)
