"""Measures how long answers take on four cards with two slots each, for several traffic mixes."""

import asyncio
import contextlib
import random
import statistics
import time
from dataclasses import dataclass, replace

from benchmarks.compare.scripted_card import CHARS_PER_TOKEN, CROWDING, Spec
from benchmarks.compare.subjects import running

SUBJECTS = ["nginx", "sglang-router", "tokenroom", "earliest-finish"]
FAST = Spec(slots=2, read_per_s=4000, write_per_s=200, crowding=CROWDING, cached_prompts=2)
SLOW = replace(FAST, read_per_s=FAST.read_per_s / 3, write_per_s=FAST.write_per_s / 3)
UNEQUAL = [SLOW, FAST, FAST, SLOW]


@dataclass(frozen=True)
class Mix:
    cards: list[Spec]
    users: int = 4
    turns: int = 10


MIXES = {
    "growing conversations": Mix(UNEQUAL),
    "the same, with roomy caches": Mix([replace(card, cached_prompts=32) for card in UNEQUAL]),
    "one-shot prompts": Mix(UNEQUAL, turns=1),
    "overload": Mix(UNEQUAL, users=16),
    "equal cards": Mix([FAST] * 4),
}


def prose(rng, tokens):
    return rng.randbytes(tokens * CHARS_PER_TOKEN // 2).hex()


async def converse(client, mix, rng, end, times):
    """Chat until `end`: 300 to 900 tokens at first, then 50 to 250 a turn, with short pauses."""
    while True:
        messages = []
        for turn in range(mix.turns):
            await asyncio.sleep(rng.uniform(0, 0.2))
            if time.monotonic() >= end:
                return
            tokens = rng.randint(50, 250) if turn else rng.randint(300, 900)
            messages.append({"role": "user", "content": prose(rng, tokens)})
            answer = await client.ask(messages, rng.randint(16, 48), stream=True)
            messages.append({"role": "assistant", "content": answer.text})
            times.append(answer.seconds)


async def measure(mix, peers, seconds):
    """Run all subjects at once, each on its own cards and with the same conversations."""

    async def mean_ms(client):
        times, end = [], time.monotonic() + seconds
        users = [converse(client, mix, random.Random(n), end, times) for n in range(mix.users)]
        await asyncio.gather(*users)
        return 1e3 * statistics.mean(times)

    async with contextlib.AsyncExitStack() as stack:
        subjects = [await stack.enter_async_context(running(n, mix.cards, peers)) for n in SUBJECTS]
        means = await asyncio.gather(*(mean_ms(subject.client) for subject in subjects))
    return dict(zip(SUBJECTS, means, strict=True))
