"""Keys, logins and other sites' pages, in a real browser."""

import asyncio
import os

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support.console import login_link
from tests.support.engine import ScriptedEngine
from tests.support.pages import MISFITS, PATIENT, button, enter_key, pasted, restart_gateway, say
from tests.support.waiting import stop
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.keys import KeyStore

ODD_KEY = "sé'same $HOME$&"


@pytest.mark.slow
async def test_keys_copying_and_the_theme_over_plain_http(cluster, page, program_on_path):
    program_on_path("curl")
    cluster.limit(**PATIENT)
    await cluster.start()
    OperatorKey.make().save(cluster.home)
    limited = KeyStore(cluster.home).add("guest", ["m"], None)
    await cluster.gateway(wrapper_api_key=ODD_KEY)
    url = cluster.gateway_url.replace("127.0.0.1", "gateway.test")

    await page.goto(url)
    await enter_key(page, "wrong")
    await expect(page.get_by_text("does not know that key")).to_be_visible()
    await enter_key(page, limited)
    await expect(page.get_by_label("Message")).to_be_focused()
    await page.set_viewport_size({"width": 320, "height": 568})
    assert await page.evaluate(MISFITS) == []
    await expect((await say(page, "hello")).locator(".words")).to_have_text("hello")

    assert await page.evaluate("navigator.clipboard") is None
    await page.get_by_label("Anthropic", exact=True).check()
    await button(page, "Copy the base URL").click()
    assert await pasted(page) == url
    await button(page, "Log in").click()
    await expect(page.locator("#login-dialog pre")).to_have_text(f"tokenroom console --url {url}")
    await page.keyboard.press("Escape")

    await button(page, "Switch between light and dark").press("Enter")
    await page.get_by_role("link", name="Dashboard").click()
    await expect(page.locator("html")).to_have_css("color-scheme", "dark")
    await expect(page.get_by_text("This key may not see the cluster")).to_be_visible()
    await enter_key(page, ODD_KEY)
    await expect(page.get_by_role("article", name="b0")).to_be_visible()
    await expect(page.locator("main")).to_be_focused()

    await page.get_by_role("link", name="Home").click()
    await expect(button(page, "Send")).to_be_enabled()  # the scripts have loaded
    await button(page, "Copy the OpenAI example").click()
    assert "same" not in await page.locator("main").inner_text()
    example = (await pasted(page)).replace("gateway.test", "127.0.0.1")
    shell = await asyncio.create_subprocess_shell(
        example, stdout=asyncio.subprocess.PIPE, env={"PATH": os.environ["PATH"]}
    )
    assert b'"Hello!"' in (await shell.communicate())[0]


@pytest.mark.slow
async def test_a_locked_page_names_a_dead_gateway_and_unlocks_when_keys_are_gone(cluster, page):
    cluster.limit(**PATIENT)
    await cluster.start()
    await cluster.gateway(wrapper_api_key="secret")
    dashboard = await page.context.new_page()
    await dashboard.goto(f"{cluster.gateway_url}/dashboard")
    await expect(dashboard.get_by_text("The dashboard needs a key")).to_be_visible()
    await page.goto(cluster.gateway_url)
    await expect(page.get_by_text("The chat needs a key")).to_be_visible()
    await page.get_by_label("Message").fill("typed before")

    await stop(cluster.gateway_task)
    await enter_key(page, "secret")
    dialog = page.locator("#key-dialog")
    await expect(dialog.get_by_role("alert")).to_contain_text("The gateway does not answer")
    await restart_gateway(cluster)
    await expect(dialog).to_be_hidden()
    await expect(page.get_by_label("Message")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.locator(".words")).to_have_text("typed before")
    await expect(dashboard.get_by_role("article", name="b0")).to_be_visible()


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


@pytest.mark.slow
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
