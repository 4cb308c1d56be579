"""The work that is timed, and the checks that both servers really did the same work."""

import asyncio
import math
import statistics
import time
from dataclasses import dataclass, field

from benchmarks.ollama import texts
from benchmarks.ollama.client import Answer, UnfairError, ask

USERS = 4
WRITTEN_TOKENS = 80
MAX_REWRITTEN_TOKENS = 200  # a whole text has about 130
DOCUMENT_LINES = 80  # about 1,350 tokens
SINGLE_REQUESTS = 3
MAX_ROUNDS = len(texts.MISSPELT_TEXTS)

WRITING = "writing, one user"
WRITING_TOGETHER = "writing, four users"
FOLLOW_UP = "first token of a follow-up turn"
READING = "reading a long prompt"
REWRITING = "rewriting a given text"

# Each server has its own earlier answers in a follow-up, and their tokens can differ.
_PROMPT_TOLERANCE = 0.01
# The engines round differently, so their greedy answers can part ways and end at different points.
_ANSWER_TOLERANCE = 0.05
# A long prompt that came from a cache would be no slower than its follow-up.
_MIN_COLD_FACTOR = 1.5
# An answer that loops is easy to guess, which would favour n-gram speculation.
_MAX_REPETITION = 0.1


@dataclass(frozen=True)
class Sample:
    amount: int
    """How much was done: tokens read or written, or 1 for a first token."""
    seconds: float
    cpu_s: float
    answers: list[Answer]


@dataclass
class Comparison:
    """Runs each piece of work on one server and then on the other, and keeps pairs of samples."""

    servers: list
    pairs: dict[str, list[list[Sample]]] = field(default_factory=dict)

    async def warm_up(self):
        for server in self.servers:
            greetings = [_chat(f"Count from {user} to twenty.") for user in range(USERS)]
            await _write(server, greetings, 16)

    async def run_round(self, number):
        topics = [_chat(topic) for topic in texts.TOPICS[number::MAX_ROUNDS]]
        for topic in topics[:SINGLE_REQUESTS]:
            await self._measure(WRITING, _write, [topic], WRITTEN_TOKENS)
        await self._measure(WRITING_TOGETHER, _write, topics[-USERS:], WRITTEN_TOKENS)

        text = texts.MISSPELT_TEXTS[number]
        request = f"Repeat this text with its spelling mistakes corrected.\n\n{text}"
        await self._measure(REWRITING, _write, [_chat(request)], MAX_REWRITTEN_TOKENS)

        document = texts.long_document(number, DOCUMENT_LINES)
        conversations = {server.name: _chat(document) for server in self.servers}
        await self._measure(READING, _read, conversations)
        for question in texts.FOLLOW_UPS:
            await self._measure(FOLLOW_UP, _follow_up, conversations, question)

    async def _measure(self, row, work, *arguments):
        pairs = self.pairs.setdefault(row, [])
        samples = {}
        # The machine's speed drifts, so the servers take turns at going first.
        for server in reversed(self.servers) if len(pairs) % 2 else self.servers:
            cpu_before = server.cpu_s()
            amount, seconds, answers = await work(server, *arguments)
            samples[server.name] = Sample(amount, seconds, server.cpu_s() - cpu_before, answers)
        pairs.append([samples[server.name] for server in self.servers])


def _chat(text):
    # Without a system message, only one of the two servers would add the model's default one.
    system = {"role": "system", "content": "You are a helpful assistant."}
    return [system, {"role": "user", "content": text}]


async def _write(server, chats, tokens):
    started_at = time.perf_counter()
    answers = await asyncio.gather(*(ask(server.http, chat, tokens) for chat in chats))
    return sum(answer.tokens for answer in answers), time.perf_counter() - started_at, answers


async def _read(server, conversations):
    answer = await _next_turn(server, conversations[server.name])
    return answer.prompt_tokens, answer.first_token_s, [answer]


async def _follow_up(server, conversations, question):
    conversations[server.name].append({"role": "user", "content": question})
    answer = await _next_turn(server, conversations[server.name])
    return 1, answer.first_token_s, [answer]


async def _next_turn(server, messages):
    answer = await ask(server.http, messages, 1)
    messages.append({"role": "assistant", "content": answer.text})
    return answer


def check(pairs):
    """Raise UnfairError unless the samples compare like with like."""
    for row, samples in pairs.items():
        ours, theirs = ([a for pair in samples for a in pair[side].answers] for side in (0, 1))
        for a, b in zip(ours, theirs, strict=True):
            if not math.isclose(a.prompt_tokens, b.prompt_tokens, rel_tol=_PROMPT_TOLERANCE):
                raise UnfairError(f"{row}: read {a.prompt_tokens} and {b.prompt_tokens} tokens")
        written = [sum(answer.tokens for answer in side) for side in (ours, theirs)]
        if not math.isclose(*written, rel_tol=_ANSWER_TOLERANCE):
            raise UnfairError(f"{row}: wrote {written[0]} and {written[1]} tokens")
    for side in (0, 1):
        quickest = min(pair[side].seconds for pair in pairs[READING])
        warm = statistics.median(pair[side].seconds for pair in pairs[FOLLOW_UP])
        if quickest < _MIN_COLD_FACTOR * warm:
            raise UnfairError(f"a long prompt took {quickest:.2f} s, and a follow-up {warm:.2f} s")
    for row in (WRITING, WRITING_TOGETHER):
        share = statistics.mean(_repetition(a.text) for ours, _ in pairs[row] for a in ours.answers)
        if share > _MAX_REPETITION:
            raise UnfairError(f"{row}: {share:.0%} of the answers' phrases were repeats")


def _repetition(text):
    """Return the share of a text's four-word phrases that it has used before."""
    words = text.split()
    phrases = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    return (len(phrases) - len(set(phrases))) / max(len(phrases), 1)
