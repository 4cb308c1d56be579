"""The members page, and the pages of an ask-only member's gateway, in a real browser."""

import pytest
from playwright.async_api import expect

from tests.support.console import login_link
from tests.support.pages import MISFITS, PATIENT, button
from tests.support.private_room import Hub
from tokenroom_common.invitation_line import InvitationLine
from tokenroom_protocol.members import Rights

ODD = "<img src=x onerror=alert(1)>"
KEPT = "JSON.stringify([localStorage, sessionStorage, location.href, document.body.innerHTML])"


@pytest.fixture
async def hub(cluster):
    cluster.limit(**PATIENT)
    hub = await Hub(cluster).start()
    await cluster.bridge()
    return hub


async def test_the_operator_invites_and_revokes_by_keyboard_on_a_phone(cluster, page, hub):
    await cluster.box(ODD, settings={"home": hub.away()["home"]})
    await cluster.gateway()
    await page.set_viewport_size({"width": 320, "height": 640})
    await page.goto(login_link(cluster.gateway_url).replace("/dashboard", "/console/members"))
    await expect(page.locator("#shared")).to_contain_text(ODD)
    await button(page, "Invite a machine").press("Enter")
    await page.keyboard.type("<b>\n")
    await expect(page.locator("#invite-dialog .problem")).to_contain_text("up to 64 letters")
    name = "anna" * 16
    await page.get_by_label("Name").fill(name)
    await page.get_by_label("Ask only").press("Space")
    await button(page, "Invite").press("Enter")
    await expect(button(page, "Copy the invitation")).to_be_focused()
    await expect(page.locator("#line-facts")).to_contain_text(f"It leads to {cluster.url}")
    await page.keyboard.press("Enter")
    await expect(page.locator("#line-copied")).to_have_text("Copied.")
    text = await page.locator("#line").text_content()
    await page.keyboard.press("Escape")
    await expect(page.locator("#line")).to_be_empty()
    await expect(button(page, "Invite a machine")).to_be_focused()
    assert text not in await page.evaluate(KEPT)

    row = page.get_by_role("listitem", name=name)
    await expect(row.locator(".pill, .tag")).to_have_text(["ask only", "invited"])
    await hub.client(await hub.redeem(InvitationLine.parse(text).secret))
    await expect(row).to_contain_text("Connected now as client")
    assert await page.evaluate(MISFITS) == []
    for verb, remaining in (("Cancel", 1), ("Revoke", 0)):
        await button(row, f"Revoke {name}").press("Enter")
        await button(page.locator("#confirm-dialog"), verb).press("Enter")
        await expect(row).to_have_count(remaining)
    await expect(page.get_by_role("region", name="Members")).to_be_focused()
    assert (await hub.listing()).members == []


async def test_an_ask_only_members_pages_say_what_it_may_not_see(cluster, page, hub):
    await cluster.gateway(**hub.away(await hub.admit("anna", Rights.ASK)))
    for path, what in [
        ("/console/members", "members"),
        ("/library", "library"),
        ("/dashboard", "boxes"),
    ]:
        await page.goto(cluster.gateway_url + path)
        await expect(page.locator("h1")).to_have_text(f"This gateway may not see the {what}")
    headings = page.locator("#cluster h2:visible")
    await expect(headings).to_have_text(["Usage through this gateway", "At cloud prices"])
