import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenroom
from tests.support.cluster import TOKEN
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.waiting import stop, until
from tokenroom import AsyncClient, Client


async def test_many_requests_share_one_connection(cluster):
    await cluster.start(boxes=2, slots=4)

    async def streamed(text):
        async with cluster.ask.stream(text) as stream:
            return "".join([delta.content async for delta in stream])

    texts = [f"request number {n}" for n in range(100)]
    results = await asyncio.gather(*map(cluster.ask.chat, texts))
    assert [result.content for result in results] == texts
    assert {result.node for result in results} == {"b0", "b1"}
    assert await asyncio.gather(*map(streamed, texts)) == texts


async def test_options_reach_the_engine_and_nothing_else_does(cluster):
    await cluster.start()
    options = {"max_tokens": 9, "temperature": 0, "top_p": 0.5, "top_k": 4, "seed": 1}
    options |= {"stop": ["x"], "response_format": {"type": "text"}}
    await (await cluster.program()).chat("hi", **options, lora=[{"id": 0}])
    fixed = {"stream": True, "stream_options": {"include_usage": True}}
    expected = {"model": "m", "messages": user("hi"), **options, **fixed}
    assert cluster.boxes[0].engine.requests == [expected]
    with pytest.raises(TypeError, match="temprature"):
        await cluster.ask.chat("hi", temprature=0)


async def test_errors_are_typed_and_carry_their_fields(cluster):
    cluster.limit(deadline_s=1)
    await cluster.start()
    engine = cluster.boxes[0].engine
    engine.scripts["long"] = (400, {"error": {"n_prompt_tokens": 5000, "n_ctx": 4096}})
    engine.scripts["broken"] = (500, {"error": {"message": "template failed"}})
    with pytest.raises(tokenroom.ModelUnavailableError) as unavailable:
        await cluster.ask.chat("hi", model="other")
    assert unavailable.value.available == ["m"]
    with pytest.raises(tokenroom.ContextExceededError) as overflow:
        await cluster.ask.chat("long")
    assert (overflow.value.prompt_tokens, overflow.value.ctx) == (5000, 4096)
    with pytest.raises(tokenroom.ModelError, match="template failed"):
        async with cluster.ask.stream("broken") as stream:
            await anext(stream)
    with pytest.raises(tokenroom.BadRequestError, match="frame_bytes"):
        await cluster.ask.chat("x" * (16 << 20))
    with pytest.raises(tokenroom.RequestTimeoutError):
        await cluster.ask.chat("PAUSE")
    await until(lambda: engine.aborted == 1)


async def test_leaving_a_stream_cancelling_a_task_and_closing_all_stop_the_engine(cluster):
    await cluster.start()
    engine = cluster.boxes[0].engine
    async with cluster.ask.stream("one PAUSE two") as stream:
        assert (await anext(stream)).content == "one"
    await until(lambda: engine.aborted == 1)
    task = asyncio.create_task(cluster.ask.chat("PAUSE"))
    await until(lambda: engine.paused)
    await stop(task)
    await until(lambda: engine.aborted == 2)
    task = asyncio.create_task(cluster.ask.chat("PAUSE"))
    await until(lambda: engine.paused)
    await cluster.ask.close()
    with pytest.raises(tokenroom.UnreachableError, match="closed"):
        await task
    await until(lambda: engine.aborted == 3, 10)


async def test_raw_streaming_cancel_and_resume(cluster):
    await cluster.start()
    request = {"requestId": "r", "messages": user("one two PAUSE three"), "stream": True}
    first = await cluster.program()
    await first.send("llm_cluster_request", request, from_="me")
    assert (await first.expect("llm_cluster_chunk"))["seq"] == 0
    await first.close()
    second = await cluster.program()
    await second.send("llm_cluster_request", request | {"resumeFrom": 1}, from_="me")
    assert (await second.expect("llm_cluster_chunk"))["content"] == " two"
    await second.send("llm_cluster_cancel", {"requestId": "r"}, from_="me")
    assert (await second.expect("llm_cluster_response"))["errorCode"] == "cancelled"
    assert len(cluster.boxes[0].engine.requests) == 1


async def test_the_sync_client_lists_chats_and_streams_from_many_threads(cluster):
    await cluster.start()

    def use():
        with Client(cluster.url, TOKEN) as client:
            assert [model.model for model in client.models()] == ["m"]
            with ThreadPoolExecutor(8) as pool:
                texts = [f"thread {n}" for n in range(16)]
                assert [result.content for result in pool.map(client.chat, texts)] == texts
            with client.stream(user("one two"), model="m") as stream:
                assert [delta.content for delta in stream] == ["one", " two"]
                assert stream.result().usage.completion_tokens == 2
            with client.stream("one PAUSE") as stream:
                assert next(iter(stream)).node == "b0"
            with pytest.raises(tokenroom.ModelUnavailableError):
                client.chat("hi", model="other")
        with pytest.raises(RuntimeError, match="closed"):
            client.models()

    await asyncio.to_thread(use)
    await until(lambda: cluster.boxes[0].engine.aborted == 1)


async def test_connecting_fails_with_the_cause_and_never_the_token(cluster):
    await cluster.relay()
    for url, token, kind, words in [
        (cluster.url, "SECRET", tokenroom.ForbiddenError, "refused the token"),
        (f"ws://127.0.0.1:{free_port()}", "SECRET", tokenroom.UnreachableError, "refused"),
        (cluster.url.replace("ws:", "wss:"), TOKEN, tokenroom.UnreachableError, "use ws://"),
        (cluster.url, None, tokenroom.SetupError, "RVS_TOKEN"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            await asyncio.to_thread(Client, url, token)
        assert "SECRET" not in str(caught.value)


async def test_relay_addresses_are_tried_in_turn_and_never_through_a_proxy(cluster, monkeypatch):
    for name in ("http_proxy", "https_proxy", "ws_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    await cluster.start()
    monkeypatch.setenv("RVS_URL", f"ws://127.0.0.1:{free_port()},{cluster.url}")
    monkeypatch.setenv("RVS_TOKEN", TOKEN)
    async with AsyncClient() as client:
        assert (await client.chat("hi")).content == "hi"


async def test_without_a_bridge_the_client_says_so(cluster):
    cluster.limit(list_timeout_s=0.3)
    await cluster.relay()
    client = await cluster.client()
    for asking in (client.models(), client.chat("hi")):
        with pytest.raises(tokenroom.UnreachableError, match="tokenroom bridge"):
            await asking


async def test_a_client_holds_no_more_than_the_limit(cluster):
    await cluster.start()
    cluster.limit(waiting_bytes=1500)
    client = await cluster.client()
    async with client.stream("one PAUSE") as stream:
        await anext(stream)
        with pytest.raises(tokenroom.OverloadedError, match="waiting_bytes"):
            await client.chat("hi")


async def test_a_burst_of_large_requests_does_not_get_a_slow_bridge_dropped(cluster, caplog):
    cluster.limit(frame_bytes=300_000, backlog_bytes=1_000_000)
    await cluster.relay()
    await cluster.bridge(rvs_url=[(await cluster.line(bytes_per_s=8_000_000)).url])
    await cluster.box("b")
    cluster.ask = await cluster.client()
    await cluster.serving(1)
    padded = [{"role": "system", "content": "x" * 200_000}, *user("hi")]
    results = await asyncio.gather(*(cluster.ask.chat(padded) for _ in range(20)))
    assert {result.content for result in results} == {"hi"}
    assert "peer_dropped" not in caplog.text


async def test_aliases_and_the_default_model_apply_as_in_the_chat_command(cluster, monkeypatch):
    await cluster.start(models=["m", "other"])
    await cluster.box("e", models=["vectors"], embedding=True)
    await cluster.serving(1, "vectors")
    monkeypatch.setenv("TOKENROOM_HOME", str(cluster.home))
    aliases = '[aliases]\n"gpt-4o" = "other"\nother = "m"\nsmall = "vectors"\n'
    (cluster.home / "config.toml").write_text(f'default_model = "gpt-4o"\n{aliases}')
    client = await cluster.client()
    async with client.stream("hi", model="gpt-4o") as stream:
        results = [await stream.result(), await client.chat("hi"), await client.count_tokens("hi")]
    assert [result.model for result in results] == ["other"] * 3  # an alias is followed once
    assert (await client.chat("hi", model="m")).model == "m"
    assert (await client.embed("hi", model="small")).model == "vectors"
