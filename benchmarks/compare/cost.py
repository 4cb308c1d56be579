"""What a subject adds to each request and each token."""

import asyncio
import itertools
import statistics
import time

from benchmarks.compare.card import Spec
from benchmarks.compare.subjects import running

SUBJECTS = ["engine alone", "nginx", "sglang-router", "LiteLLM", "tokenroom", "tokenroom up"]
CLIENTS = 64
SHORT_TOKENS = 8
STREAM_TOKENS = 300
_numbers = itertools.count()


def question():
    return [{"role": "user", "content": f"Question {next(_numbers)}: what is the time?"}]


async def keep_asking(subject, clients, seconds):
    async def client():
        while time.monotonic() < end:
            times.append((await subject.caller.ask(question(), SHORT_TOKENS)).seconds)

    times, end = [], time.monotonic() + seconds
    await asyncio.gather(*(client() for _ in range(clients)))
    return times


async def stream_together(subject, tokens):
    await asyncio.gather(*(subject.caller.ask(question(), tokens, True) for _ in range(CLIENTS)))


async def cpu_during(subject, work):
    before = subject.cpu_s()
    outcome = await work
    return {name: s - before[name] for name, s in subject.cpu_s().items()}, outcome


async def measure(name, peers, seconds):
    async with running(name, [Spec()], peers) as subject:
        await keep_asking(subject, 8, seconds / 4)
        latency_s = statistics.median(await keep_asking(subject, 1, seconds / 2))
        cpu, times = await cpu_during(subject, keep_asking(subject, CLIENTS, seconds))
        per_request = {part: 1e3 * s / len(times) for part, s in cpu.items()}
        memory_mb = subject.memory_mb()
    async with running(name, [Spec(write_per_s=50)], peers) as subject:
        await stream_together(subject, SHORT_TOKENS)
        cpu, _ = await cpu_during(subject, stream_together(subject, STREAM_TOKENS))
        per_token = {part: 1e6 * s / CLIENTS / STREAM_TOKENS for part, s in cpu.items()}
        memory_mb = max(memory_mb, subject.memory_mb())
    return {
        "latency_ms": 1e3 * latency_s,
        "request_ms": sum(per_request.values()),
        "token_us": sum(per_token.values()),
        "memory_mb": memory_mb,
        "request_ms_by_process": per_request,
        "token_us_by_process": per_token,
    }
