"""The official SDK on Ollama's routes."""

import math

import ollama
import pytest

from tests.support.dialects import TOOLS, events_of, ollama_sdk, serve
from tests.support.engine import vector_of
from tests.support.peers import user


async def test_chat_generate_and_a_tool_round_trip(cluster):
    _, engine = await serve(cluster)
    sdk = await ollama_sdk(cluster)
    lines = [line async for line in await sdk.chat("m", user("weather?"), tools=TOOLS, stream=True)]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    streamed = ollama.Message(
        role="assistant",
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or ()],
    )
    whole = await sdk.chat("m", user("weather?"), tools=TOOLS)
    assert whole.message == streamed
    assert (streamed.thinking, streamed.content) == ("Two cities.", "Let me look.")
    assert [call.function.arguments["city"] for call in streamed.tool_calls] == ["Paris", "Köln"]
    results = [{"role": "tool", "content": text} for text in ("sun", "rain")]
    second = await sdk.chat("m", [*user("weather?"), streamed, *results], tools=TOOLS)
    assert (second.message.content, second.done_reason) == ("rain", "stop")
    _, turn, *answers = engine.requests[-1]["messages"]
    assert [call["id"] for call in turn["tool_calls"]] == [a["tool_call_id"] for a in answers]

    answer = await sdk.generate("m", "one two", system="Be brief.")
    assert (answer.response, answer.prompt_eval_count, answer.eval_count) == ("one two", 7, 2)
    assert answer.eval_duration > 0
    assert engine.requests[-1]["messages"][0] == {"role": "system", "content": "Be brief."}
    *_, last = [line async for line in await sdk.generate("m", "cut off", stream=True)]
    assert last.done_reason == "length"


async def test_options_as_home_assistant_sends_them_and_requests_to_load_change_nothing(cluster):
    http, engine = await serve(cluster)
    body = {"model": "m", "messages": user("one two"), "keep_alive": "0s"}
    answer = await http.post(
        "/api/chat", json=body | {"options": {"top_k": 30.0, "num_ctx": 8192.0}}
    )
    assert answer.content_type == "application/x-ndjson"
    assert [line["message"]["content"] async for line in events_of(answer)] == ["one", " two", ""]
    assert repr(engine.requests[0]["top_k"]) == "30"
    sdk = await ollama_sdk(cluster)
    assert (await sdk.generate("m")).done_reason == "load"
    assert (await sdk.chat("m", keep_alive=0)).done_reason == "unload"
    assert (await sdk.embed("m", [])).embeddings == []
    assert [(m.model, m.context_length) for m in (await sdk.ps()).models] == [("m", 4096)]
    assert len(engine.requests) == 1


async def test_models_embeddings_and_the_sdks_errors(cluster):
    http, _ = await serve(cluster, {"wrapper_api_key": "k"})
    await cluster.box("e", models=["e"], embedding=True, ctx=16)
    sdk = await ollama_sdk(cluster, "k")
    await cluster.serving(1, "e")
    assert [model.model for model in (await sdk.list()).models] == ["e", "m"]
    shown = await sdk.show("m")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert "completion" in shown.capabilities
    assert (await sdk.show("e")).capabilities == ["embedding"]
    version = await (await http.get("/api/version", headers={"Authorization": "Bearer k"})).json()
    assert [int(number) for number in version["version"].split(".")] >= [0, 9, 0]

    raw = vector_of("one")
    unit = pytest.approx([x / math.hypot(*raw) for x in raw])
    assert (await sdk.embed("e:latest", ["one", "word " * 20])).embeddings[0] == unit
    assert (await sdk.embeddings("e", "one")).embedding == unit

    for attempt, status, words in [
        (lambda: sdk.embed("e", "word " * 20, truncate=False), 400, "exceeds the context length"),
        (lambda: sdk.show("other"), 404, "other"),
        (lambda: sdk.generate("other"), 404, "other"),
        (lambda: sdk.generate("m", "hi", suffix="!"), 400, "`suffix`"),
        (lambda: sdk.chat("m", user("crash")), 502, "oops"),
        (lambda: sdk.pull("m"), 403, "tokenroom load"),
        (lambda: sdk.push("m"), 403, "tokenroom load"),
        (lambda: sdk.create("n", from_="m"), 403, "tokenroom load"),
        (lambda: sdk.copy("m", "n"), 403, "tokenroom load"),
        (lambda: sdk.delete("m"), 403, "tokenroom load"),
        ((await ollama_sdk(cluster, "wrong")).list, 401, "key"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as refused:
            await attempt()
        assert refused.value.status_code == status
    with pytest.raises(ollama.ResponseError, match="gave up"):
        async for line in await sdk.chat("m", user("give up"), stream=True):
            assert not line.done
