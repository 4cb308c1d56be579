import pytest
from playwright.async_api import async_playwright, expect

from tests.support.waiting import PATIENCE_S

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# A name for loopback that the browser does not trust, like a machine's name on a home network.
PLAIN_HOST = "--host-resolver-rules=MAP gateway.test 127.0.0.1"

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture
async def page(cluster, program_on_path):
    """Fails the test if a script throws, or if the page's own policy blocks something."""
    faults = []

    def note(message):
        if "Content Security Policy" in message.text and "frame-ancestors" not in message.text:
            faults.append(message.text)

    program, flags = program_on_path("chromium"), [*OFFLINE, PLAIN_HOST, "--no-proxy-server"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=flags)
        context = await browser.new_context()
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", note)
        yield await context.new_page()
        await browser.close()
    assert faults == []
