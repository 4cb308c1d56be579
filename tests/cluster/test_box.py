import asyncio

import pytest

import tokenroom
from tests.support.engine import chunk, ending, event
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.waiting import until

POOL_FULL = {"error": {"code": 500, "message": "Context size has been exceeded."}}


async def test_a_card_is_ready_only_after_a_warm_up_token(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine()
    engine.scripts["Hi"] = (500, {"error": "no kernel for this GPU"})
    box = await cluster.box("b", engine)
    http = await cluster.http(box.url)
    await until(lambda: engine.warm_ups)
    assert await cluster.ask.models() == []
    assert (await http.get("/health")).status == 503
    del engine.scripts["Hi"]
    await cluster.serving(1)
    assert (await http.get("/health")).status == 200


async def test_the_box_serves_its_own_cards_over_http_without_a_relay(cluster):
    cluster.port = free_port()
    box = await cluster.box("b", models=["m", "n"])
    http = await cluster.http(box.url)
    await until(lambda: [card.state for card in box.box.cards] == ["ready", "ready"])
    assert [entry["id"] for entry in (await (await http.get("/v1/models")).json())["data"]] == [
        *"mn"
    ]
    for model, status in [("n", 200), ("other", 404), (None, 400)]:
        answer = await http.post(
            "/v1/chat/completions", json={"model": model, "messages": user("x")}
        )
        assert answer.status == status
    assert [request["model"] for request in box.engine.requests] == ["n"]


async def test_the_list_follows_the_engines_models_and_context(cluster):
    await cluster.start()
    engine = cluster.boxes[0].engine
    engine.props["default_generation_settings"]["n_ctx"] = 512
    engine.models = ["n"]
    await cluster.serving(1, "n")
    assert [(model.model, model.ctx) for model in await cluster.ask.models()] == [("n", 512)]


async def test_a_request_waits_while_its_only_engine_restarts(cluster):
    cluster.limit(box_grace_s=20)
    await cluster.start()
    engine = cluster.boxes[0].engine
    answering = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    await until(lambda: engine.paused)
    await engine.stop()
    await cluster.serving(0)
    direct = asyncio.create_task((await cluster.program()).direct("direct", model="m"))
    engine.go.set()
    await engine.start()
    assert (await answering).content == "done"
    assert (await direct)["content"] == "direct"


@pytest.mark.parametrize("end", [b"data: [DONE]\n\n", ending("abort"), ending("error")])
async def test_a_stream_without_a_true_finish_is_a_failed_attempt(cluster, end):
    await cluster.start(boxes=2)
    scripts = iter([chunk(content="half") + end, None])
    for box in cluster.boxes:
        box.engine.scripts["whole"] = lambda _: next(scripts)
    result = await cluster.ask.chat("whole")
    assert (result.content, result.attempts) == ("whole", 2)


@pytest.mark.parametrize("script", [(500, POOL_FULL), chunk(content="lost") + event(POOL_FULL)])
async def test_a_request_that_met_a_full_pool_runs_again_alone(cluster, script):
    await cluster.start()
    engine = cluster.boxes[0].engine
    engine.scripts["large"] = lambda _: script if engine.paused else None
    other = asyncio.create_task(cluster.ask.chat("PAUSE other"))
    await until(lambda: engine.paused)
    large = asyncio.create_task(cluster.ask.chat("large"))
    await until(lambda: len(engine.requests) == 2)
    engine.go.set()
    assert [(r.content, r.attempts) for r in (await other, await large)] == [
        ("other", 1),
        ("large", 1),
    ]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_has_one_shape_and_stays_out_of_the_content(cluster, field):
    await cluster.start()
    cluster.boxes[0].engine.scripts["x"] = chunk(**{field: "hm"}) + chunk(content="42") + ending()
    async with cluster.ask.stream("x") as stream:
        assert [(d.reasoning, d.content) async for d in stream] == [("hm", ""), ("", "42")]
        assert (await stream.result()).reasoning == "hm"


async def test_an_engine_that_ignores_streaming_still_works(cluster):
    await cluster.start()
    whole = {"choices": [{"message": {"content": "all at once"}, "finish_reason": "stop"}]}
    cluster.boxes[0].engine.scripts["x"] = (200, whole)
    assert (await cluster.ask.chat("x")).content == "all at once"


async def test_messages_are_fitted_to_any_template(cluster):
    await cluster.start()
    leading = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    await cluster.ask.chat([*leading, *user("hi"), {"role": "assistant", "content": ""}])
    sent = cluster.boxes[0].engine.requests[0]["messages"]
    assert sent == [{"role": "system", "content": "a\n\nb"}, *user("hi")]


async def test_tools_and_images_are_refused_where_the_engine_would_drop_them(cluster):
    await cluster.start(props={"chat_template_caps": {"supports_tools": False}})
    with pytest.raises(tokenroom.BadRequestError, match="cannot call tools"):
        await cluster.ask.chat("hi", tools=[{"function": {"name": "f"}}])
    with pytest.raises(tokenroom.BadRequestError, match="cannot read images"):
        await cluster.ask.chat(user([{"type": "image_url", "image_url": "data:image/png;base64,"}]))
    assert (await cluster.ask.chat("hi", tools=[])).content == "hi"


async def test_an_answer_that_would_not_fit_a_frame_is_an_error(cluster):
    cluster.limit(frame_bytes=100_000)
    await cluster.start()
    cluster.boxes[0].engine.scripts["x"] = chunk(content="\x01" * 1000) * 10 + ending()
    with pytest.raises(tokenroom.ModelError, match="frame_bytes"):
        await cluster.ask.chat("x")


async def test_direct_requests_are_bounded_in_number_and_time(cluster):
    cluster.limit(waiting_per_model=1, deadline_s=1)
    await cluster.start()
    program = await cluster.program()
    held = asyncio.create_task(program.direct("PAUSE", model="m"))
    await until(lambda: cluster.boxes[0].engine.paused)
    assert "waiting_per_model" in (await program.direct("hi", model="m"))["error"]
    assert (await held)["errorCode"] == "timeout"


async def test_the_engines_key_is_sent(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine()
    engine.api_key = "engine key"
    await cluster.box(
        "b", engine, {"engine_api_key": "engine key", "engines": [engine.url + "/v1/"]}
    )
    await cluster.serving(1)
    assert engine.warm_ups == 1


async def test_an_engines_error_text_never_reaches_the_log(cluster, caplog):
    caplog.set_level("DEBUG", "tokenroom_bridge")
    await cluster.start()
    cluster.boxes[0].engine.scripts["my diary"] = (503, {"error": "cannot read: my diary"})
    with pytest.raises(tokenroom.BoxOfflineError):
        await cluster.ask.chat("my diary")
    assert "failover" in caplog.text
    assert "diary" not in caplog.text
