"""Another model answers when one is paused, lost or overloaded."""

import asyncio
import re

import pytest
from typer.testing import CliRunner

from tests.support.dialects import CHAT, DIALECTS, anthropic_sdk, openai_sdk
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import BoxOfflineError, ModelUnavailableError
from tokenroom_cli.actions.chat import run_chat
from tokenroom_cli.commands import app

FALLBACKS = ["m=small"]


async def two_models(cluster, **options):
    """The model `m` on one box, and `small` on another."""
    await cluster.start(**options)
    small = await cluster.box("other", models=["small"])
    await cluster.serving(1, "small")
    return cluster.boxes[0], small


async def pause(cluster, running, model="m"):
    running.box.is_paused = True
    running.box.announce_change()
    await cluster.serving(0, model)


async def client_with(cluster, monkeypatch, **variables):
    for name, value in ({"fallbacks": "m=small"} | variables).items():
        monkeypatch.setenv(f"TOKENROOM_{name.upper()}", value)
    return await cluster.client()


async def post(http, body, path=CHAT.path, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with http.post(path, json=body, headers=headers) as response:
        return response, await response.text()


def models_in(text):
    return set(re.findall(r'"model":"([^"]*)"', text))


def new_key(*arguments):
    return CliRunner().invoke(app, ["keys", "add", *arguments]).stdout.strip()


async def test_every_dialect_names_the_model_that_wrote_the_answer(cluster):
    big, _ = await two_models(cluster)
    http = await cluster.gateway(fallbacks=["m=gone", "gone=nick"], aliases=["nick=small", "*=x"])
    response, text = await post(http, CHAT.body("hi"))
    assert (models_in(text), response.headers.get("x-tokenroom-fallback")) == ({"m"}, None)
    await pause(cluster, big)
    asked = [(d.path, d.body("a b", stream)) for d in DIALECTS for stream in (False, True)]
    for stream in (False, True):
        raw = {"model": "m", "prompt": "a b >", "stream": stream}
        asked += [("/v1/completions", raw), ("/completion", raw)]
        asked += [(CHAT.path, CHAT.body("a b", stream, n=2))]
    for path, body in asked:
        response, text = await post(http, body, path)
        assert (response.status, models_in(text)) == (200, {"small"}), (path, text)
        assert response.headers["x-tokenroom-fallback"] == "small"
    listed = await (await http.get("/v1/models")).json()
    assert {"m", "small"} <= {model["id"] for model in listed["data"]}
    assert (await http.post("/api/show", json={"model": "m"})).status == 200
    metrics = await (await http.get("/metrics")).text()
    counted = re.findall(r'requests_total\{model="([^"]+)",outcome="(\w+)"\} ([1-9]\d*)', metrics)
    assert counted == [("m", "ok", "1"), ("small", "ok", str(len(asked) + 2))]


async def test_a_stream_that_was_kept_open_still_names_the_fallback(cluster):
    cluster.limit(http_quiet_s=0.02)
    big, small = await two_models(cluster)
    http = await cluster.gateway(fallbacks=FALLBACKS)
    await pause(cluster, big)
    asked = [(d.path, d.body("PAUSE a", stream=True)) for d in DIALECTS]
    responses = [await http.post(path, json=body) for path, body in asked]
    for response in responses:
        await response.content.readline()  # a keep-alive, as the engine has written nothing
    chats = (await openai_sdk(cluster)).chat.completions
    messages = (await anthropic_sdk(cluster)).messages
    request = {"model": "m", "messages": user("PAUSE a"), "max_tokens": 9}
    async with chats.stream(**request) as chat, messages.stream(**request) as message:
        small.engine.go.set()
        assert (await chat.get_final_completion()).model == "small"
        assert (await message.get_final_message()).model == "small"
    texts = [await response.text() for response in responses]
    assert [re.findall(r'"model":"(\w+)"', text)[-1] for text in texts] == ["small"] * len(texts)
    stored = re.search(r"resp_\w+", texts[1])[0]
    assert (await (await http.get(f"/v1/responses/{stored}")).json())["model"] == "small"


async def test_a_key_keeps_its_scope_and_its_concurrency(cluster):
    big, small = await two_models(cluster)
    http = await cluster.gateway(fallbacks=["m=secret", "secret=small"], aliases=["nick=small"])
    narrow = new_key("narrow", "--model", "m")
    wide = new_key("wide", "--model", "m", "--model", "nick", "--concurrency", "1")
    first = asyncio.create_task(post(http, CHAT.body("PAUSE"), key=wide))
    await until(lambda: big.engine.paused)
    response, text = await post(http, CHAT.body("hi"), key=wide)
    assert (response.status, "fallback" in text) == (429, False)
    big.engine.go.set()
    await first
    await pause(cluster, big)
    response, text = await post(http, CHAT.body("hi"), key=narrow)
    assert (response.status, "small" in text, small.engine.requests) == (404, False, [])
    listed = await http.get("/v1/models", headers={"Authorization": f"Bearer {narrow}"})
    assert [(m["id"], m["state"]) for m in (await listed.json())["data"]] == [("m", "paused")]
    assert models_in((await post(http, CHAT.body("hi"), key=wide))[1]) == {"small"}
    await pause(cluster, small, "small")
    response, text = await post(http, CHAT.body("hi"), key=wide)
    assert (response.status, "secret" in text) == (404, False)
    assert re.search("'b0' is paused.*The fallback 'small' failed too.*'other' is paused", text)


async def test_vectors_scores_token_ids_and_bad_requests_never_fall_back(cluster):
    big, small = await two_models(cluster)
    http = await cluster.gateway(fallbacks=FALLBACKS)
    big.engine.scripts["bad"] = (400, {"error": "no"})
    assert (await post(http, CHAT.body("bad")))[0].status == 400
    await pause(cluster, big)
    for path, body in [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", {"query": "a", "documents": ["a"]}),
        ("/tokenize", {"content": "a"}),
        ("/detokenize", {"tokens": [1]}),
        ("/v1/completions", {"prompt": [1, 2]}),
        (CHAT.path, CHAT.body("a", logit_bias={"7": 1})),
    ]:
        response, text = await post(http, {"model": "m"} | body, path)
        assert (response.status, "fallback" in text) == (404, False), path
    assert small.engine.requests == []


async def test_a_fallback_that_is_too_small_is_passed_over_and_its_error_is_not_the_code(
    cluster, monkeypatch
):
    big, small = await two_models(cluster)
    small.engine.scripts["long"] = (400, {"error": {"n_prompt_tokens": 9000, "n_ctx": 4096}})
    await pause(cluster, big)
    client = await client_with(cluster, monkeypatch, fallbacks="m=small,small=last")
    with pytest.raises(ModelUnavailableError, match=r"paused.*9000 tokens.*'last' failed too"):
        await client.chat("long", model="m")


async def test_a_lost_box_is_not_waited_for_but_no_sentence_is_continued(cluster, monkeypatch):
    cluster.limit(box_grace_s=600)
    big, small = await two_models(cluster)
    small.engine.go.set()
    client = await client_with(cluster, monkeypatch)
    async with client.stream("one PAUSE two", model="m") as begun:
        assert (await anext(begun)).model == "m"
        running = asyncio.create_task(client.chat("PAUSE whole", model="m"))
        await until(lambda: big.engine.paused == 2)
        await big.kill()
        async with client.stream("new", model="m") as stream:
            first = await anext(stream)
        for answer in (first, await running):
            assert (answer.model, answer.fallback_for) == ("small", "m")
        assert len(small.engine.requests) == 2


async def test_an_answer_that_breaks_off_gets_no_fallback(cluster, monkeypatch):
    cluster.limit(box_grace_s=0.05)
    big, small = await two_models(cluster)
    client = await client_with(cluster, monkeypatch)
    async with client.stream("one PAUSE two", model="m") as stream:
        await anext(stream)
        await big.kill()
        with pytest.raises(BoxOfflineError):
            await stream.result()
    assert small.engine.requests == []


async def test_a_long_or_a_full_queue_is_left_and_joined_again_if_need_be(cluster, monkeypatch):
    cluster.limit(waiting_per_model=1)
    big, small = await two_models(cluster, slots=1)
    client = await client_with(cluster, monkeypatch, fallback_after="0.1")

    async def writer_of(prompt):
        async with client.stream(prompt, model="m") as stream:
            return (await stream.result()).model

    async def queued():
        return (await cluster.ask._room().overview()).waiting.get("m", 0)

    async def queue_is_empty():
        return not await queued()

    running = asyncio.create_task(client.chat("PAUSE", model="m"))
    await until(lambda: big.engine.paused)
    ahead = asyncio.create_task(cluster.ask.chat("fills the queue", model="m"))
    await until(queued)
    assert await writer_of("hi") == "small"
    ahead.cancel()
    await until(queue_is_empty)
    assert await writer_of("hi") == "small"
    small.engine.scripts["refused"] = (400, {"error": "no"})
    again = asyncio.create_task(writer_of("refused"))
    await until(lambda: len(small.engine.requests) == 3)
    big.engine.go.set()
    assert [(await running).model, await again] == ["m", "m"]


async def test_the_chat_command_and_a_boxs_own_port_fall_back(cluster, monkeypatch, capsys):
    await cluster.start(boxes=0)
    box = await cluster.box("b", settings={"fallbacks": FALLBACKS}, models=["small"])
    await cluster.serving(1, "small")
    assert models_in((await post(await cluster.http(box.url), CHAT.body("hi")))[1]) == {"small"}
    monkeypatch.setenv("TOKENROOM_FALLBACKS", "m=small")
    await asyncio.to_thread(run_chat, cluster.settings(), "hi", None, True, {"model": "m"})
    assert "(small wrote this, because m could not.)" in capsys.readouterr().err
