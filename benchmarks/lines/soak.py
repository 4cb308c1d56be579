"""Runs mixed traffic while nothing fails, so every box that is lost or suspected is a mistake."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections import Counter

from benchmarks.lines.client import NoAnswerError
from benchmarks.lines.site import NGINX, OURS
from benchmarks.lines.texts import picture_question
from benchmarks.lines.workloads import CONVERSATION_BYTES, PICTURE_BYTES

BUSY_LOOPS_PER_CORE = 4
_PAUSE_BETWEEN_PICTURES_S = 15
# It ends by itself if the benchmark is killed.
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


@contextlib.contextmanager
def busy_cores():
    """Keep every core busy that this process may use."""
    with contextlib.ExitStack() as stack:
        for _ in range(BUSY_LOOPS_PER_CORE * len(os.sched_getaffinity(0))):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
            stack.callback(loop.kill)
        yield


async def soak(site, texts, minutes):
    """Return the counts of requests, and of the events in tokenroom's logs."""
    counts, before = Counter(requests=0, failed=0), site.events()
    ends_at = time.monotonic() + 60 * minutes

    async def ask(messages, tokens):
        counts["requests"] += 1
        try:
            return [(await site.clients[OURS].ask(messages, tokens)).message]
        except NoAnswerError as error:
            print(f"No answer: {error}", file=sys.stderr)
            counts["failed"] += 1
            await asyncio.sleep(1)
            return []

    async def chat():
        while time.monotonic() < ends_at:
            await ask([texts.question(300)], 200)

    async def agent():
        messages = []
        while time.monotonic() < ends_at:
            if not 0 < sum(len(message["content"]) for message in messages) < CONVERSATION_BYTES:
                messages = texts.conversation(CONVERSATION_BYTES // 2)
            messages += [*await ask(messages, 40), texts.question(4000)]
            await asyncio.sleep(2)

    async def pictures():
        """Every other one goes to nginx: another program's upload, which fills the buffer."""
        while time.monotonic() < ends_at:
            await ask([picture_question(PICTURE_BYTES)], 40)
            await asyncio.sleep(_PAUSE_BETWEEN_PICTURES_S)
            if time.monotonic() < ends_at:
                with contextlib.suppress(NoAnswerError):
                    await site.clients[NGINX].ask([picture_question(PICTURE_BYTES)])

    await asyncio.gather(chat(), agent(), pictures())
    return dict(counts) | {name: count - before[name] for name, count in site.events().items()}
