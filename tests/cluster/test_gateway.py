import asyncio
import gzip
import json

import openai
import pytest

from tests.support.engine import chunk, ending, event
from tests.support.peers import user
from tests.support.waiting import stop, until

CHAT = "/v1/chat/completions"
OVERFLOW = {"error": {"code": 400, "n_prompt_tokens": 9100, "n_ctx": 8192}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


async def sdk(cluster, api_key="any"):
    client = openai.AsyncOpenAI(
        base_url=f"{cluster.gateway_url}/v1", api_key=api_key, max_retries=0
    )
    return await cluster.exits.enter_async_context(client)


async def next_event(response):
    data = (await response.content.readuntil(b"\n\n")).decode().removeprefix("data: ").strip()
    return data if data == "[DONE]" else json.loads(data)


async def error_of(response):
    error = (await response.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.status < 500 or error["type"] != "invalid_request_error"
    return response.status, error["code"], error["message"]


async def test_models_carry_the_context_under_every_name(cluster):
    await cluster.start(boxes=2)
    await cluster.gateway()
    (model,) = (await (await sdk(cluster)).models.list()).data
    assert (model.id, model.available) == ("m", 2)
    assert model.context_length == model.context_window == model.max_model_len == 4096


async def test_a_completion_names_who_answered_and_may_use_the_whole_context(cluster):
    await cluster.start()
    await cluster.gateway()
    completions = (await sdk(cluster)).chat.completions
    raw = await completions.with_raw_response.create(model="m", messages=user("one two"))
    completion = raw.parse()
    assert completion.choices[0].message.content == "one two"
    assert (completion.choices[0].finish_reason, completion.usage.total_tokens) == ("stop", 9)
    assert (raw.headers["X-Aria-Node"], raw.headers["X-Aria-Gpu"]) == ("b0", "llamacpp")
    await completions.create(model="m", messages=user("x"), max_completion_tokens=5)
    assert [body.get("max_tokens") for body in cluster.boxes[0].engine.requests] == [None, 5]


@pytest.mark.parametrize("usage", [False, True])
async def test_a_stream_comes_token_by_token_in_the_fixed_order(cluster, usage):
    await cluster.start()
    http = await cluster.gateway()
    body = {"messages": user("one PAUSE two"), "stream": True}
    response = await http.post(CHAT, json=body | {"stream_options": {"include_usage": usage}})
    assert (response.headers["X-Aria-Node"], response.headers["X-Accel-Buffering"]) == ("b0", "no")
    events = [await next_event(response), await next_event(response)]
    cluster.boxes[0].engine.go.set()
    events += [await next_event(response), await next_event(response)]
    assert [(e["choices"][0]["delta"], e["choices"][0]["finish_reason"]) for e in events] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "one"}, None),
        ({"content": " two"}, None),
        ({}, "stop"),
    ]
    assert len({(e["id"], e["model"], e["object"]) for e in events}) == 1
    if usage:
        assert (await next_event(response))["usage"]["completion_tokens"] == 2
    assert await next_event(response) == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_round_trip(cluster, stream):
    await cluster.start()
    await cluster.gateway()
    engine, completions = cluster.boxes[0].engine, (await sdk(cluster)).chat.completions
    engine.scripts["weather?"] = (
        chunk(tool_calls=[{"index": 0, "function": {"name": "weather", "arguments": '{"city"'}}])
        + chunk(tool_calls=[{"index": 0, "function": {"arguments": ':"Paris"}'}}])
        + ending("stop")
    )
    request = {"model": "m", "messages": user("weather?"), "tools": TOOLS}
    if stream:
        async with completions.stream(**request) as events:
            choice = (await events.get_final_completion()).choices[0]
    else:
        choice = (await completions.create(**request)).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"city":"Paris"}')
    request["messages"] += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "sun"},
    ]
    assert (await completions.create(**request)).choices[0].message.content == "sun"
    assert engine.requests[1]["tools"] == TOOLS
    assert engine.requests[1]["messages"][1]["tool_calls"][0]["id"] == call.id


@pytest.mark.parametrize("stream", [False, True])
async def test_errors_have_their_status_even_when_streaming(cluster, stream):
    cluster.limit(deadline_s=3)  # longer than a new bridge waits for boxes with an unknown model
    await cluster.start()
    http, scripts = await cluster.gateway(), cluster.boxes[0].engine.scripts
    scripts["inside a 200"] = chunk(role="assistant") + event(OVERFLOW)
    scripts["crash"] = (500, {"error": "oops"})
    scripts["schema"] = (400, {"error": "bad schema"})
    scripts["down"] = (503, {"error": "loading"})

    async def ask(text, **fields):
        body = {"messages": user(text), "stream": stream, **fields}
        return await error_of(await http.post(CHAT, json=body))

    assert await ask("inside a 200") == (
        400,
        "context_length_exceeded",
        "This model's maximum context length is 8192 tokens. However, your messages resulted in "
        "9100 tokens. Please reduce the length of the messages.",
    )
    assert (await ask("hi", model="other"))[:2] == (404, "model_not_found")
    assert (await ask("hi", temperature="hot"))[:2] == (400, "bad_request")
    assert "`n`" in (await ask("hi", n=0))[2]
    assert (await ask("crash"))[:2] == (502, "model_error")
    assert (await ask("schema"))[:2] == (400, "model_error")
    assert (await ask("down"))[:2] == (503, "box_offline")
    assert (await ask("PAUSE"))[:2] == (504, "timeout")


async def test_an_error_after_the_first_token_reaches_the_sdk_as_an_error(cluster):
    await cluster.start()
    await cluster.gateway()
    cluster.boxes[0].engine.scripts["x"] = chunk(content="half") + event({"error": "gave up"})
    completions = (await sdk(cluster)).chat.completions
    stream = await completions.create(model="m", messages=user("x"), stream=True)
    pieces = []
    with pytest.raises(openai.APIError, match="gave up"):
        async for piece in stream:
            pieces.append((piece.choices[0].delta.content, piece.choices[0].finish_reason))
    assert pieces == [("", None), ("half", None)]


async def test_a_full_queue_is_429_with_retry_after(cluster):
    cluster.limit(waiting_per_model=1)
    await cluster.start(slots=1)
    http = await cluster.gateway()
    await cluster.ask.chat("the bridge has begun to place requests")
    posts = [
        asyncio.create_task(http.post(CHAT, json={"messages": user("PAUSE")})) for _ in range(3)
    ]
    refused = await next(asyncio.as_completed(posts))
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    cluster.boxes[0].engine.go.set()
    assert sorted(r.status for r in await asyncio.gather(*posts)) == [200, 200, 429]


async def test_health_help_and_requests_say_what_is_missing(cluster):
    cluster.limit(list_timeout_s=0.5)
    await cluster.start()
    http = await cluster.gateway()
    assert await (await http.get("/health")).json() == {"status": "ok"}
    page = await (await http.get("/")).text()
    assert all(
        part in page for part in ("Connected", "<code>m</code>", f"{cluster.gateway_url}/v1")
    )
    for task, words in [(cluster.bridge_task, "No bridge"), (cluster.relay_task, "relay at ws://")]:
        await stop(task)
        health = await http.get("/health")
        assert health.status == 503
        assert words in (await health.json())["detail"]
        assert words in await (await http.get("/")).text()
        assert (await http.get("/v1/models")).status == 503
        assert (await error_of(await http.post(CHAT, json={"messages": user("x")})))[0] == 503


async def test_odd_names_stay_text_in_the_page_and_the_headers(cluster):
    await cluster.start(boxes=0)
    await cluster.box("Küche <b>", models=["<script>'$x"])
    await cluster.serving(1, "<script>'$x")
    http = await cluster.gateway()
    page = await (await http.get("/")).text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    answer = await http.post(CHAT, json={"messages": user("x")})
    assert answer.headers["X-Aria-Node"] == "K%C3%BCche%20<b>"


async def test_the_key_guards_the_api_but_not_health_or_help(cluster):
    await cluster.start()
    http = await cluster.gateway(wrapper_api_key="secret")
    for value in ["", "Bearer wrong", "Basic secret", "Bearer é"]:
        answer = await http.get("/v1/models", headers={"Authorization": value})
        assert (await error_of(answer))[:2] == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        await (await sdk(cluster)).chat.completions.create(model="m", messages=user("x"))
    assert (await (await sdk(cluster, "secret")).models.list()).data
    assert (await http.get("/health")).status == 200
    assert "secret" not in await (await http.get("/")).text()


async def test_other_sites_cannot_use_a_keyless_gateway(cluster):
    await cluster.start()
    http = await cluster.gateway(allowed_hosts=["ok.test"], allowed_origins=["https://ok.test"])
    for header, value, setting in [
        ("Host", "evil.test", "TOKENROOM_ALLOWED_HOSTS"),
        ("Origin", "https://evil.test", "TOKENROOM_ALLOWED_ORIGINS"),
    ]:
        status, _, message = await error_of(await http.get("/v1/models", headers={header: value}))
        assert (status, setting in message) == (403, True)
        allowed = await http.get("/v1/models", headers={header: value.replace("evil", "ok")})
        assert allowed.status == 200


async def test_a_preflight_needs_no_key_and_errors_carry_cors_headers(cluster):
    await cluster.start()
    http = await cluster.gateway(wrapper_api_key="k", allowed_origins=["https://app.test"])
    origin = {"Origin": "https://app.test"}
    wish = {"Access-Control-Request-Method": "POST"}
    wish["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
    preflight = await http.options(CHAT, headers=origin | wish)
    assert "x-stainless-os" in preflight.headers["Access-Control-Allow-Headers"]
    refused = await http.post(CHAT, headers=origin)
    assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (
        401,
        "https://app.test",
    )


async def test_bodies_are_read_as_people_send_them_and_within_limits(cluster):
    cluster.limit(frame_bytes=200_000)
    await cluster.start()
    http = await cluster.gateway()
    good = json.dumps({"messages": user("hi")}).encode()
    for data, encoding, status in [
        (b"\xef\xbb\xbf" + good + b"\r\n", "identity", 200),
        (gzip.compress(good), "gzip", 200),
        (good, "br", 415),
        (good, "gzip", 400),
        (gzip.compress(b" " * 5_000_000), "gzip", 413),
        (b" " * 200_001, "identity", 413),
        (b"", "identity", 400),
        (b"[1]", "identity", 400),
        (b"\xff\xfe", "identity", 400),
        (b'{"x":' + b"[" * 300 + b"]" * 300 + b"}", "identity", 400),
        (b"[" * 100_000, "identity", 400),
    ]:
        answer = await http.post(CHAT, data=data, headers={"Content-Encoding": encoding})
        assert answer.status == status, data[:20]
    assert (await error_of(await http.post("/chat/completions")))[0] == 404
    wrong_method = await http.get(CHAT)
    assert wrong_method.status == 405
    assert "takes POST" in (await wrong_method.json())["error"]["message"]


async def raw_request(cluster, data):
    reader, writer = await asyncio.open_connection(*cluster.gateway_url[7:].split(":"))
    cluster.exits.callback(writer.close)
    writer.write(data)
    return reader


async def test_stalled_uploads_and_connections_are_bounded(cluster):
    cluster.limit(http_stall_s=0.5, http_connections=2)
    await cluster.start()
    await cluster.gateway()
    half = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
    stalled = [await raw_request(cluster, half) for _ in range(2)]
    assert b"503" in await (await raw_request(cluster, half)).readline()
    for reader in stalled:
        assert b"408" in await reader.readline()


async def test_a_long_silence_is_filled_with_real_events(cluster):
    cluster.limit(http_quiet_s=0.05)
    await cluster.start()
    response = await (await cluster.gateway()).post(
        CHAT, json={"messages": user("PAUSE"), "stream": True}
    )
    deltas = [(await next_event(response))["choices"][0]["delta"] for _ in range(3)]
    assert deltas == [{"role": "assistant", "content": ""}, {}, {}]


@pytest.mark.parametrize(
    ("text", "stream"), [("PAUSE", False), ("PAUSE", True), ("one PAUSE", True)]
)
async def test_a_client_that_leaves_frees_its_slot_whether_running_or_queued(cluster, text, stream):
    await cluster.start(slots=1)
    http, engine = await cluster.gateway(), cluster.boxes[0].engine

    async def ask():
        async with http.post(CHAT, json={"messages": user(text), "stream": stream}) as response:
            await response.read()

    tasks = [asyncio.create_task(ask()) for _ in range(3)]
    await until(lambda: engine.paused)
    await stop(*tasks)
    assert (await http.post(CHAT, json={"messages": user("next")})).status == 200
    await until(lambda: engine.running == 0)


@pytest.mark.slow
async def test_150_streams_ended_by_disconnect_and_deadline_leak_nothing(cluster):
    cluster.limit(deadline_s=3)
    await cluster.start()
    http, box = await cluster.gateway(), cluster.boxes[0]
    body = {"messages": user("one PAUSE"), "stream": True}
    responses = await asyncio.gather(*(http.post(CHAT, json=body) for _ in range(150)))
    for response in responses[::2]:
        response.close()
    for response in responses[1::2]:
        assert '"code":"timeout"' in await response.text()
    await until(lambda: box.engine.aborted == 150 and box.box.cards[0].in_flight == 0)
    await until(lambda: len(asyncio.all_tasks()) < 75)


async def test_stopping_the_gateway_stops_its_callers_engines(cluster):
    await cluster.start()
    await (await cluster.gateway()).post(CHAT, json={"messages": user("one PAUSE"), "stream": True})
    await stop(cluster.gateway_task)
    await until(lambda: cluster.boxes[0].engine.aborted, 10)
