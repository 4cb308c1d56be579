"""An OpenAI client that checks every answer."""

import asyncio
import itertools
import time
from dataclasses import dataclass

import aiohttp
import orjson

from benchmarks.compare.scripted_card import answer_to, text_of

SHORT_TOKENS = 8
_numbers = itertools.count()


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    text: str
    seconds: float


class CheckingClient:
    def __init__(self, url, key):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._http = aiohttp.ClientSession(
            url, headers=headers, connector=aiohttp.TCPConnector(limit=0)
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._http.close()

    async def get(self, path):
        async with self._http.get(path) as response:
            return await response.json()

    async def ask(self, messages, tokens, stream=False):
        body = {"model": "m", "messages": messages, "max_tokens": tokens, "stream": stream}
        return await self._post("/v1/chat/completions", body, messages)

    async def complete(self, messages, tokens, stream=False):
        body = {"model": "m", "prompt": text_of(messages), "max_tokens": tokens, "stream": stream}
        return await self._post("/v1/completions", body, messages)

    async def _post(self, path, body, messages):
        tokens, stream = body["max_tokens"], body["stream"]
        data, started_at = orjson.dumps(body), time.perf_counter()
        async with self._http.post(path, data=data) as response:
            data = await response.read()
        seconds = time.perf_counter() - started_at
        if response.status != 200:
            raise WrongAnswerError(f"HTTP {response.status}: {data[:300]}")
        events = [line[5:] for line in data.splitlines() if b"{" in line] if stream else [data]
        choices = [choice for event in events for choice in orjson.loads(event)["choices"]]
        field = "delta" if stream else "message"
        text = "".join(
            c["text"] if "prompt" in body else c[field].get("content") or "" for c in choices
        )
        ended = not stream or data.rstrip().endswith(b"[DONE]")
        whole = ended and any(choice.get("finish_reason") for choice in choices)
        if not whole or text != "".join(answer_to(messages, tokens)):
            raise WrongAnswerError(f"{data[:300]}")
        return Answer(text, seconds)


def question():
    return [{"role": "user", "content": f"Question {next(_numbers)}: what is the time?"}]


async def keep_asking(client, users, seconds):
    """Let each user ask one short question after another, and return the answers."""

    async def user():
        while time.monotonic() < end:
            answers.append(await client.ask(question(), SHORT_TOKENS))

    answers, end = [], time.monotonic() + seconds
    await asyncio.gather(*(user() for _ in range(users)))
    return answers
