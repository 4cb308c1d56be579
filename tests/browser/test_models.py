"""The models page, and the other pages in a room with a library, in a real browser."""

import shutil
import threading
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.console import login_link
from tests.support.gguf import write_gguf
from tests.support.home import ONE_MODEL, TWO_MODELS, Home
from tests.support.hub import ScriptedHub
from tests.support.pages import MISFITS, PATIENT, button, enter_key, freeze, say
from tests.support.waiting import PATIENCE_S, until
from tokenroom_boxagent.weights import description
from tokenroom_gateway.keys import KeyStore

ODD = "<img src=x onerror=alert(1)>\"'`$x</option>"


@pytest.fixture
async def home(cluster, tmp_path, monkeypatch):
    cluster.limit(**PATIENT)
    await cluster.start(boxes=0)
    return Home(cluster, tmp_path, monkeypatch)


async def open_as_operator(cluster, page, path="/library"):
    await cluster.gateway()
    await page.goto(login_link(cluster.gateway_url).replace("/dashboard", path))


async def fill(page, name, source):
    await button(page, "Add a model").press("Enter")
    form = page.locator("#add-dialog")
    await form.get_by_label("Name").fill(name)
    await form.get_by_label("Source").fill(source)
    return form


async def answer(page, verb):
    await button(page.locator("#confirm-dialog"), verb).press("Enter")


def row(page, model):
    return page.get_by_role("listitem", name=model, exact=True)


@pytest.mark.slow
async def test_the_operator_previews_adds_keeps_and_drops_a_model_by_keyboard(cluster, page, home):
    await home.box("b", TWO_MODELS, ONE_MODEL)
    await open_as_operator(cluster, page)
    await expect(page.locator("#library")).to_contain_text("tokenroom library add")
    form = await fill(page, "a", "a.gguf")
    await form.get_by_label("Context").fill("8192")
    await button(form, "Check the fit").press("Enter")
    await expect(form.locator("#fit .pill")).to_have_text(["fits", "does not fit"])
    await form.get_by_label("Context").fill("4096")
    await expect(form.locator("#fit")).to_be_empty()
    await page.keyboard.press("Enter")
    entry = row(page, "a")
    await expect(entry.locator(".pill")).to_have_text("unloaded")
    await expect(button(page, "Add a model")).to_be_focused()

    copies = entry.get_by_label("Copies kept")
    await copies.fill("1")
    await (await home.editor()).change("a", idleS=77)  # someone else, meanwhile
    await expect(entry.get_by_label("Idle seconds")).to_have_value("77")
    await expect(copies).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(entry.locator(".pill")).to_have_text("loaded")
    await expect(entry.locator(".reasons")).to_contain_text("--copies 1 keeps it")
    await expect(page.locator("#cards .tag")).to_have_text("library")
    saved = (await (await home.editor()).read()).by_name["a"]
    assert (saved.copies, saved.idle_s, saved.ctx) == (1, 77, 4096)

    await button(entry, "Drop a").press("Enter")
    await answer(page, "Drop")
    await expect(page.locator("#library")).to_contain_text("The library is empty")
    await expect(page.get_by_role("region", name="Library", exact=True)).to_be_focused()


@pytest.mark.slow
async def test_the_forms_explain_mistakes_start_fresh_and_ask_before_replacing(cluster, page, home):
    await home.box()
    await home.add("a")
    await open_as_operator(cluster, page)
    form = await fill(page, "a", "missing.gguf")
    for label, text, words in [
        ("Copies kept", "-1", "Copies kept should be a whole number, 0 or more."),
        ("Copies kept", "2000", "Copies kept should be at most 1,024."),
        ("Context", "0", "Context should be a whole number above 0."),
    ]:
        await form.get_by_label("Name").fill("new")
        await form.get_by_label(label).fill(text)
        await form.get_by_label("Name").press("Enter")
        await expect(form.get_by_role("alert")).to_have_text(words)
        await expect(form.get_by_label(label)).to_be_focused()
        await form.get_by_label(label).clear()
    await page.keyboard.press("Enter")
    await expect(form.get_by_role("alert")).to_contain_text("There is no file")
    await expect(form.get_by_label("Source")).to_have_value("missing.gguf")
    await form.get_by_text("Optional settings").click()
    await form.get_by_label("Slots").fill("3")
    await page.keyboard.press("Escape")

    await fill(page, "a", "b.gguf")
    await expect(form.get_by_label("Slots")).to_have_value("")
    await page.keyboard.press("Enter")
    await answer(page, "Cancel")
    await expect(form.get_by_role("alert")).to_contain_text("Nothing was changed")
    await button(form, "Add").click()
    await expect(page.locator("#confirm-words")).to_contain_text("It is a.gguf now")
    await answer(page, "Replace")
    entry = row(page, "a")
    await expect(entry.locator(".facts")).to_contain_text("b.gguf")

    idle = entry.get_by_label("Idle seconds")
    await idle.fill("soon")
    await page.keyboard.press("Enter")
    await expect(entry.get_by_role("alert")).to_contain_text("Idle seconds should be a whole")
    await entry.get_by_role("button", name="Undo").click()
    await expect(idle).to_have_value("")
    for text, saved in (("60", 60), ("", None)):
        await idle.fill(text)
        await page.keyboard.press("Enter")
        await expect(entry.get_by_role("button", name="Save")).to_have_count(0)
        assert (await (await home.editor()).read()).by_name["a"].idle_s == saved

    await page.goto(f"{cluster.gateway_url}/dashboard")
    await expect(page.get_by_role("article", name="b")).to_be_visible()
    await expect(page.locator(".last-failure")).to_have_count(0)


@pytest.mark.slow
async def test_a_slow_hash_and_a_transfer_show_progress_and_hold_nothing_up(
    cluster, page, home, monkeypatch, tmp_path
):
    weights = write_gguf(tmp_path / "far.gguf", block_count=9).read_bytes() + bytes(3_000_000)
    hub = await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": weights})
    hub.stand_in(monkeypatch)
    await home.box()
    await home.add("far", source="hf:org/repo")
    hashed, describe = threading.Event(), description.describe

    def slowly(source, folders, holdings, progress):
        progress("Hashing a.gguf", 2 * 10**9, 8 * 10**9)
        hashed.wait(PATIENCE_S)
        return describe(source, folders, holdings, progress)

    monkeypatch.setattr(description, "describe", slowly)
    await open_as_operator(cluster, page)
    form = await fill(page, "a", "a.gguf")
    await page.keyboard.press("Enter")
    await expect(form.locator(".operation")).to_contain_text("2.0 GB of 8.0 GB · 25%")
    await button(form, "Close").click()
    await page.reload()
    await expect(page.locator("#library .operation")).to_contain_text("Adding a · Hashing")

    hub.pause_at = 2_000_000
    await row(page, "far").get_by_label("Copies kept").fill("1")
    await page.keyboard.press("Enter")
    await expect(row(page, "far").locator(".operation")).to_contain_text("from Hugging Face")
    await expect(row(page, "far").locator(".operation")).to_contain_text("MB of 3 MB")
    hashed.set()
    await expect(row(page, "a")).to_be_visible()
    await page.goto(f"{cluster.gateway_url}/dashboard")
    await expect(page.locator(".operation")).to_contain_text("Fetching hf:org/repo")
    await expect(page.locator(".stored")).to_have_count(0)  # nobody may remove it meanwhile
    hub.go.set()
    await expect(page.locator(".card .pill")).to_have_text("ready")


@pytest.mark.slow
async def test_a_viewer_sees_odd_names_as_text_on_a_phone_and_can_change_nothing(
    cluster, page, home
):
    await home.box("b", ONE_MODEL, ONE_MODEL)
    await cluster.order("load", model="pinned", source="c.gguf", gpu="1")
    await home.add(ODD, "long-" * 30, source="a.gguf")
    await home.add("big", source="b.gguf", ctx=100_000)
    limited = KeyStore(cluster.home).add("guest", ["big"], None)
    await cluster.gateway(wrapper_api_key="secret")
    await page.goto(f"{cluster.gateway_url}/library")
    await enter_key(page, limited)
    await expect(page.get_by_text("This key may not see the cluster")).to_be_visible()
    await enter_key(page, "secret")
    await expect(page.get_by_role("heading", level=1)).to_have_text("big cannot be loaded")
    await expect(row(page, "big")).to_contain_text("fits no card")
    await expect(page.locator("#library h3").first).to_have_text(ODD)
    await expect(page.locator("#cards .tag")).to_have_text("pinned")
    await expect(page.locator("#cluster :is(button, input, img)")).to_have_count(0)

    await page.goto(login_link(cluster.gateway_url).replace("/dashboard", "/library"))
    await expect(button(page, f"Drop {ODD}")).to_be_visible()
    for width in (390, 320):
        await page.set_viewport_size({"width": width, "height": 700})
        assert await page.evaluate(MISFITS) == []
    await freeze(page, "**/console/models")
    await expect(page.locator("#age")).to_contain_text("Last updated")
    await page.unroute_all(behavior="ignoreErrors")


@pytest.mark.slow
async def test_the_chat_waits_for_a_load_and_the_dashboard_knows_the_library(cluster, page, home):
    await home.box()
    await home.add("a", "b")
    await open_as_operator(cluster, page, "/dashboard")
    title = page.get_by_role("heading", level=1)
    await expect(title).to_have_text("The cluster is healthy")
    await expect(page.locator("#state p")).to_have_text("2 models load on demand.")
    await page.goto(cluster.gateway_url)
    await expect(title).to_have_text("Connected")
    await expect(page.locator("#models .pill")).to_have_text(["on demand"] * 2)

    running = cluster.run(cluster.ask.chat("one PAUSE two", model="b"))
    await until(Path("paused").exists)
    await expect(page.locator("#model option")).to_have_text(["a (on demand)", "b"])
    await expect(page.locator("#model")).to_have_value("a")  # it never changes under a typist
    await page.goto(cluster.gateway_url)
    await expect(page.locator("#model")).to_have_value("b")
    await page.locator("#model").select_option("a")
    reply = await say(page, "Hello")
    await expect(reply).to_contain_text("Loading the model")
    Path("go").touch()
    await running
    await expect(reply.locator(".words")).to_have_text("Hello")

    await page.goto(f"{cluster.gateway_url}/dashboard")
    await expect(page.locator(".card .tag")).to_have_text("library")
    await page.get_by_role("button", name="Unload a").click()
    await expect(page.locator("#confirm-words")).to_contain_text("returns on demand")
    await answer(page, "Unload")
    await expect(page.locator(".card .pill")).to_have_text("empty")
    await expect(title).to_have_text("The cluster is healthy")


@pytest.mark.slow
async def test_the_load_form_shares_a_card_and_names_only_what_it_would_replace(
    cluster, page, home
):
    await home.box("b", TWO_MODELS)
    await cluster.order("load", model="a", source="a.gguf", ctx=4096)
    await open_as_operator(cluster, page, "/dashboard")
    form = page.locator("#load-dialog")

    async def load(name, *, beside):
        await button(page, "Load a model on b").click()
        await form.get_by_label("Name").fill(name)
        await form.get_by_label("Source").fill(f"{name}.gguf")
        await form.get_by_label("Share the card").set_checked(beside)
        await button(form, "Load").click()

    await load("e", beside=True)
    await expect(page.locator(".card .pill")).to_have_text(["ready"] * 2)
    await expect(page.locator(".card header p").first).to_contain_text("shared with e")
    await expect(page.get_by_role("meter", name="Shared memory")).to_have_count(1)
    await expect(page.locator("#state p")).to_have_text("Serving 2 models on 1 card.")
    await load("b", beside=False)
    await expect(form.get_by_role("alert")).to_contain_text("a and e share this card")
    await page.keyboard.press("Escape")
    await load("e", beside=False)
    await expect(page.locator("#confirm-title")).to_have_text("Replace e?")


@pytest.mark.slow
async def test_after_up_a_found_model_is_added_and_answers_on_a_real_engine(
    page, commands, real, tmp_path
):
    (folder := tmp_path / "nas").mkdir()
    shutil.copy(real.model, folder / "Mine.gguf")
    commands.environment |= {"TOKENROOM_CACHE": real.cache, "TOKENROOM_MODEL_PATHS": folder}
    up = commands.start("up", "--port", 0, "--relay-port", 0, "--box-port", 0, TOKENROOM_THREADS=1)
    await up.says("tokenroom is ready")
    await page.goto(login_link(await up.url("gateway")))
    await expect(button(page, "Log out")).to_be_visible()
    await page.get_by_role("link", name="Models").click()
    await expect(page.locator("#cards .tag")).to_have_text("starter")
    await button(page, f"Add {folder / 'Mine.gguf'}").click()
    form = page.locator("#add-dialog")
    await button(form, "Check the fit").click()
    await expect(form.locator("#fit .pill")).to_have_text("fits")  # the starter is no pin
    await button(form, "Add").click()
    await expect(row(page, "mine").locator(".pill")).to_have_text("unloaded")
    await page.get_by_role("link", name="Home").click()
    await page.locator("#model").select_option("mine")
    await expect((await say(page, "Hello")).locator(".pill")).to_contain_text("card cpu")
