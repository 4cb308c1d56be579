"""Pins on engines that other programs share."""

import asyncio
import contextlib
import shutil
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.cluster import run_on
from tests.support.engine import ScriptedEngine
from tests.support.kinds import CTX, LMStudio
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ModelError, ModelNotLoadedError, ModelUnavailableError
from tokenroom_boxagent.engines import ollama as ollama_adapter
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.llama_router import LlamaRouter
from tokenroom_boxagent.engines.lmstudio import LMStudio as LMStudioAdapter
from tokenroom_protocol.work.chat import ChatRequest


@pytest.fixture(params=["router", "ollama"])
def shared(request):
    server = request.getfixturevalue(request.param)
    server.gpu = "ollama" if request.param == "ollama" else "llamacpp"
    return server


def notices(running, kind):
    return [notice.message for notice in running.box.notices if notice.kind == kind]


@pytest.mark.slow
async def test_pins_come_and_go_and_someone_elses_model_stays(cluster, shared):
    cluster.limit(engine_listen_s=8)
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[shared.url])
    with pytest.raises(ModelUnavailableError):
        await cluster.ask.chat("hi", model="a")
    with pytest.raises(BadRequestError, match="has no model 'absent'"):
        await cluster.order("load", model="x", source="absent", gpu=shared.gpu)
    assert set(shared.resident()) == {"theirs"}

    await cluster.order("load", model="first", source="a", gpu=shared.gpu)
    assert (await cluster.ask.chat("hi", model="first", max_tokens=1)).usage.completion_tokens == 1
    assert set(shared.resident()) == {"theirs", "a"}

    with pytest.raises(ModelError, match="'bad' did not load"):
        await cluster.order("load", model="bad", source="broken", gpu=shared.gpu)
    assert set(shared.resident()) == {"theirs", "a"}

    await cluster.order("load", model="second", source="b", gpu=shared.gpu)
    assert set(shared.resident()) == {"theirs", "b"}
    assert "'first'" in notices(box, "swap")[0]

    shared.unload("b")
    await until(lambda: set(shared.resident()) == {"theirs", "b"})
    await cluster.serving(1, "second")

    await stop(box.task)
    await until(lambda: set(shared.resident()) == {"theirs"}, 5)
    await cluster.own_box(engines=[shared.url])
    await cluster.serving(1, "second")
    await cluster.order("unload", model="second")
    await until(lambda: set(shared.resident()) == {"theirs"})  # a warm-up may have to end first


@pytest.mark.slow
async def test_a_pause_unloads_only_what_we_have_loaded(cluster, shared):
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[shared.url])
    await cluster.order("load", model="ours", source="a", gpu=shared.gpu)
    assert "other programs loaded stay" in await cluster.order("load", pause=True)
    await until(lambda: set(shared.resident()) == {"theirs"})
    assert {model.rest for model in await cluster.ask.models()} == {"paused"}
    await cluster.order("load", pause=False)
    await cluster.serving(1, "ours")


async def test_an_engine_full_of_other_peoples_models_takes_no_pin(cluster, shared):
    shared.load("a")
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[shared.url])
    with pytest.raises(BadRequestError, match="will not fit"):
        await cluster.order("load", model="b", source="b", gpu=shared.gpu)
    assert notices(box, "will_not_fit")
    assert "Someone else loaded it" in await cluster.order(
        "load", model="x", source="a", gpu=shared.gpu
    )
    await cluster.order("unload", model="x")
    await stop(box.task)
    assert shared.resident() == {"theirs": CTX, "a": CTX}


async def test_a_client_cannot_bring_back_a_model_that_has_just_gone(cluster, shared):
    await cluster.relay()
    cluster.limit(heartbeat_s=30, box_silence_s=60)  # so that the box has not noticed
    box = (await cluster.own_box(engines=[shared.url])).box
    await until(lambda: box.cards and box.cards[0].warm)
    shared.unload("theirs")
    with pytest.raises(ModelNotLoadedError):
        await run_on(box, ChatRequest(messages=[{"role": "user", "content": "x"}]))
    assert shared.resident() == {}


@pytest.mark.slow
async def test_ollama_keeps_a_pins_context_and_respects_its_own_operators_pin(cluster, ollama):
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[ollama.url])
    await cluster.order("load", model="a", source="a", gpu="ollama", ctx=768)
    await cluster.ask.chat("hi", model="a", max_tokens=1)
    assert ollama.resident()["a"] == 768
    assert not any(card.continues for card in box.box.report().models)  # it closes the last turn
    ollama.load("a", ctx=256, keep_alive="5m")
    await until(lambda: ollama.resident().get("a") == 768)
    await cluster.serving(1, "a")
    ollama.load("a", ctx=768, keep_alive=-1)
    await stop(box.task)
    assert ollama.resident() == {"theirs": CTX, "a": 768}


async def test_ollama_is_not_made_to_reload_anothers_weights_under_a_second_name(cluster, ollama):
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[ollama.url])
    await cluster.order("load", model="twin", source="twin", gpu="ollama", ctx=768)
    await cluster.ask.chat("hi", model="twin", max_tokens=1)
    await stop(box.task)
    assert ollama.resident() == {"theirs": CTX}


async def test_ollamas_unknown_capacity_is_not_tried_at_anothers_cost(cluster, ollama, monkeypatch):
    monkeypatch.setattr(ollama_adapter, "_capacity", lambda _: None)
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[ollama.url])
    with pytest.raises(BadRequestError, match=r"\?capacity=N"):
        await cluster.order("load", model="a", source="a", gpu="ollama")


async def test_a_model_that_is_partly_on_the_cpu_gets_a_notice(cluster, ollama, monkeypatch):
    snapshot = ollama_adapter.Ollama.snapshot

    async def half_on_gpu(self, wanted):
        real = await snapshot(self, wanted)
        return replace(real, loaded=[replace(r, on_gpu=0.4) for r in real.loaded])

    monkeypatch.setattr(ollama_adapter.Ollama, "snapshot", half_on_gpu)
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[ollama.url])
    await cluster.order("load", model="a", source="a", gpu="ollama")
    assert "40%" in notices(box, "spill")[0]


class SlowRouter(ScriptedEngine):
    """Its model is `loading` for five looks, while its server answers with `status`."""

    def __init__(self, status, flag):
        super().__init__()
        self.status, self.flag = status, flag
        self.states = ["loading"] * 5 + ["loaded"]

    def routes(self):
        return [*super().routes(), web.post("/models/{order}", self.obey)]

    async def obey(self, request):
        if request.match_info["order"] == "unload":
            self.states = ["unloaded"]
        return web.json_response({"success": True})

    async def list_models(self, _):
        state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
        status = {"value": state, "args": [self.flag, "m"]}
        return web.json_response({"data": [{"id": "m", "status": status}]})

    async def show_props(self, _):
        return web.Response(status=self.status)


@pytest.mark.parametrize(
    ("status", "flag", "end"),
    [(500, "--model", "unloaded"), (503, "--model", "loaded"), (500, "--hf-repo", "loaded")],
    ids=["dead", "loading", "downloading"],
)
async def test_a_router_that_missed_its_servers_end_is_not_waited_for(cluster, status, flag, end):
    cluster.limit(engine_listen_s=0.1)
    router = await cluster.engine(SlowRouter, status=status, flag=flag)
    refusal = pytest.raises(ModelError, match="engine_listen_s")
    async with Endpoint(router.url, None, cluster.limits) as endpoint:
        with refusal if end == "unloaded" else contextlib.nullcontext():
            await LlamaRouter(endpoint).load("m", None)
    assert router.states == [end]


@pytest.fixture
async def studio(cluster):
    """LM Studio with room for one model beside another program's `m`."""
    await cluster.start(boxes=0)
    server = await cluster.engine(LMStudio)
    server.spec = {"engines": [server.url + "?capacity=2"]}
    return server


async def test_a_pin_is_loaded_with_its_profile_and_reloaded_when_it_drifts(cluster, studio):
    await cluster.own_box(**studio.spec)
    await cluster.serving(1, "m")
    assert studio.changes == []
    assert "4096" in await cluster.order("load", model="n", source="n", gpu="lmstudio", ctx=9000)
    studio.contexts["n"] = 100
    await until(lambda: studio.changes == ["+n", "-n", "+n"])
    await cluster.order("unload", model="n")
    await until(lambda: studio.changes == ["+n", "-n", "+n", "-n"])


async def pin_with_a_paused_request(cluster, studio, model):
    await cluster.order("load", model=model, source="n", gpu="lmstudio")
    answering = asyncio.create_task(cluster.ask.chat("PAUSE done", model=model))
    await until(lambda: studio.paused)
    return answering


async def test_a_model_with_a_request_running_is_never_evicted(cluster, studio):
    cluster.limit(drain_s=0.3)
    await cluster.own_box(**studio.spec)
    answering = await pin_with_a_paused_request(cluster, studio, "n")
    with pytest.raises(BadRequestError, match="drain_s"):
        await cluster.order("load", model="other", source="broken", gpu="lmstudio")
    assert (await cluster.ask.chat("still", model="n")).content == "still"
    assert "once its requests have ended" in await cluster.order("unload", model="n")
    assert studio.changes == ["+n"]
    studio.go.set()
    assert (await answering).content == "done"
    await until(lambda: studio.changes == ["+n", "-n"])


async def test_a_pin_with_a_name_of_its_own_also_outlasts_its_requests(cluster, studio):
    cluster.limit(drain_s=0.3)
    box = (await cluster.own_box(**studio.spec)).box
    answering = await pin_with_a_paused_request(cluster, studio, "mine")
    assert "once its requests have ended" in await cluster.order("unload", model="mine")
    states = {card.model: (card.state, card.in_flight) for card in box.cards}
    assert states == {"m": ("ready", 0), "mine": ("unloading", 1)}
    studio.go.set()
    assert (await answering).content == "done"
    await until(lambda: studio.changes == ["+n", "-n"] and len(box.cards) == 1)


async def test_a_renamed_pin_is_not_reloaded_under_its_requests(cluster, studio):
    cluster.limit(drain_s=1)
    await cluster.own_box(**studio.spec)
    answering = await pin_with_a_paused_request(cluster, studio, "old")
    studio.echo = lambda *_: studio.pause()  # the new name's warm-up does not end in time
    with pytest.raises(BadRequestError, match="drain_s"):
        await cluster.order("load", model="new", source="n", gpu="lmstudio", ctx=768)
    assert studio.changes == ["+n"]
    studio.go.set()
    assert (await answering).content == "done"


async def test_ownership_survives_a_crash_and_one_agent_manages_an_engine(
    cluster, studio, tmp_path
):
    first = await cluster.own_box(**studio.spec)
    await cluster.order("load", model="n", source="n", gpu="lmstudio")
    second = await cluster.own_box("second", **studio.spec)
    with pytest.raises(BadRequestError, match="Another tokenroom agent"):
        await cluster.order("load", "second", model="n", source="n", gpu="lmstudio")
    await stop(second.task)
    assert studio.changes == ["+n"]

    # A crash leaves the files and the engine as they are now.
    shutil.copytree(cluster.home, tmp_path / "crashed")
    await stop(first.task)
    studio.models.append("n")
    shutil.copytree(tmp_path / "crashed", cluster.home, dirs_exist_ok=True)
    await cluster.own_box(**studio.spec)
    await cluster.serving(1, "n")
    assert "is unloaded" in await cluster.order("unload", model="n")
    assert studio.models == ["m"]


async def test_an_engine_that_hangs_does_not_hold_up_the_exit(cluster, studio, monkeypatch):
    cluster.limit(release_s=0.2)
    box = await cluster.own_box(**studio.spec)
    await cluster.order("load", model="n", source="n", gpu="lmstudio")
    monkeypatch.setattr(LMStudioAdapter, "unload", lambda *_: asyncio.Event().wait())
    await asyncio.wait_for(stop(box.task), 20)
    assert "[model.n]" in next(cluster.home.rglob("loaded-*.toml")).read_text()


async def test_an_observed_engine_takes_no_pin(cluster):
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[(await cluster.engine()).url])
    with pytest.raises(BadRequestError, match="only observes"):
        await cluster.order("load", model="m", source="m", gpu="llamacpp")


async def test_attaching_ollama_sends_nothing_to_anothers_model(cluster, ollama):
    options = {"num_ctx": 256, "num_batch": 128}
    ollama.call("/api/chat", {"model": "a", "keep_alive": -1, "options": options})
    # Ollama may fix `expires_at` only after it has answered. Until then, each look shows a new one.
    await until(lambda: ollama.entries() == ollama.entries())
    before = ollama.entries()
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[ollama.url])
    await cluster.serving(1, "a:latest")
    assert ollama.entries() == before  # any request would have moved `expires_at`


@pytest.mark.slow
async def test_another_program_may_take_over_a_pins_weights_on_ollama(cluster, ollama):
    ollama.unload("theirs")
    await cluster.start(boxes=0)
    box = await cluster.own_box(engines=[ollama.url])
    await cluster.order("load", model="twin", source="twin", gpu="ollama", ctx=768)
    ollama.load("theirs", ctx=256)
    await until(lambda: "twin" not in next(cluster.home.rglob("loaded-*.toml")).read_text())
    await stop(box.task)
    assert ollama.resident() == {"theirs": 256}
    ollama.unload("theirs")


async def test_a_takeover_during_a_survey_does_not_look_like_an_eviction(cluster, ollama):
    ollama.unload("theirs")
    ollama.load("twin", ctx=768)
    async with Endpoint(ollama.url, None, cluster.limits) as endpoint:
        engine, get = ollama_adapter.Ollama(endpoint), endpoint.get

        async def get_and_be_overtaken(path, **options):
            answer = await get(path, **options)
            if path == "/api/ps":
                ollama.load("theirs", ctx=256)
            return answer

        endpoint.get = get_and_be_overtaken
        snapshot = await engine.snapshot(["twin:latest"])
    ollama.unload("theirs")
    assert [resident.name for resident in snapshot.loaded] == ["twin:latest"]


async def test_what_another_loaded_while_we_were_down_is_not_ours(cluster, studio, tmp_path):
    box = await cluster.own_box(**studio.spec)
    await cluster.order("load", model="n", source="n", gpu="lmstudio")
    shutil.copytree(cluster.home, tmp_path / "crashed")
    await stop(box.task)
    studio.models.append("n")
    studio.contexts["n"] = 1024
    shutil.copytree(tmp_path / "crashed", cluster.home, dirs_exist_ok=True)
    await cluster.own_box(**studio.spec)
    await cluster.serving(1, "n")
    await cluster.order("unload", model="n")
    assert studio.changes == ["+n", "-n"]


async def test_an_engine_that_refuses_the_key_leaves_the_other_cards_serving(cluster):
    await cluster.start(boxes=0)
    good, locked = await cluster.engine(), await cluster.engine()
    locked.api_key = "unknown"
    await cluster.own_box(engines=[good.url, locked.url])
    await cluster.serving(1)
    _, box = await cluster.operator()
    assert "refused the key" in box.status.detail.engines[1].fault


async def test_a_model_is_not_unloaded_under_our_own_warm_up(cluster, studio):
    box = (await cluster.own_box(**studio.spec)).box
    await cluster.order("load", model="n", source="n", gpu="lmstudio")
    assert "768" in await cluster.order("load", model="n", source="n", gpu="lmstudio", ctx=768)
    echo = studio.echo

    async def slow_echo(body, response):
        await studio.pause()
        await echo(body, response)

    studio.echo = slow_echo
    next(card for card in box.cards if card.model == "n").set_state("restarting")
    await until(lambda: studio.paused)
    assert "once its requests have ended" in await cluster.order("unload", model="n")
    studio.go.set()
    await until(lambda: studio.models == ["m"])
