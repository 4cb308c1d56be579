import re
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.waiting import PATIENCE_S

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync", "--no-first-run", "--no-proxy-server"]
# gateway.test is a name for loopback that the browser does not trust, like a machine's name on a
# home network. No other name resolves.
HOSTS = "MAP gateway.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
HEADLESS = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-startup-window"]

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="session")
def chromium(program_on_path, tmp_path_factory):
    """The address of one browser for all these tests, each of which has its own event loop."""
    profile = tmp_path_factory.mktemp("chromium")
    flags = [*HEADLESS, *OFFLINE, f"--host-resolver-rules={HOSTS}", f"--user-data-dir={profile}"]
    command = [program_on_path("chromium"), *flags, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        address = next(found for line in browser.stderr if (found := re.search(r"ws://\S+", line)))
        browser.stderr.close()  # or a full pipe would block it
        yield address[0]
        browser.terminate()


@pytest.fixture
async def page(chromium, cluster):
    """Fails the test if a script throws, or if the page's own policy blocks something."""
    faults = []

    def note(message):
        if "Content Security Policy" in message.text and "frame-ancestors" not in message.text:
            faults.append(message.text)

    async with async_playwright() as playwright:
        context = await (await playwright.chromium.connect_over_cdp(chromium)).new_context()
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", note)
        yield await context.new_page()
        await context.close()
    assert faults == []
