"""The chat says when a fallback or a vendor wrote an answer."""

from playwright.async_api import expect

from tests.support.pages import say


async def test_an_answer_that_left_the_house_in_place_of_another_model_says_both(cluster, page):
    await cluster.start()
    hub = await cluster.box("hub", models=["cloud"])
    await cluster.serving(1, "cloud")
    hub.box.cards[0].hosted = "openai"
    for running in (hub, cluster.boxes[0]):
        running.box.is_paused = running is not hub
        running.box.announce_change()
    await cluster.serving(0)
    await cluster.gateway(fallbacks=["m=cloud"])
    await page.goto(cluster.gateway_url)
    await expect(page.locator("#model option")).to_have_text(["cloud (hosted)", "m (unavailable)"])
    await expect(page.locator("#model")).to_have_value("m")
    await say(page, "hi")
    for words in ("cloud", "in place of m", "hosted by openai"):
        await expect(page.locator(".answer footer")).to_contain_text(words)
