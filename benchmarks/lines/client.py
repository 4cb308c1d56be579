"""An OpenAI client that times a stream's tokens, and checks the answer."""

import time
from dataclasses import dataclass

import aiohttp
import orjson

from benchmarks.lines.engine import MODEL, answer_to

PATIENCE_S = 120


class NoAnswerError(Exception):
    """The request failed, or ran out of time."""


class WrongAnswerError(Exception):
    """The engine did not get what was sent, or the client not what the engine wrote."""


@dataclass(frozen=True)
class Answer:
    message: dict
    first_token_s: float


class Client:
    def __init__(self, url, tls=True):
        connector = aiohttp.TCPConnector(ssl=tls, keepalive_timeout=3600)
        self._http = aiohttp.ClientSession(
            url,
            connector=connector,
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=PATIENCE_S),
        )

    async def close(self):
        await self._http.close()

    async def cards(self):
        """Return how many cards a gateway has ready."""
        try:
            async with self._http.get("/v1/models") as response:
                return sum(m["available"] for m in (await response.json()).get("data", ()))
        except aiohttp.ClientError:
            return 0

    async def ask(self, messages, tokens=4, on_token=lambda: None):
        body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
        payload = aiohttp.BytesPayload(orjson.dumps(body), content_type="application/json")
        text, first_token_s, started_at = "", None, time.perf_counter()
        try:
            async for piece in self._stream(payload):
                first_token_s = first_token_s or time.perf_counter() - started_at
                text += piece
                on_token()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoAnswerError(repr(error)) from None
        if text != (expected := "".join(answer_to(messages, tokens))):
            raise WrongAnswerError(f"{text!r} instead of {expected!r}")
        return Answer({"role": "assistant", "content": text}, first_token_s)

    async def _stream(self, payload):
        async with self._http.post("/v1/chat/completions", data=payload) as response:
            if response.status != 200:
                raise NoAnswerError(f"HTTP {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := orjson.loads(line[6:])):
                        raise NoAnswerError(event["error"])
                    for choice in event["choices"]:
                        if piece := choice["delta"].get("content"):
                            yield piece
