"""Sends each kind of work and checks the answers, half by the client and half by the gateway."""

import asyncio
import io
import itertools
import json
import time
from collections import Counter, deque
from operator import itemgetter

import aiohttp

from benchmarks.lines.texts import Texts, picture_part
from benchmarks.scripted_engine import prompt_of, scores_for, words_for
from tests.support.whisper import recording
from tokenroom import TokenroomError

# Their number is odd, so that each kind goes both ways in turn.
KINDS = (*("chat", "completion") * 4, "rerank", "transcription", "rerank")
# Transcriptions are rare here, because each costs as much CPU as ten other requests.
WITH_LARGE_KINDS = (
    *(*KINDS[:9], "conversation") * 4,
    "picture",
    "chat",
    "transcription",
    "chat",
    "picture",
)
PATIENCE_S = 60
_OPENING_BYTES, _TURN_BYTES, _MOST_TURNS, _PICTURE_BYTES = 40_000, 8_000, 20, 150_000
# The silence makes two windows of it, so that a stream has a middle in which to break.
SPOKEN = "one two three 29 four five"


class _WrongAnswerError(Exception):
    pass


_FAILURES = (_WrongAnswerError, TokenroomError, aiohttp.ClientError, KeyError, TimeoutError)


def _with_picture(prompt):
    parts = [{"type": "text", "text": prompt}, picture_part(_PICTURE_BYTES)]
    return {"role": "user", "content": parts}


class Load:
    def __init__(self, cluster, http, tokens, kinds=KINDS, on_wrong=lambda _: None):
        self.done = 0
        self.done_by_kind = Counter()
        self.done_by_node = Counter()
        """Counts only the client's chats and completions."""
        self.wrong = []
        self.running = set()
        self.longest_gap_s = {True: 0.0, False: 0.0}
        """The longest wait for a stream's next piece (True), and for a whole answer (False)."""
        self._cluster = cluster
        self._http = http
        self._tokens = tokens
        self._kinds = kinds
        self._on_wrong = on_wrong
        self._numbers, self._other_numbers = itertools.count(), itertools.count()
        self._recording = recording(SPOKEN)
        self._texts = Texts()
        self._conversations = deque()
        """Those that wait for their next turn."""

    async def send_one(self):
        number, started_at = next(self._numbers), time.monotonic()
        kind = self._kinds[number % len(self._kinds)]
        stream, by_http = number % 7 < 5, bool(number % 2)
        self.running.add(number)
        try:
            async with asyncio.timeout(PATIENCE_S):
                await self._send(kind, f"r{number}", stream, by_http)
        except _FAILURES as error:
            how = f"{kind}, {'gateway' if by_http else 'client'}, stream {stream}"
            what = " ".join([repr(error), *getattr(error, "__notes__", ())])
            self.note_wrong(
                f"r{number} ({how}) after {time.monotonic() - started_at:.2f} s: {what}"
            )
        self.running.remove(number)
        self.done += 1
        self.done_by_kind[kind] += 1

    async def chat_with(self, model):
        """Stream one chat of another model, whose waits count towards no pause."""
        prompt = f"{model}{next(self._other_numbers)} {self._tokens}"
        try:
            async with (
                asyncio.timeout(PATIENCE_S),
                self._cluster.client.stream(prompt, model=model) as deltas,
            ):
                text = "".join([delta.content async for delta in deltas])
            if text != "".join(words_for(prompt, text)):
                raise _WrongAnswerError(text)
        except _FAILURES as error:
            self.note_wrong(f"{prompt} (chat with {model}): {error!r}")
        self.done += 1
        self.done_by_kind[f"chat with {model}"] += 1

    def note_wrong(self, text):
        self.wrong.append(text)
        self._on_wrong(text)

    async def _send(self, kind, name, stream, by_http):
        prompt = f"{name} {self._tokens}"
        match kind:
            case "rerank":
                await self._rerank(name, by_http)
            case "transcription":
                await self._transcribe(f".{name}", stream, by_http)
            case "completion":
                await self._write(prompt, stream, by_http)
            case "chat":
                await self._write([{"role": "user", "content": prompt}], stream, by_http)
            case "picture":
                await self._write([_with_picture(prompt)], stream, by_http)
            case "conversation":
                await self._converse(prompt, stream, by_http)

    async def _converse(self, prompt, stream, by_http):
        """Add a turn to a conversation. One of its turns has a picture, which later ones repeat."""
        messages = self._conversations.popleft() if self._conversations else []
        text = self._texts.question(_TURN_BYTES if messages else _OPENING_BYTES)["content"]
        question = {"role": "user", "content": f"{prompt}\n{text}"}
        messages.append(
            _with_picture(prompt) if len(messages) // 2 == _MOST_TURNS - 5 else question
        )
        answer = await self._write(messages, stream, by_http)
        if len(messages) // 2 < _MOST_TURNS:
            self._conversations.append([*messages, {"role": "assistant", "content": answer}])

    def _note_gap(self, stream, since):
        now = time.monotonic()
        self.longest_gap_s[stream] = max(self.longest_gap_s[stream], now - since)
        return now

    async def _write(self, asked, stream, by_http):
        """Ask for a text's completion or for a chat's answer. Check the answer, and return it."""
        text, counted, heard_at = "", None, time.monotonic()
        ask = self._by_http if by_http else self._by_client
        try:
            async for piece, tokens in ask(asked, stream):
                text, counted = text + piece, tokens or counted
                heard_at = self._note_gap(stream, heard_at)
        except TokenroomError as error:
            error.add_note(f"after {text.count(' ')} tokens")
            raise
        prompt = asked if isinstance(asked, str) else prompt_of(asked)
        if (text, counted) != ("".join(words_for(prompt, text)), self._tokens):
            raise _WrongAnswerError(f"{counted} tokens for {prompt}:{text}")
        return text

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
        if scores != scores_for(query, documents):
            raise _WrongAnswerError(scores)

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
        if texts != {spoken}:
            raise _WrongAnswerError(texts)

    async def _by_client(self, asked, stream):
        client = self._cluster.client
        whole, streamed = client.chat, client.stream
        if isinstance(asked, str):
            whole, streamed, asked = client.complete, client.stream_completion, f"{asked}>"
        if stream:
            async with streamed(asked, model="m") as deltas:
                async for delta in deltas:
                    yield delta.content, None
                result = await deltas.result()
        else:
            result = await whole(asked, model="m")
        self.done_by_node[result.node] += 1
        yield "" if stream else result.content, result.usage.completion_tokens

    async def _by_http(self, asked, stream):
        path, body = "/v1/chat/completions", {"messages": asked}
        if isinstance(asked, str):
            path, body = "/v1/completions", {"prompt": f"{asked}>", "max_tokens": 512}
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
