"""What a user does on the console's pages."""

import asyncio

from playwright.async_api import expect

from tests.support.waiting import stop

PATIENT = {"box_silence_s": 20, "bridge_silence_s": 20}  # starting a browser can starve the roles
# The elements that reach beyond the side of the screen or of their panel, or over a neighbour.
MISFITS = """() => [...document.querySelectorAll(":is(.bar, main) *")].filter((element) => {
  if (!element.checkVisibility() || element.closest(".table, .clipped, svg, select")) return false;
  const [own, next] = [element, element.nextElementSibling].map((e) => e?.getBoundingClientRect());
  const frame = (element.closest(".panel") ?? document.body).getBoundingClientRect();
  const isCut = element.matches("td, .gauge") && element.scrollWidth > element.clientWidth + 1;
  const isFigure = element.matches(".number");
  const isBeside = isFigure && next && next.top === own.top && next.left > own.left;
  return isCut || own.right > frame.right + 1 || (isBeside && next.left - own.right < 8);
}).map((element) => element.outerHTML.slice(0, 80))"""


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def say(page, text):
    await expect(button(page, "Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    return page.locator(".answer").last


async def enter_key(page, key):
    if not await page.locator("#key-dialog").is_visible():
        await button(page, "Enter an API key").press("Enter")
    await page.get_by_label("API key", exact=True).fill(key)
    await page.keyboard.press("Enter")


async def pasted(page):
    """The clipboard's text, read by pasting, which also works over plain HTTP."""
    await expect(page.locator(".toast").last).to_contain_text("Copied")
    await page.locator(".toast button").last.click()
    prompt = page.get_by_label("Message")
    await prompt.clear()
    await prompt.press("ControlOrMeta+v")
    return await prompt.input_value()


async def restart_gateway(cluster, **settings):
    await stop(cluster.gateway_task)
    return await cluster.gateway(gateway_port=int(cluster.gateway_url.split(":")[2]), **settings)


async def freeze(page, route):
    """Holds back the page's requests, as a frozen gateway does, until `unroute_all`."""
    held = asyncio.Queue()
    await page.route(route, lambda request: held.put_nowait(request))
    await held.get()
