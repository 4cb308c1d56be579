"""Measures the latency, CPU time and memory that each proxy adds to requests and tokens."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections import Counter, defaultdict

from benchmarks.compare.scripted_card import Spec
from benchmarks.compare.subjects import running

SUBJECTS = ["engine alone", "nginx", "sglang-router", "LiteLLM", "tokenroom", "tokenroom up"]
CLIENTS = 64
SHORT_TOKENS = 8
STREAM_TOKENS = 300
_numbers = itertools.count()


def question():
    return [{"role": "user", "content": f"Question {next(_numbers)}: what is the time?"}]


async def keep_asking(subject, clients, seconds):
    async def user():
        while time.monotonic() < end:
            times.append((await subject.client.ask(question(), SHORT_TOKENS)).seconds)

    times, end = [], time.monotonic() + seconds
    await asyncio.gather(*(user() for _ in range(clients)))
    return times


async def stream_together(subject, tokens):
    streams = [subject.client.ask(question(), tokens, stream=True) for _ in range(CLIENTS)]
    return await asyncio.gather(*streams)


async def cpu_during(subject, work):
    before = subject.cpu_s()
    outcome = await work
    return {name: s - before[name] for name, s in subject.cpu_s().items()}, outcome


@contextlib.asynccontextmanager
async def all_running(spec, peers):
    async with contextlib.AsyncExitStack() as stack:
        yield {n: await stack.enter_async_context(running(n, [spec], peers)) for n in SUBJECTS}


async def take_turns(subjects, rounds, work):
    """Return each subject's CPU time and outcomes. They alternate, as the CPU's speed drifts."""
    cpu, outcomes = defaultdict(Counter), defaultdict(list)
    for _ in range(rounds):
        for name, subject in subjects.items():
            used, outcome = await cpu_during(subject, work(subject))
            cpu[name].update(used)
            outcomes[name] += outcome
    return cpu, outcomes


async def measure(peers, seconds):
    rows = {name: {} for name in SUBJECTS}

    def note(what, cpu, units, scale):
        for name, row in rows.items():
            parts = {part: scale * s / len(units[name]) for part, s in cpu[name].items()}
            row |= {what: sum(parts.values()), f"{what}_by_process": parts}
            row["memory_mb"] = max(row.get("memory_mb", 0), subjects[name].memory_mb())

    async with all_running(Spec(), peers) as subjects:
        await take_turns(subjects, 1, lambda subject: keep_asking(subject, 8, seconds / 10))
        cpu, times = await take_turns(subjects, 20, lambda s: keep_asking(s, 1, seconds / 40))
        note("lone_request_ms", cpu, times, 1e3)
        for name, row in rows.items():
            row["latency_ms"] = 1e3 * statistics.median(times[name])
        cpu, times = await take_turns(subjects, 4, lambda s: keep_asking(s, CLIENTS, seconds / 4))
        note("request_ms", cpu, times, 1e3)
    async with all_running(Spec(write_per_s=50), peers) as subjects:
        await take_turns(subjects, 1, lambda subject: stream_together(subject, SHORT_TOKENS))
        cpu, streams = await take_turns(subjects, 2, lambda s: stream_together(s, STREAM_TOKENS))
        note("token_us", cpu, streams, 1e6 / STREAM_TOKENS)
    return rows
