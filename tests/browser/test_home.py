"""The home page and its chat, in a real browser."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.support.engine import chunk, ending
from tests.support.pages import MISFITS, PATIENT, button, pasted, say
from tests.support.waiting import stop, until

PROSE = [
    "2**3 + 4**2 and 2*3*4",
    "pass **kwargs to f(**kwargs) in __init__",
    "<img src=x onerror=alert(1)> <b>plain</b>",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/console/logout)",
    "[1]: https://example.test/source",
]
MARKDOWN = "\n\n".join(
    [
        *PROSE,
        "```print(1)```",
        "````markdown\n```py\nx = 1\n```\n````",
        "# Title",
        "3. **bold**\n4. *slanted*",
        "| a | b |\n|---|--:|\n| 1 | 2 |",
        "[site](https://example.test/) ![cat](https://example.test/cat.png)",
    ]
)
TOO_LONG = (400, {"error": {"message": "too long", "n_prompt_tokens": 5000, "n_ctx": 4096}})
HIDDEN_BELOW = "(list) => list.scrollHeight - list.scrollTop - list.clientHeight"


def history(engine):
    return [message["content"] for message in engine.requests[-1]["messages"]]


async def is_at_end(page):
    return await page.locator("#turns").evaluate(HIDDEN_BELOW) < 2


async def test_the_chat_streams_stops_reasons_fails_and_follows_a_failover(cluster, page):
    await cluster.start(continues=["content"])
    first = cluster.boxes[0]
    first.engine.scripts["think"] = (
        chunk(reasoning_content="Hm.") + chunk(content="**4**") + ending()
    )
    first.engine.scripts["fail"] = (400, {"error": {"message": "No such luck."}})
    await cluster.gateway()
    await page.goto(cluster.gateway_url)

    answer = await say(page, "one PAUSE two")
    await expect(answer.locator(".words")).to_have_text("one")
    await button(page, "Stop").click()
    await expect(answer).to_contain_text("Stopped")
    await until(lambda: first.engine.aborted)

    await say(page, "think")
    await expect(answer.locator(".words strong")).to_have_text("4")
    await answer.get_by_text("Reasoning").click()
    await expect(answer.get_by_text("Hm.")).to_be_visible()
    assert history(first.engine) == ["one PAUSE two", "one", "think"]

    await say(page, "fail")
    await expect(answer.locator(".problem")).to_contain_text("No such luck.")
    await expect(page.get_by_label("Message")).to_have_value("fail")
    await expect(page.get_by_text("Not added to the conversation")).to_be_visible()

    await button(page, "New chat").click()
    await say(page, "begun PAUSE finished")
    await expect(answer.locator(".words")).to_have_text("begun")
    (await cluster.box("b1", continues=["content"])).engine.go.set()
    await cluster.serving(2)
    await first.kill()
    await expect(answer.locator(".words")).to_have_text("begun finished")
    await expect(answer.locator(".pill")).to_contain_text(["b0 · card", "b1 · card"])


@pytest.mark.slow
async def test_an_answer_keeps_its_characters_and_loads_nothing(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    cluster.boxes[0].engine.scripts["show"] = chunk(content=MARKDOWN) + ending()
    await cluster.gateway()
    await page.goto(cluster.gateway_url)
    words = (await say(page, "show")).locator(".words")
    await expect(words.locator("> p")).to_have_text([*PROSE, "print(1)", "site cat"])
    assert await words.locator("pre").text_content() == "```py\nx = 1\n```"
    await expect(words.locator("h3, strong, em, td")).to_have_text(
        ["Title", "bold", "slanted", "1", "2"]
    )
    await expect(words.locator("ol")).to_have_attribute("start", "3")
    await expect(words.locator("td").last).to_have_css("text-align", "right")
    await expect(words.locator("img, b")).to_have_count(0)
    links = await words.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])")
    assert links == [[f"https://example.test/{p}", "noopener noreferrer"] for p in ("", "cat.png")]
    await button(page, "Copy the answer").click()
    assert await pasted(page) == MARKDOWN
    await page.set_viewport_size({"width": 320, "height": 568})
    assert await page.evaluate(MISFITS) == []


@pytest.mark.slow
async def test_the_conversation_survives_stops_typing_and_leaving(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    engine, pieces = cluster.boxes[0].engine, asyncio.Queue()

    async def slowly():
        while piece := await pieces.get():
            yield chunk(content=piece)
        yield ending()

    engine.scripts["long"] = lambda _: slowly()
    await cluster.gateway()
    await page.goto(cluster.gateway_url)
    prompt, answer = page.get_by_label("Message"), page.locator(".answer").last

    await prompt.fill("PAUSE first")
    await button(page, "Send").dblclick(delay=30)
    await until(lambda: engine.paused)
    await expect(button(page, "Stop")).to_be_visible()
    await page.keyboard.press("Escape")
    await expect(answer).to_contain_text("Stopped")
    engine.go.set()
    await say(page, "second")
    await expect(answer.locator(".words")).to_have_text("first second")

    async def grow(word):
        pieces.put_nowait(f"{word}\n\n" * 30)
        await expect(answer).to_contain_text(word)

    await say(page, "long")
    await grow("alpha")
    await prompt.fill("a draft\n" * 6)
    await grow("beta")
    assert await is_at_end(page)
    await page.locator("#turns").hover()
    await page.mouse.wheel(0, -10_000)
    await until(lambda: page.locator("#turns").evaluate("(list) => list.scrollTop === 0"))
    await grow("gamma")
    assert not await is_at_end(page)

    await page.get_by_role("link", name="Dashboard").click()
    await page.get_by_role("link", name="Home").click()
    await expect(page.locator(".question")).to_have_text(["PAUSE first", "second", "long"])
    await expect(answer).to_contain_text("Stopped")
    await expect(prompt).to_have_value("a draft\n" * 6)
    await expect((await say(page, "last")).locator(".words")).to_have_text("last")
    assert history(engine)[:3] == ["PAUSE first\n\nsecond", "first second", "long"]
    assert "gamma" in history(engine)[3]
    async with page.expect_event("framenavigated"):
        await page.evaluate("history.go(-2)")  # the browser may revive the first page as it was
    await until(lambda: page.evaluate("document.querySelectorAll('.question').length === 4"))


@pytest.mark.slow
async def test_the_input_and_an_error_are_in_view_on_every_screen(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    long = "far too long\n" * 80 + "end"
    cluster.boxes[0].engine.scripts[long] = TOO_LONG
    await cluster.gateway()
    await page.goto(cluster.gateway_url)
    answer = await say(page, "hello")
    await expect(answer.locator(".words")).to_have_text("hello")
    for width, height in ((1280, 600), (390, 664), (320, 568)):
        await page.set_viewport_size({"width": width, "height": height})
        await expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
        await say(page, long)
        await expect(answer.locator(".problem")).to_be_in_viewport(ratio=0.99)
        await expect(button(answer, "New chat")).to_be_in_viewport(ratio=0.99)
        assert (await page.evaluate("scrollY"), await page.evaluate(MISFITS)) == (0, [])
    await button(answer, "New chat").click()
    await expect(page.locator(".turn")).to_have_count(0)
    await expect(page.get_by_label("Message")).to_have_value(long)


@pytest.mark.slow
async def test_the_chosen_model_and_the_typing_outlast_a_restart_of_its_box(cluster, page):
    await cluster.start()
    box = await cluster.box("b1", models=["other"])
    await cluster.serving(1, "other")
    await cluster.gateway()
    await page.clock.install()
    await page.goto(cluster.gateway_url)
    prompt, chosen = page.get_by_label("Message"), page.locator("#model :checked")

    async def shows(part, text):
        async def has_it():
            await page.clock.fast_forward(2000)  # the page's pause between two polls
            return text in await part.inner_text()

        await until(has_it)

    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Model", exact=True).select_option("other")
    await prompt.fill("half a")
    await box.kill()
    await shows(chosen, "other (unavailable)")
    await shows(page.locator("#state"), "1 box is offline. No card serves other.")
    await expect(page.locator("#models .pill")).to_have_text(["1 of 1 ready", "0 of 1 ready"])
    await cluster.boxes[0].kill()
    await shows(page.locator("#state"), "nothing to serve")
    await page.keyboard.type(" thought")

    await cluster.box("b0")
    await cluster.box("b1", models=["other"])
    await shows(page.locator("#state"), "2 cards ready")
    await expect(chosen).to_have_text("other")
    await page.keyboard.press("Enter")
    await expect(page.locator(".words")).to_have_text("half a thought")
    await expect(page.locator(".answer .model")).to_have_text("other")

    await stop(cluster.gateway_task)
    await shows(page.locator("#state"), "Out of contact")
    await expect(page.locator("#age")).to_contain_text("Last updated")
