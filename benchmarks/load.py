"""Sends each kind of work and checks the answers, half by the client and half by the gateway."""

import io
import itertools
import json
import time
from collections import Counter
from operator import itemgetter

import aiohttp

from benchmarks.scripted_engine import scores_for, words_for
from tests.support.whisper import recording
from tokenroom import TokenroomError

# Their number is odd, so that each kind goes both ways in turn.
KINDS = (*("chat", "completion") * 4, "rerank", "transcription", "rerank")
# The silence makes two windows of it, so that a stream has a middle in which to break.
SPOKEN = "one two three 29 four five"


class Load:
    def __init__(self, cluster, http, tokens):
        self.done = 0
        self.done_by_kind = Counter()
        self.wrong = []
        self.running = set()
        self.longest_gap_s = {True: 0.0, False: 0.0}
        """The longest wait for a stream's next piece (True), and for a whole answer (False)."""
        self._cluster = cluster
        self._http = http
        self._tokens = tokens
        self._numbers = itertools.count()
        self._recording = recording(SPOKEN)

    async def send_one(self):
        number = next(self._numbers)
        kind, by_http = KINDS[number % len(KINDS)], bool(number % 2)
        self.running.add(number)
        try:
            if kind == "rerank":
                fault = await self._rerank(f"r{number}", by_http)
            elif kind == "transcription":
                fault = await self._transcribe(f".r{number}", number % 7 < 5, by_http)
            else:
                fault = await self._write(
                    kind, f"r{number} {self._tokens}", number % 7 < 5, by_http
                )
        except (TokenroomError, aiohttp.ClientError, KeyError) as error:
            fault = f"failed: {error!r}"
        if fault:
            self.wrong.append(f"r{number} ({kind}): {fault}")
        self.running.remove(number)
        self.done += 1
        self.done_by_kind[kind] += 1

    def _note_gap(self, stream, since):
        now = time.monotonic()
        self.longest_gap_s[stream] = max(self.longest_gap_s[stream], now - since)
        return now

    async def _write(self, kind, prompt, stream, by_http):
        """Ask for a chat or a completion, and return what is wrong with the answer."""
        text, counted, heard_at = "", None, time.monotonic()
        ask = self._by_http if by_http else self._by_client
        async for piece, tokens in ask(kind, prompt, stream):
            text, counted = text + piece, tokens or counted
            heard_at = self._note_gap(stream, heard_at)
        is_right = (text, counted) == ("".join(words_for(prompt, text)), self._tokens)
        return None if is_right else f"stream {stream}, {counted} tokens:{text}"

    async def _rerank(self, query, by_http):
        documents, asked_at = list(map(str, range(self._tokens))), time.monotonic()
        if by_http:
            body = {"model": "r", "query": query, "documents": documents}
            (answer,) = [event async for event in self._post("/v1/rerank", json=body)]
            scores = [
                r["relevance_score"] for r in sorted(answer["results"], key=itemgetter("index"))
            ]
        else:
            scores = (await self._cluster.client.rerank(query, documents, model="r")).scores
        self._note_gap(False, asked_at)
        return None if scores == scores_for(query, documents) else str(scores)

    async def _transcribe(self, mark, stream, by_http):
        """Only the gateway streams a transcript. Its pieces are not tokens, so no pause counts."""
        options, asked_at = {"model": "t", "prompt": mark}, time.monotonic()
        if by_http:
            form = aiohttp.FormData(options | {"stream": str(stream)})
            form.add_field("file", io.BytesIO(self._recording), filename="a.flac")
            *pieces, last = [e async for e in self._post("/v1/audio/transcriptions", data=form)]
            texts = {last["text"], *["".join(piece["delta"] for piece in pieces)] * stream}
        else:
            texts = {(await self._cluster.client.transcribe(self._recording, **options)).text}
        self._note_gap(False, asked_at)
        spoken = " ".join(word + mark for word in SPOKEN.split() if word.isalpha())
        return None if texts == {spoken} else f"stream {stream}: {texts}"

    async def _by_client(self, kind, prompt, stream):
        client = self._cluster.client
        whole, streamed = client.chat, client.stream
        if kind == "completion":
            whole, streamed, prompt = client.complete, client.stream_completion, f"{prompt}>"
        if not stream:
            result = await whole(prompt, model="m")
            yield result.content, result.usage.completion_tokens
            return
        async with streamed(prompt, model="m") as deltas:
            async for delta in deltas:
                yield delta.content, None
            yield "", (await deltas.result()).usage.completion_tokens

    async def _by_http(self, kind, prompt, stream):
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
        if kind == "completion":
            path, body = "/v1/completions", {"prompt": f"{prompt}>", "max_tokens": 512}
        body |= {"model": "m", "stream": stream, "stream_options": {"include_usage": True}}
        async for event in self._post(path, json=body):
            parts = [c.get("delta") or c.get("message") or c for c in event["choices"]]
            text = "".join(part.get("content") or part.get("text", "") for part in parts)
            yield text, (event.get("usage") or {}).get("completion_tokens")

    async def _post(self, path, **body):
        """Yield the answer's events, or its one body."""
        async with self._http.post(self._cluster.gateway_url + path, **body) as response:
            async for line in response.content:
                if (data := line.removeprefix(b"data: ").strip()) not in (b"", b"[DONE]"):
                    if "error" in (event := json.loads(data)):
                        raise TokenroomError(event["error"]["message"])
                    yield event
