"""Measures the latency, CPU time and memory that each proxy adds to requests and tokens."""

import asyncio
from collections import Counter, defaultdict

from benchmarks.compare import latency
from benchmarks.compare.client import SHORT_TOKENS, keep_asking, question
from benchmarks.compare.scripted_card import Spec
from benchmarks.compare.subjects import ALONE, all_running

SUBJECTS = [ALONE, "nginx", "sglang-router", "LiteLLM", "tokenroom", "tokenroom up"]
CLIENTS = 64
STREAM_TOKENS = 300


async def stream_together(subject, tokens):
    streams = [subject.client.ask(question(), tokens, stream=True) for _ in range(CLIENTS)]
    return await asyncio.gather(*streams)


async def cpu_during(subject, work):
    before = subject.cpu_s()
    outcome = await work
    return {name: s - before[name] for name, s in subject.cpu_s().items()}, outcome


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

    def asking(users, turn_s):
        return lambda subject: keep_asking(subject.client, users, turn_s)

    async with all_running(SUBJECTS, Spec(), peers) as subjects:
        await take_turns(subjects, 1, asking(8, seconds / 10))
        added = await latency.alternate(subjects, 2 * seconds, latency.TURN_S)
        for name, added_ms in added.items():
            rows[name]["added_ms"] = added_ms
        cpu, answers = await take_turns(subjects, 10, asking(1, seconds / 40))
        note("lone_request_ms", cpu, answers, 1e3)
        cpu, answers = await take_turns(subjects, 4, asking(CLIENTS, seconds / 4))
        note("request_ms", cpu, answers, 1e3)
    async with all_running(SUBJECTS, Spec(write_per_s=50), peers) as subjects:
        await take_turns(subjects, 1, lambda subject: stream_together(subject, SHORT_TOKENS))
        cpu, streams = await take_turns(subjects, 2, lambda s: stream_together(s, STREAM_TOKENS))
        note("token_us", cpu, streams, 1e6 / STREAM_TOKENS)
    return rows
