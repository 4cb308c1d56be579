"""Sends requests and checks their answers, half by the Python client and half by the gateway."""

import itertools
import json
import time

import aiohttp

from benchmarks.scripted_engine import words_for
from tokenroom import TokenroomError


class Load:
    def __init__(self, cluster, http, tokens):
        self.done = 0
        self.wrong = []
        self.running = set()
        self.longest_gap_s = {True: 0.0, False: 0.0}
        """The longest wait for a stream's next piece (True), and for a whole answer (False)."""
        self._cluster = cluster
        self._http = http
        self._tokens = tokens
        self._numbers = itertools.count()

    async def send_one(self):
        number = next(self._numbers)
        prompt, stream = f"r{number} {self._tokens}", number % 7 < 5
        ask = self._by_http if number % 2 else self._by_client
        text, counted, heard_at = "", None, time.monotonic()
        self.running.add(number)
        try:
            async for piece, tokens in ask(prompt, stream):
                text, counted, now = text + piece, tokens or counted, time.monotonic()
                self.longest_gap_s[stream] = max(self.longest_gap_s[stream], now - heard_at)
                heard_at = now
        except (TokenroomError, aiohttp.ClientError, KeyError) as error:
            text += f" failed: {error!r}"
        if (text, counted) != ("".join(words_for(prompt, text)), self._tokens):
            self.wrong.append(f"{prompt} (stream {stream}, {counted} tokens):{text}")
        self.running.remove(number)
        self.done += 1

    async def _by_client(self, prompt, stream):
        if not stream:
            result = await self._cluster.client.chat(prompt, model="m")
            yield result.content, result.usage.completion_tokens
            return
        async with self._cluster.client.stream(prompt, model="m") as deltas:
            async for delta in deltas:
                yield delta.content, None
            yield "", (await deltas.result()).usage.completion_tokens

    async def _by_http(self, prompt, stream):
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": stream}
        body["stream_options"] = {"include_usage": True}
        url = f"{self._cluster.gateway_url}/v1/chat/completions"
        async with self._http.post(url, json=body) as response:
            async for line in response.content:
                if (data := line.removeprefix(b"data: ").strip()) not in (b"", b"[DONE]"):
                    event = json.loads(data)
                    if "error" in event:
                        raise TokenroomError(event["error"]["message"])
                    parts = [c.get("delta") or c.get("message") or {} for c in event["choices"]]
                    text = "".join(part.get("content", "") for part in parts)
                    yield text, event.get("usage", {}).get("completion_tokens")
