"""Pins through LiteLLM, which load and release models on the LM Studio behind it."""

import asyncio
import shutil
from dataclasses import dataclass

import pytest

from tests.support.cluster import run_on
from tests.support.litellm import (
    LITELLM_KEY,
    ROUTE_KEY,
    RealLiteLLM,
    ScriptedLiteLLM,
    WatchedStudio,
    deployment,
    deployments,
)
from tests.support.ports import free_ports
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ModelError, ModelNotLoadedError, ModelUnavailableError
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_cli.actions import doctor
from tokenroom_cli.output.checks import Report
from tokenroom_protocol.work.chat import ChatRequest

only_scripted = pytest.mark.parametrize("proxy_and_ports", ["scripted"], indirect=True)


@dataclass
class Site:
    """LiteLLM before two LM Studios, on each of which another program has loaded `m`."""

    cluster: object
    proxy: object
    studio: WatchedStudio
    other: WatchedStudio

    async def box(self, options="", also=(), node="b"):
        """Start a box whose settings name only the first LM Studio."""
        engine = f"{self.proxy.url}?lmstudio={self.studio.url}{options}"
        return await self.cluster.own_box(node, engines=[engine, *also], engine_api_key=LITELLM_KEY)

    async def pin(self, model, source, gpu="litellm", **fields):
        return await self.cluster.order("load", model=model, source=source, gpu=gpu, **fields)

    async def unpin(self, model):
        return await self.cluster.order("unload", model=model)

    async def changes_become(self, *changes):
        await until(lambda: self.studio.changes == list(changes))


@pytest.fixture(scope="module")
def real_litellm(litellm_program, tmp_path_factory):
    ports, folder = free_ports(2), tmp_path_factory.mktemp("litellm")
    with RealLiteLLM().serving(litellm_program, folder, deployments(*ports)) as proxy:
        yield proxy, ports


@pytest.fixture(params=["scripted", pytest.param("real", marks=pytest.mark.slow)])
def proxy_and_ports(request):
    return request.getfixturevalue("real_litellm") if request.param == "real" else (None, (0, 0))


@pytest.fixture
async def site(cluster, proxy_and_ports):
    proxy, ports = proxy_and_ports
    await cluster.start(boxes=0)
    studio, other = [await cluster.engine(WatchedStudio, port=port) for port in ports]
    if proxy is None:
        proxy = await cluster.engine(
            ScriptedLiteLLM, model_list=deployments(studio.port, other.port)
        )
    yield Site(cluster, proxy, studio, other)
    assert LITELLM_KEY not in studio.keys_at("/") | other.keys_at("/")


def notices(running):
    return [notice.message for notice in running.box.notices]


def card_of(running, model):
    return next(card for card in running.box.cards if card.model == model)


async def test_a_pin_loads_on_lm_studio_and_its_requests_go_through_litellm(cluster, site):
    box = await site.box()
    await cluster.serving(1, "theirs")
    with pytest.raises(ModelUnavailableError):
        await cluster.ask.chat("hi", model="chat")
    assert site.studio.changes == []

    assert "with a context of 4096" in await site.pin("mine", "chat", ctx=9000)
    assert (await cluster.ask.chat("one two", model="mine")).content == "one two"
    assert site.studio.requests[-1]["model"] == "org/n"
    assert card_of(box, "mine").engine_model.slots == 4
    assert "is unloaded" in await site.unpin("mine")

    assert site.studio.changes == ["+org/n", "-org/n"]
    assert site.studio.loaded_for_chat == []
    assert site.studio.keys_at("/v1/chat") == {ROUTE_KEY}
    assert site.studio.keys_at("/api/") == {""}


async def test_a_model_that_someone_else_loaded_is_never_unloaded(site):
    box = await site.box()
    assert "Someone else loaded it" in await site.pin("a", "theirs", ctx=1024)
    assert "left as it is" in await site.unpin("a")
    await site.pin("a", "theirs")
    await stop(box.task)
    assert site.studio.changes == []


async def test_a_route_that_cannot_be_pinned_says_why(site):
    await site.box()
    for source, why in {
        "elsewhere": f"add the option lmstudio={site.other.url} to",
        "unmarked": "add `runtime: lm-studio`",
        "spread": "several deployments",
        "any/n": "wildcard route",
        "absent": "has no model 'absent'",
        "unknown": "no such route.* chat,",
    }.items():
        with pytest.raises(BadRequestError, match=why):
            await site.pin("a", source)
    with pytest.raises(ModelError, match=r"did not load.*bad tensor"):
        await site.pin("a", "broken")
    assert site.studio.changes == ["+broken"]
    assert site.other.keys_at("/api/") == set()


async def test_an_lm_studio_that_the_settings_do_not_name_is_never_called(cluster, site):
    box = await cluster.own_box(engines=[site.proxy.url], engine_api_key=LITELLM_KEY)
    await cluster.serving(1, "theirs")
    assert (await cluster.ask.chat("hello", model="theirs")).content == "hello"
    with pytest.raises(BadRequestError, match="settings do not name"):
        await site.pin("a", "chat")
    assert sum(f"lmstudio={site.studio.url} " in notice for notice in notices(box)) == 1
    assert site.studio.keys_at("/api/") == set()


async def test_attaching_lm_studio_names_it_too(cluster, site):
    engines = [site.proxy.url, site.studio.url]
    box = await cluster.own_box(engines=engines, engine_api_key=LITELLM_KEY)
    await cluster.serving(1, "theirs")
    await site.pin("a", "chat")
    await site.pin("direct", "org/n", gpu="lmstudio")
    assert "stays loaded for the pin" in await site.unpin("direct")
    assert (await cluster.ask.chat("one", model="a")).content == "one"
    await stop(box.task)
    await cluster.own_box(engines=engines, engine_api_key=LITELLM_KEY)
    await cluster.serving(1, "a")
    assert "is unloaded" in await site.unpin("a")
    assert site.studio.changes == ["+org/n", "-org/n"] * 2
    assert site.studio.loaded_for_chat == []
    assert site.other.keys_at("/api/") == set()


@only_scripted
async def test_a_route_waits_for_an_attached_lm_studio_that_starts_late(cluster, site):
    await site.studio.stop()
    await cluster.own_box(engines=[site.proxy.url, site.studio.url], engine_api_key=LITELLM_KEY)
    await cluster.serving(1, "unmarked")
    with pytest.raises(BadRequestError, match="has not answered yet"):
        await site.pin("a", "small")
    await site.studio.start()
    await cluster.serving(1, "theirs")
    await site.pin("a", "small")
    assert (site.studio.changes, site.studio.loaded_for_chat) == (["+n"], [])


@only_scripted
async def test_an_attached_lm_studio_that_demands_the_shared_key_still_gets_it(cluster, site):
    site.studio.own_api_key = "shared"
    await cluster.own_box(engines=[site.other.url, site.studio.url], engine_api_key="shared")
    await cluster.serving(2, "m")
    assert "shared" in site.studio.keys_at("/api/")
    assert site.other.keys_at("/") == {""}


async def test_two_routes_and_a_direct_pin_share_one_loaded_model(cluster, site):
    box = await site.box(also=[site.studio.url])
    await site.pin("a", "chat", ctx=2048)
    assert "2048" in await site.pin("b", "twin", ctx=1024)
    await site.pin("c", "org/n", gpu="lmstudio", ctx=2048)
    assert "stays loaded for the pin" in await site.unpin("a")
    await cluster.serving(1, "chat")  # the route has its own name again
    assert "a" not in [card.model for card in box.box.cards]
    assert site.studio.changes == ["+org/n"]

    await site.unpin("c")
    await until(lambda: site.studio.contexts["org/n"] == 1024)
    await cluster.serving(1, "b")
    await site.unpin("b")
    await site.changes_become("+org/n", "-org/n", "+org/n", "-org/n")


async def test_a_request_on_another_route_keeps_the_model_loaded(cluster, site):
    await site.box()
    await site.pin("a", "chat")
    await cluster.serving(1, "twin")
    answering = asyncio.create_task(cluster.ask.chat("PAUSE done", model="twin"))
    await until(lambda: site.studio.paused)
    assert "once its requests have ended" in await site.unpin("a")
    assert site.studio.changes == ["+org/n"]
    site.studio.go.set()
    assert (await answering).content == "done"
    await site.changes_become("+org/n", "-org/n")


async def test_a_full_lm_studio_gives_up_a_direct_pin_but_not_anothers_model(site):
    box = await site.box("&capacity=2", also=[site.studio.url])
    await site.pin("direct", "n", gpu="lmstudio")
    await site.pin("routed", "chat")
    assert site.studio.models == ["m", "org/n"]
    assert any("took the place of 'direct'" in notice for notice in notices(box))
    with pytest.raises(BadRequestError, match="No pin matches"):
        await site.unpin("direct")


async def test_a_pin_is_released_and_restored_by_a_pause_and_by_a_restart(cluster, site):
    box = await site.box()
    await site.pin("a", "small")
    assert "has freed its memory" in await cluster.order("load", pause=True)
    assert site.studio.models == ["m"]
    await cluster.order("load", pause=False)
    await cluster.serving(1, "a")
    await stop(box.task)
    assert site.studio.changes == ["+n", "-n", "+n", "-n"]
    await site.box()
    await cluster.serving(1, "a")
    assert site.studio.models == ["m", "n"]
    assert site.studio.loaded_for_chat == []


async def test_a_pin_comes_back_after_lm_studio_and_other_routes_serve_meanwhile(cluster, site):
    cluster.limit(box_grace_s=0.3)
    box = await site.box()
    await site.pin("a", "small")
    await site.studio.stop()
    await until(lambda: card_of(box, "a").state == "failed")
    assert f"127.0.0.1:{site.studio.port} does not answer" in card_of(box, "a").fault
    assert (await cluster.ask.chat("still", model="unmarked")).content == "still"
    site.studio.models.clear()
    await site.studio.start()
    await cluster.serving(1, "a")
    assert site.studio.changes == ["+n", "+n"]


async def test_a_request_cannot_bring_back_a_model_that_has_just_gone(cluster, site):
    cluster.limit(heartbeat_s=30, box_silence_s=60)  # so that the box has not noticed
    box = await site.box("&model=theirs")
    await until(lambda: box.box.cards and box.box.cards[0].warm)
    site.studio.models.clear()
    with pytest.raises(ModelNotLoadedError):
        await run_on(box.box, ChatRequest(messages=[{"role": "user", "content": "x"}]))
    assert site.studio.loaded_for_chat == []


async def test_lm_studio_gets_only_its_own_key(site, monkeypatch, caplog):
    site.studio.own_api_key = "studio-secret"
    box = await site.box()
    with pytest.raises(BadRequestError, match=r"refused the key.*lmstudio_key_env="):
        await site.pin("a", "small")
    await stop(box.task)
    monkeypatch.setenv("STUDIO_KEY", "studio-secret")
    await site.box("&lmstudio_key_env=STUDIO_KEY")
    await site.pin("a", "small")
    assert site.studio.keys_at("/api/v1/models/load") == {"studio-secret"}
    assert "studio-secret" not in caplog.text


@only_scripted
async def test_a_redirect_from_lm_studio_is_not_followed(site):
    site.studio.redirect_to = site.other.url
    box = await site.box()
    with pytest.raises(BadRequestError, match="lacks the API of LM Studio"):
        await site.pin("a", "small")
    assert any("LM Studio cannot be asked" in notice for notice in notices(box))
    assert site.other.keys_at("/api/") == set()


@only_scripted
async def test_a_key_that_may_not_read_the_routes_still_serves(cluster, site):
    site.proxy.shows_info = False
    await site.box()
    await cluster.serving(1, "theirs")
    with pytest.raises(BadRequestError, match="Use a key that may read"):
        await site.pin("a", "small")


@only_scripted
async def test_after_a_crash_our_model_waits_for_litellm_and_is_still_ours(cluster, site, tmp_path):
    box = await site.box()
    await site.pin("a", "small")
    shutil.copytree(cluster.home, tmp_path / "crashed")
    await stop(box.task)
    site.studio.models.append("n")
    shutil.copytree(tmp_path / "crashed", cluster.home, dirs_exist_ok=True)
    await site.proxy.stop()
    site.studio.calls.clear()

    await site.box()
    await until(lambda: len(site.studio.calls) >= 6)  # the box has made its plan more than once
    await site.proxy.start()
    await cluster.serving(1, "a")
    assert site.studio.changes == ["+n", "-n"]
    await site.unpin("a")
    await site.changes_become("+n", "-n", "-n")


@only_scripted
async def test_a_pin_follows_its_route_but_not_to_an_unnamed_address(cluster, site):
    box = await site.box()
    await site.pin("a", "small")
    site.proxy.shows_info, before = False, site.proxy.info_requests
    await until(lambda: site.proxy.info_requests >= before + 3)
    assert site.studio.changes == ["+n"]  # what LiteLLM last said still holds

    site.proxy.shows_info = True
    site.proxy.model_list = [deployment("small", "openai/org/n", f"{site.studio.url}/v1")]
    await site.changes_become("+n", "-n", "+org/n")
    site.proxy.model_list = [deployment("small", "openai/m", f"{site.other.url}/v1")]
    await site.changes_become("+n", "-n", "+org/n", "-org/n")
    await until(lambda: card_of(box, "a").state == "ready")
    await cluster.serving(1, "a")
    assert (await cluster.ask.chat("moved", model="a")).content == "moved"
    assert site.other.keys_at("/api/") == set()


@only_scripted
async def test_one_box_manages_an_lm_studio_however_it_reaches_it(cluster, site):
    await cluster.own_box("direct", engines=[f"http://localhost:{site.studio.port}"])
    await cluster.order("load", "direct", model="n", source="n", gpu="lmstudio")
    await site.box()
    with pytest.raises(BadRequestError, match="Another tokenroom agent"):
        await site.pin("a", "chat")


@only_scripted
async def test_doctor_checks_each_named_lm_studio_without_litellms_key(cluster, site):
    litellm = f"{site.proxy.url}?lmstudio={site.studio.url}&lmstudio={site.other.url}"
    settings = cluster.settings(engines=[litellm, site.studio.url], engine_api_key=LITELLM_KEY)
    report, hardware = Report(quiet=True), await HardwareMonitor(5).read()
    await doctor._check_attached_engines(settings, hardware, report)
    working = [check["subject"] for check in report.checks if check["result"] == "ok"]
    assert working == ["litellm", "lmstudio", "lmstudio"]
    assert site.studio.keys_at("/") == site.other.keys_at("/") == {""}


@only_scripted
async def test_doctor_checks_the_engines_beside_a_malformed_one(cluster, site):
    engines = [f"{site.proxy.url}?typo=1", site.studio.url]
    settings = cluster.settings(engines=engines, engine_api_key=LITELLM_KEY)
    report, hardware = Report(quiet=True), await HardwareMonitor(5).read()
    await doctor._check_attached_engines(settings, hardware, report)
    assert [check["subject"] for check in report.checks[:2]] == ["engine", "lmstudio"]
    assert report.checks[1]["result"] == "ok"
