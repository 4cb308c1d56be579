"""What the dashboard shows, in a real browser."""

import re

import pytest
from playwright.async_api import expect

from tests.support.console import login_link
from tests.support.engine import chunk, ending
from tests.support.pages import MISFITS, PATIENT, button, freeze, say
from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.commands import NoticeKind

ODD = "<img src=x onerror=alert(1)>\"'`$x\r\n</option></code><script>alert(2)</script>"


@pytest.mark.slow
async def test_the_dashboard_watches_a_box_die_and_return_and_then_the_rest(cluster, page):
    await cluster.start(boxes=2)
    http = await cluster.gateway()
    await http.post("/v1/chat/completions", json={"messages": user("private words")})
    await page.goto(f"{cluster.gateway_url}/dashboard")
    title, box = page.get_by_role("heading", level=1), page.get_by_role("article", name="b0")
    await expect(title).to_have_text("The cluster is healthy")
    await expect(page.locator("#requests tbody tr")).to_contain_text(["7 → 2"])
    await expect(page.locator("#usage")).to_contain_text("9 tokens in 30 days")
    await expect(page.locator("#savings")).to_contain_text("$0.50 in, $1.50 out · assumed")
    await expect(page.locator("#savings")).to_contain_text(re.compile(r"since \w+ \d+, \d{4}"))
    await expect(page.locator("#boxes-hint")).to_contain_text("View only")
    assert "private" not in await page.content()

    await page.get_by_role("region", name="Recent requests").last.focus()
    await cluster.boxes[0].kill()
    await expect(title).to_have_text("1 box is offline")
    await expect(box).to_contain_text("Last seen")
    await cluster.box("b0")
    await expect(box.locator(".pill").first).to_have_text("ready")
    await expect(title).to_have_text("The cluster is healthy")
    await expect(page.locator("#requests .scroll")).to_be_focused()

    await stop(cluster.relay_task)
    await expect(title).to_have_text("The room is out of reach")
    await stop(cluster.gateway_task)
    await expect(title).to_have_text("Out of contact")
    await expect(page.locator("#age")).to_contain_text("Last updated")


@pytest.mark.slow
async def test_it_never_calls_a_drained_model_or_old_figures_healthy(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    OperatorKey.make().save(cluster.home)
    await cluster.box("b1", models=["other"])
    await cluster.gateway()
    await page.clock.install()
    await page.goto(f"{cluster.gateway_url}/dashboard")
    title = page.get_by_role("heading", level=1)
    await expect(page.locator("#state")).to_contain_text("healthyServing 2 models")

    await freeze(page, "**/console/state")
    await page.clock.fast_forward(7000)
    await expect(title).to_have_text("Waiting for the gateway")
    await expect(page.locator("#age")).to_have_text(re.compile(r"Last updated \d+ s ago"))
    await page.unroute_all(behavior="ignoreErrors")
    await page.clock.fast_forward(15_000)
    await expect(title).to_have_text("The cluster is healthy")
    await expect(page.locator("#age")).to_be_hidden()

    await cluster.order("unload", "b1", drain=True)
    await expect(title).to_have_text("1 box is drained")
    await expect(page.locator("#state")).to_contain_text("No card serves other.")
    await page.get_by_role("link", name="Home").click()
    await expect(page.locator("#state")).to_contain_text("1 box is drained. No card serves other.")


@pytest.mark.slow
async def test_the_chart_keeps_the_past_and_a_phone_shows_every_figure(cluster, page):
    cluster.limit(**PATIENT, heartbeat_s=0.2)  # the chart then spans a minute
    await cluster.start(boxes=0)
    node, gone = "the-workstation-under-the-stairs", "Qwen3-Coder-30B-A3B-Instruct-UD-Q4_K_XL"
    box = await cluster.box(node, models=["m", gone])
    await cluster.serving(1, gone)
    await cluster.serving(1)
    box.engine.scripts["big"] = chunk(content="x") + ending("stop", 123_456, 9_876_543)
    box.engine.scripts["long"] = (400, {"error": {"n_prompt_tokens": 5000, "n_ctx": 4096}})
    http = await cluster.gateway()
    for model, text in (("m", "big"), ("m", "word " * 40), (gone, "word " * 40), (gone, "long")):
        await http.post("/v1/chat/completions", json={"model": model, "messages": user(text)})
    await until(lambda: all(any(card.traffic.tokens_per_s) for card in box.box.cards))
    box.engine.models.remove(gone)
    await cluster.serving(0, gone)

    await page.goto(f"{cluster.gateway_url}/dashboard")
    await expect(page.locator(".card h4:not(.muted)")).to_have_text(["m"])
    await expect(page.locator(".legend li")).to_have_text([gone, "m"])
    await expect(page.locator(".throughput polygon")).to_have_count(2)
    await expect(page.locator("#requests")).to_contain_text("context exceeded")
    await expect(page.locator("#usage")).to_contain_text(gone)
    for width in (390, 320):
        await page.set_viewport_size({"width": width, "height": 700})
        assert await page.evaluate(MISFITS) == []

    await box.kill()
    await expect(page.locator(".card .pill").first).to_have_text("offline")
    await cluster.box(node, models=["new"])
    await expect(page.locator(".legend li")).to_have_text([gone, "m", "new"])
    await expect(page.locator(".throughput polygon")).to_have_count(2)


@pytest.mark.slow
async def test_odd_names_stay_text_and_still_work(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start(boxes=0)
    OperatorKey.make().save(cluster.home)
    node = "<b>Küche</b> \"'&amp;"
    box = await cluster.box(node, models=[ODD])
    box.box.notify(NoticeKind.SWAP, ODD, ODD)
    await cluster.serving(1, ODD)
    await cluster.gateway()
    await page.goto(cluster.gateway_url)
    assert await page.locator("#models code").text_content() == ODD
    answer = await say(page, "<img src=x>")
    await expect(answer.locator(".pill")).to_contain_text(node)
    await expect(answer.locator(".words")).to_have_text("<img src=x>")
    await expect(page.locator("main :is(img, script, b)")).to_have_count(0)

    await page.goto(login_link(cluster.gateway_url))
    await page.get_by_role("button", name="Drain").click()
    await expect(page.locator("#confirm-title")).to_have_text(f"Drain {node}?")
    await button(page, "Drain").click()
    await cluster.serving(0, ODD)
    assert await page.locator(".card h4").first.text_content() == ODD
    await expect(page.locator(".notice p")).to_contain_text("'`$x")
    for part in ("#requests", "#notices", "#usage", "#savings", ".legend"):
        await expect(page.locator(part)).to_contain_text("<script>alert(2)</script>")
    await expect(page.locator("main :is(img, script, b)")).to_have_count(0)
