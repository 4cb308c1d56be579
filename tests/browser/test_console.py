"""The console's pages in a real browser."""

import asyncio
import json

from aiohttp import web
from playwright.async_api import expect

from tests.support import llama_server
from tests.support.console import login_link
from tests.support.engine import ScriptedEngine, chunk, ending
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.keys import KeyStore
from tokenroom_protocol.commands import NoticeKind

ODD = "<img src=x onerror=alert(1)>\"'`$x\r\n</option></code><script>alert(2)</script>"
PATIENT = {"box_silence_s": 20, "bridge_silence_s": 20}  # starting a browser can starve the roles


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def say(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    return page.locator(".answer").last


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
    history = [message["content"] for message in first.engine.requests[-1]["messages"]]
    assert history == ["one PAUSE two", "one", "think"]

    await say(page, "fail")
    await expect(answer.locator(".problem")).to_contain_text("No such luck.")
    await expect(page.get_by_label("Message")).to_have_value("fail")

    await button(page, "New chat").click()
    await say(page, "begun PAUSE finished")
    await expect(answer.locator(".words")).to_have_text("begun")
    (await cluster.box("b1", continues=["content"])).engine.go.set()
    await cluster.serving(2)
    await first.kill()
    await expect(answer.locator(".words")).to_have_text("begun finished")
    await expect(answer.locator(".pill")).to_contain_text(["b0 · card", "b1 · card"])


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

    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    await stop(cluster.relay_task)
    await expect(title).to_have_text("The room is out of reach")
    await stop(cluster.gateway_task)
    await expect(title).to_have_text("Out of contact")


async def test_the_operator_loads_drains_unloads_and_removes(cluster, page, tmp_path, monkeypatch):
    cluster.limit(**PATIENT)
    await cluster.start(boxes=0)
    write_gguf(tmp_path / "a.gguf")
    weights = (tmp_path / "a.gguf").read_bytes() + bytes(3_000_000)
    hub = await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": weights})
    hub.stand_in(monkeypatch)
    hub.pause_at = 2_000_000
    models = tmp_path / "models"
    await cluster.own_box(model_dir=models, llama_server=llama_server.install(tmp_path))
    await cluster.gateway(wrapper_api_key="secret")
    await page.goto(login_link(cluster.gateway_url))
    await button(page, "Load a model on b").click()
    assert page.url == f"{cluster.gateway_url}/dashboard"

    form, box = page.locator("#load-dialog"), page.get_by_role("article", name="b")
    await form.get_by_label("Name").fill("m")
    await form.get_by_label("Source").fill("hf:org/repo")
    await form.get_by_text("Optional settings").click()
    await form.get_by_label("Context").fill("512")
    sampling = form.get_by_label("Sampling", exact=True)
    await sampling.fill("top_p=7")
    await page.keyboard.press("Enter")
    await expect(form.get_by_role("alert")).to_contain_text("top_p")
    await sampling.fill("top_k = 20")
    await page.keyboard.press("Enter")
    await expect(box.locator(".operation")).to_contain_text("MB of 3 MB")
    hub.go.set()
    await expect(page.locator("#toasts")).to_contain_text("is ready")
    launch = json.loads((await cluster.ask.chat("launch", model="m")).content)
    assert (launch["top_k"], "512" in launch["flags"]) == (20, True)

    async def confirm(name, verb):
        await box.get_by_role("button", name=name).click()
        await button(page.locator("#confirm-dialog"), verb).click()

    await confirm("Unload m", "Cancel")
    await confirm("Drain b", "Drain")
    await expect(box.locator(".pill")).to_have_text("draining")
    await button(box, "Resume b").click()
    await expect(box.locator(".pill")).to_have_text("ready")
    await confirm("Unload m", "Unload")
    await confirm("Remove the files of m", "Remove")
    await until(lambda: not list(models.rglob("*.gguf")))
    await button(page, "Log out").click()
    await expect(page.get_by_text("The dashboard needs a key")).to_be_visible()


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


async def test_keys_copying_and_the_theme_over_plain_http(cluster, page):
    await cluster.start()
    limited = KeyStore(cluster.home).add("guest", ["m"], None)
    await cluster.gateway(wrapper_api_key="sésame")
    url = cluster.gateway_url.replace("127.0.0.1", "gateway.test")

    async def enter(key):
        if not await page.locator("#key-dialog").is_visible():
            await button(page, "Enter an API key").click()
        await page.get_by_label("API key", exact=True).fill(key)
        await page.keyboard.press("Enter")

    await page.goto(url)
    await enter("wrong")
    await expect(page.get_by_text("does not know that key")).to_be_visible()
    await enter(limited)
    await expect((await say(page, "hello")).locator(".words")).to_have_text("hello")

    assert await page.evaluate("navigator.clipboard") is None
    await page.get_by_label("Anthropic", exact=True).check()
    await button(page, "Copy the base URL").click()
    await page.get_by_label("Message").press("ControlOrMeta+v")
    await expect(page.get_by_label("Message")).to_have_value(url)

    await button(page, "Switch between light and dark").press("Enter")
    await page.get_by_role("link", name="Dashboard").click()
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")
    await expect(page.get_by_text("This key may not see the cluster")).to_be_visible()
    await enter("sésame")
    await expect(page.get_by_role("article", name="b0")).to_be_visible()


class OtherSite(ScriptedEngine):
    """A page on another port, which keeps the cookies that the browser sends it."""

    def routes(self):
        return [web.get("/", self.page)]

    async def page(self, request):
        self.cookies = request.headers.get("Cookie", "")
        return web.Response(text="<body></body>", content_type="text/html")


TRY_TO_DRAIN = """async ([url, proof]) => {
  const body = JSON.stringify({node: "b0", action: "drain"});
  const post = {method: "POST", body, credentials: "include"};
  const status = (path, options) => fetch(url + path, options).then((r) => r.status, () => 0);
  const statuses = await Promise.all([
    status("/console/orders", {...post, mode: "no-cors"}),
    status("/console/orders", {...post, headers: {Authorization: `Operator ${proof}`}}),
    status("/console/state", {credentials: "include"}),
    status("/v1/models", {credentials: "include"}),
  ]);
  document.body.innerHTML = `<iframe src="${url}/dashboard"></iframe>
    <form method="post" enctype="text/plain" action="${url}/console/orders">
    <input name='${body.slice(0, -1)},"x":"' value='"}'></form>`;
  await new Promise((loaded) => (document.querySelector("iframe").onload = loaded));
  return statuses;
}"""


async def test_another_sites_page_can_neither_give_orders_nor_ride_the_login(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    OperatorKey.make().save(cluster.home)
    site = await cluster.engine(OtherSite)
    http = await cluster.gateway(wrapper_api_key="secret", allowed_origins=["*", site.url])
    await page.goto(login_link(cluster.gateway_url))
    await expect(button(page, "Drain b0")).to_be_visible()
    assert await page.evaluate("document.cookie") == ""
    # No other page can read this. It is handed over to show that it would not suffice either.
    proof = await page.evaluate("localStorage.getItem('tokenroom.proof')")

    other = await page.context.new_page()
    for origin in (site.url.replace("127.0.0.1", "localhost"), site.url):
        await other.goto(origin)
        statuses = await other.evaluate(TRY_TO_DRAIN, [cluster.gateway_url, proof])
        assert not any(200 <= status < 300 for status in statuses)
        assert await other.frames[1].locator("#main").count() == 0
        async with other.expect_navigation() as posted:
            await other.evaluate("document.forms[0].submit()")
        assert (await posted.value).status == 403

    assert "tokenroom_operator" in site.cookies  # browsers do not keep ports apart
    drain, stolen = {"node": "b0", "action": "drain"}, {"Cookie": site.cookies}
    replies = await asyncio.gather(
        http.post("/console/orders", json=drain, headers=stolen),
        http.get("/v1/models", headers=stolen),
    )
    assert [reply.status for reply in replies] == [403, 401]
    assert [card.state for card in cluster.boxes[0].box.report().models] == ["ready"]
    both = stolen | {"Authorization": f"Operator {proof}"}
    assert (await http.post("/console/orders", json=drain, headers=both)).status == 202
    await cluster.serving(0)
