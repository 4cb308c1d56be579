"""Resting boxes and their energy on the console's pages, in a real browser."""

import pytest
from playwright.async_api import expect

from tests.support.console import login_link
from tests.support.pages import MISFITS, PATIENT, button
from tests.support.sleepers import ScriptedNeighbour
from tests.support.waiting import until
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.cards import EnergyReport
from tokenroom_protocol.sleep import SleeperAction

MARKUP = "<img src=x> uses 9 GB"


@pytest.mark.slow
async def test_the_operator_sees_every_rest_and_pauses_resumes_and_wakes(cluster, page):
    cluster.limit(**PATIENT, wake_s=2)
    OperatorKey.make().save(cluster.home)
    await cluster.start(boxes=2)
    await (neighbour := ScriptedNeighbour(cluster)).keep("pc", "big", hosted="openai")
    gaming = cluster.boxes[1].box
    gaming.yielded[gaming.cards[0].gpu], gaming.stays_awake = MARKUP, "a GPU is busy"
    gaming.energy = EnergyReport(meter="a", joules=9_000_000)
    gaming.announce_change()
    await cluster.serving(1)
    await cluster.gateway()
    await page.goto(login_link(cluster.gateway_url))
    heading = page.locator("#state")
    b0, b1, pc = (page.get_by_role("article", name=node) for node in ("b0", "b1", "pc"))
    await expect(heading).to_contain_text("The cluster is healthy")
    await expect(heading).to_contain_text("1 box is asleep. 1 card is left to another program.")
    await expect(b1).to_contain_text(f"Left to another program: {MARKUP}.")
    await expect(b1).to_contain_text("It stays awake: a GPU is busy.")
    await expect(page.locator("#savings")).to_contain_text("≈ 2.5 kWh")

    await button(b0, "Pause b0").press("Enter")
    await button(page.locator("#confirm-dialog"), "Pause").press("Enter")
    await expect(button(b0, "Resume b0")).to_be_focused()
    await expect(heading).to_contain_text("1 model is resting")
    for path, part in (("/", "#models"), ("/library", "#cards"), ("/dashboard", "#boxes")):
        await page.goto(cluster.gateway_url + path)
        await expect(page.locator(part)).to_contain_text("paused")
        await expect(page.locator(part)).to_contain_text("asleep")
        await expect(page.locator(part)).to_contain_text("leaves the house: openai")
        await expect(page.locator("main")).not_to_contain_text("offline")
        for width in (340, 1300):
            await page.set_viewport_size({"width": width, "height": 900})
            assert await page.evaluate(MISFITS) == []
    await button(b0, "Resume b0").click()
    await cluster.serving(1)

    await button(pc, "Wake pc").click()
    await until(lambda: SleeperAction.WAKE in neighbour.orders)
    await expect(heading).to_contain_text("1 box did not wake")
    await expect(pc.locator(".problem")).to_contain_text("Switch it on")


@pytest.mark.slow
async def test_a_cluster_that_sleeps_whole_is_well(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start(boxes=0)
    await ScriptedNeighbour(cluster).keep("pc", "big")
    await cluster.gateway()
    for path, title in (("/dashboard", "The cluster is asleep"), ("/library", "The boxes sleep")):
        await page.goto(cluster.gateway_url + path)
        await expect(page.locator("#state h1")).to_have_text(title)
        await expect(button(page, "Wake pc")).to_have_count(0)  # only the operator has it
