"""The measurements on one line. Each returns its samples, by row and subject.

The subjects take turns with the same content, and each round has new content.
"""

import asyncio
import math
import sys
import time
from collections import defaultdict

from benchmarks.lines.client import NoAnswerError
from benchmarks.lines.site import NGINX, OURS, PLAIN
from benchmarks.lines.texts import picture_question

CONVERSATION_BYTES, FOLLOW_UP_BYTES = 400_000, 2_000
PICTURE_BYTES, SMALL_BYTES = 3_000_000, 40_000
STREAM_TOKENS = 200
IDLE_S = 10
# On a line that stalls, every turn meets its first stall this late: in the midst of a picture,
# and after the small request, which would otherwise measure only the stall.
_FIRST_STALL_S = 8


def _samples():
    return defaultdict(lambda: defaultdict(list))


def _in_turn(subjects, round_number):
    return subjects[::-1] if round_number % 2 else subjects


async def _begin_turn(site, subject):
    await site.prepare(subject)
    site.stall_in(_FIRST_STALL_S)
    return site.clients[subject]


async def _first_token_s(client, messages):
    """Return the time to the first token. It is infinite if no whole answer comes."""
    try:
        return (await client.ask(messages)).first_token_s
    except NoAnswerError as error:
        print(f"No answer: {error}", file=sys.stderr)
        return math.inf


async def conversation(site, texts):
    samples = _samples()
    for number in range(3):
        opening, question = texts.conversation(CONVERSATION_BYTES), texts.question(FOLLOW_UP_BYTES)
        for subject in _in_turn([OURS, NGINX, PLAIN], number):
            answer = await (await _begin_turn(site, subject)).ask(opening)
            samples["opening_s"][subject].append(answer.first_token_s)
            client, before = await _begin_turn(site, subject), site.sent(subject)
            follow_up_s = await _first_token_s(client, [*opening, answer.message, question])
            samples["follow_up_s"][subject].append(follow_up_s)
            samples["follow_up_kb"][subject].append((site.sent(subject) - before)["up"] / 1e3)
    return samples


async def tokens(site, texts):
    """Count the bytes from a stream's first token to its last, and those of an idle room."""
    samples, question = _samples(), texts.question(200)
    for subject in (OURS, NGINX, PLAIN):
        counts = []

        def note(subject=subject, counts=counts):
            counts.append(site.sent(subject))

        await (await _begin_turn(site, subject)).ask([question], STREAM_TOKENS, note)
        sent = counts[-1] - counts[0]
        samples["token_bytes"][subject].append(sent.total() / (STREAM_TOKENS - 1))
        samples["token_bytes_up"][subject].append(sent["up"] / (STREAM_TOKENS - 1))
    await _begin_turn(site, OURS)
    await asyncio.sleep(1)
    before, since = site.sent(OURS), time.monotonic()
    await asyncio.sleep(IDLE_S)
    sent, seconds = site.sent(OURS) - before, time.monotonic() - since
    samples["idle_bytes_per_s"][OURS].append(sent.total() / seconds)
    samples["idle_bytes_per_s_up"][OURS].append(sent["up"] / seconds)
    return samples


async def picture(site, texts):
    samples, is_slow = _samples(), site.line.up_mbit < 5
    for number in range(2 if is_slow else 3):
        question = picture_question(PICTURE_BYTES)
        small = [texts.question(SMALL_BYTES) for _ in range(3)]
        with_plain = not is_slow or (number == 0 and site.line.stall_s)
        for subject in _in_turn([OURS, NGINX, PLAIN] if with_plain else [OURS, NGINX], number):
            for row, value in await _picture_turn(site, subject, question, small):
                samples[row][subject].append(value)
    return samples


async def _picture_turn(site, subject, question, small):
    """Time small requests alone. Then time the picture, with a small request halfway through it."""
    client = await _begin_turn(site, subject)
    rows = [("alone_s", await _first_token_s(client, [message])) for message in small[1:]]
    await _begin_turn(site, subject)
    sent, events = site.sent(subject), site.events()
    upload = asyncio.create_task(_first_token_s(client, [question]))
    while not upload.done() and (site.sent(subject) - sent)["up"] < PICTURE_BYTES / 2:
        await asyncio.wait([upload], timeout=0.01)
    overlaps = not upload.done()
    during_s = await _first_token_s(client, small[:1])
    rows += [("picture_s", await upload), ("during_s", during_s if overlaps else math.inf)]
    rows.append(("picture_mb", (site.sent(subject) - sent)["up"] / 1e6))
    if subject == OURS:
        since = site.events() - events
        rows += [(name, since[name]) for name in ("reconnects", "boxes lost")]
    return rows
