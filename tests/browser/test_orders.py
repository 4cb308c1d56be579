"""The operator's orders on the dashboard, in a real browser."""

import json
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.support import llama_server
from tests.support.console import login_link
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.pages import PATIENT, button

VALUES = "(fields) => fields.map((field) => field.value)"


@pytest.fixture
async def shop(cluster, page, tmp_path, monkeypatch):
    """The operator's page, a box `b` with one empty card, and a hub whose download stalls."""
    cluster.limit(**PATIENT)
    await cluster.start(boxes=0)
    models = tmp_path / "models"
    weights = write_gguf(models / "a.gguf").read_bytes() + bytes(3_000_000)
    hub = await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": weights})
    hub.stand_in(monkeypatch)
    hub.pause_at = 2_000_000
    await cluster.own_box(model_dir=models, llama_server=llama_server.install(tmp_path))
    await cluster.gateway(wrapper_api_key="secret")
    await page.goto(login_link(cluster.gateway_url))
    form, box = page.locator("#load-dialog"), page.get_by_role("article", name="b")

    async def fill(name, source, opener="Load a model on b"):
        await button(box, opener).press("Enter")
        await form.get_by_label("Name").fill(name)
        await form.get_by_label("Source").fill(source)

    async def answer(verb):
        await button(page.locator("#confirm-dialog"), verb).press("Enter")

    async def confirm(name, verb):
        await box.get_by_role("button", name=name).press("Enter")
        await answer(verb)

    return SimpleNamespace(
        hub=hub, models=models, form=form, box=box, fill=fill, answer=answer, confirm=confirm
    )


@pytest.mark.slow
async def test_the_operator_loads_drains_unloads_and_removes_by_keyboard(cluster, page, shop):
    form, box = shop.form, shop.box
    await shop.fill("m", "hf:org/repo", "Load a model on card cpu of b")
    assert page.url == f"{cluster.gateway_url}/dashboard"
    await form.get_by_text("Optional settings").click()
    await form.get_by_label("Context").fill("512")
    await form.get_by_label("Sampling", exact=True).fill("top_k = 20")
    await page.keyboard.press("Enter")
    await expect(box.locator(".operation")).to_contain_text("MB of 3 MB")
    shop.hub.go.set()
    await expect(page.locator("#toasts")).to_contain_text("is ready")
    await expect(box).to_be_focused()
    launch = json.loads((await cluster.ask.chat("launch", model="m")).content)
    assert (launch["top_k"], "512" in launch["flags"]) == (20, True)

    await button(box, "Load a model on b").click()
    await expect(form.get_by_label("Context")).to_be_hidden()
    assert not any(await form.locator("input:not([type=checkbox])").evaluate_all(VALUES))
    await page.keyboard.press("Escape")

    await shop.confirm("Unload m", "Cancel")
    await shop.confirm("Drain b", "Drain")
    await expect(box.locator(".pill")).to_have_text("draining")
    await expect(button(box, "Resume b")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(box.locator(".pill")).to_have_text("ready")
    await shop.confirm("Unload m", "Unload")
    await expect(box.locator(".stored")).to_contain_text("On disk")
    await expect(box).to_be_focused()
    await shop.confirm("Remove the files of m", "Remove")
    await expect(box.locator(".stored")).to_have_count(0)
    await expect(box).to_be_focused()
    assert [path.name for path in shop.models.rglob("*.gguf")] == ["a.gguf"]
    await button(page, "Log out").click()
    await expect(page.get_by_text("The dashboard needs a key")).to_be_visible()


@pytest.mark.slow
async def test_the_form_explains_mistakes_and_asks_before_it_replaces(cluster, page, shop):
    form, question = shop.form, page.locator("#confirm-title")
    await shop.fill(" ", "missing.gguf")
    await page.keyboard.press("Enter")
    await expect(form.get_by_role("alert")).to_have_text("Name is needed.")
    await page.keyboard.type("m")
    await form.get_by_text("Optional settings").click()
    for label, text, words in [
        ("Context", "-5", "Context should be a whole number above 0."),
        ("Slots", "99999999999", "Slots is too large."),
        ("Sampling", "top_p=7", "Sampling: top_p should be at most 1."),
        ("Sampling", "temp=1", "Sampling: temp is not one of temperature, top_p"),
        ("Sampling while thinking", "hot", "Sampling while thinking should look like"),
    ]:
        field = form.get_by_label(label, exact=True)
        await field.fill(text)
        await form.get_by_text("Optional settings").click()
        await form.get_by_label("Name").press("Enter")
        await expect(form.get_by_role("alert")).to_contain_text(words)
        await expect(field).to_be_focused()
        await field.clear()

    await form.get_by_label("Context").fill("512")
    await page.keyboard.press("Enter")
    await button(shop.box, "Edit and try again").click()
    await expect(form.get_by_label("Context")).to_be_visible()
    await expect(form.get_by_label("Context")).to_have_value("512")

    await cluster.order("load", model="m", source="a.gguf")  # while the form is open
    await expect(form.locator("[name=gpu]")).to_contain_text("holds m")
    for name in ("new", "m"):
        await form.get_by_label("Name").fill(name)
        await page.keyboard.press("Enter")
        await expect(question).to_be_visible()
        await expect(question).to_have_text("Replace m?")
        await shop.answer("Cancel")
        await expect(form.get_by_role("alert")).to_contain_text("Nothing was changed")
        await expect(form.locator("form")).not_to_have_attribute("aria-busy", "true")


@pytest.mark.slow
async def test_stop_and_unload_each_do_what_they_say_during_a_download(cluster, page, shop):
    box, hub = shop.box, shop.hub
    hub.alive.clear()  # so that the download hangs before its first byte
    await shop.fill("part", "hf:org/repo")
    await page.keyboard.press("Enter")
    await shop.confirm("Stop loading part", "Stop")
    await expect(box.locator(".operation")).to_have_count(0)
    await expect(box.locator(".stored")).to_have_count(0)
    hub.alive.set()

    await cluster.order("load", model="m", source="a.gguf")
    await shop.fill("m", "hf:org/repo")
    await page.keyboard.press("Enter")
    await shop.answer("Replace")
    await expect(box.locator(".operation")).to_contain_text("MB of 3 MB")
    await box.get_by_role("button", name="Unload m").click()
    await expect(page.locator("#confirm-words")).to_contain_text("download that was to replace it")
    await shop.answer("Unload")
    await expect(box.locator(".pill")).to_have_text("empty")
    await expect(box.locator(".operation")).to_have_count(0)
    stored = box.locator(".stored p")
    await expect(stored).to_have_text(["Only partly on disk · hf:org/repo", "On disk · a.gguf"])
    (shop.models / "a.gguf").unlink()
    await expect(stored).to_have_count(1)
