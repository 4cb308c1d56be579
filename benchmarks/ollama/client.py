"""Sends one chat request to either server, and times the streamed answer."""

import json
import time
from dataclasses import dataclass

MODEL = "starter"


class UnfairError(Exception):
    """The two servers did not do the work that was to be compared."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    tokens: int
    first_token_s: float
    total_s: float


async def ask(http, messages, max_tokens, model=MODEL):
    """Return a greedy answer. Both servers speak OpenAI's API, so both get the same bytes."""
    body = {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    text, usage, first_token_s, started_at = "", None, None, time.perf_counter()
    async with http.post("/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise UnfairError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            usage = event.get("usage") or usage
            text += "".join(c["delta"].get("content") or "" for c in event.get("choices", []))
            if text and first_token_s is None:
                first_token_s = time.perf_counter() - started_at
    total_s = time.perf_counter() - started_at
    if not text or not usage:
        raise UnfairError(f"an answer was empty or broke off: {text!r}")
    return Answer(text, usage["prompt_tokens"], usage["completion_tokens"], first_token_s, total_s)
