"""The chat offers an agent, and shows each of its steps."""

from playwright.async_api import expect

from tests.support import agents
from tests.support.dialects import call
from tests.support.pages import say

MARKUP = "<img src=x onerror=alert(1)> **bold**"


async def test_steps_appear_as_they_happen_and_stay_text(cluster, page, tmp_path):
    lamps = agents.Lamps(tmp_path)
    calls = call(0, "lamp_on", room=MARKUP), call(1, "fail"), call(2, "wait")
    plan = [agents.say("Look.", *calls), agents.say("Done.")]
    await agents.start(cluster, plan, agents.house({"lamps": lamps.config()}))
    await page.goto(cluster.gateway_url)
    await expect(page.locator("#models li[data-key=house]")).to_contain_text("agent")
    await page.select_option("#model", "house")
    await say(page, "Light!")
    steps = page.locator(".step summary")
    await expect(steps).to_have_text(["lamp_on done", "fail failed", "wait running"])
    lamps.notes.with_suffix(".go").touch()
    await expect(page.locator(".words:visible, .step code")).to_have_text(
        ["Look.", "lamp_on", "fail", "wait", "Done."]
    )
    await expect(page.locator(".answer footer")).to_contain_text("2 tokens")
    await page.reload()
    await steps.first.click()
    await expect(page.locator(".step .output").first).to_have_text(f"The lamp in {MARKUP} is on.")
    await expect(page.locator(".step img, .output strong")).to_have_count(0)
