"""Serves scripted cards that have slots, speeds and a prefix cache.

python -m benchmarks.compare.scripted_card JSON
"""

import asyncio
import contextlib
import json
import os
import sys
import time
import zlib
from dataclasses import dataclass

import orjson
import uvloop
from aiohttp import web

CHARS_PER_TOKEN = 4
CROWDING = 0.25  # each further stream lengthens a step by this share


@dataclass(frozen=True)
class Spec:
    slots: int = 0
    """A card with slots poses as llama-server, which reports them. One without poses as vLLM."""
    read_per_s: float = 0
    """Prompt tokens per second. With 0, reading takes no time."""
    write_per_s: float = 0
    crowding: float = 0
    cached_prompts: int = 0


def answer_to(messages, tokens):
    """Return the answer's tokens. They depend on every turn, so a mix-up or a lost turn shows."""
    mark = zlib.crc32(text_of(messages).encode())
    return [f" {(mark + 7919 * n) % 46656:03x}"[:CHARS_PER_TOKEN] for n in range(tokens)]


def text_of(messages):
    return "\n".join(turn["content"] for turn in messages)


class Card:
    def __init__(self, spec):
        self._spec = spec
        self._slots = asyncio.Semaphore(spec.slots or 1024)
        self._reading = asyncio.Lock()
        self._cache = []
        self._writers = []
        self._stepping = None

    async def chat(self, request):
        body = orjson.loads(await request.read())
        words = answer_to(body["messages"], body.get("max_tokens") or body["max_completion_tokens"])
        head = {"id": "chatcmpl-1", "created": 1, "model": "m", "object": "chat.completion"}
        prompt = text_of(body["messages"])
        async with self._slots:
            cached = await self._read(prompt)
            usage = {"prompt_tokens": len(prompt) // CHARS_PER_TOKEN + 1}
            usage["completion_tokens"] = len(words)
            usage["total_tokens"] = sum(usage.values())
            usage["prompt_tokens_details"] = {"cached_tokens": cached // CHARS_PER_TOKEN}
            try:
                if body.get("stream"):
                    return await self._stream(request, head, words, usage)
                for _ in words:
                    await self._step()
            finally:
                self._keep(prompt + "\n" + "".join(words))
        message = {"role": "assistant", "content": "".join(words)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return web.json_response(head | {"choices": [choice], "usage": usage})

    async def complete(self, request):
        """Stream a completion. Only tokenroom and its client ask for one."""
        body = orjson.loads(await request.read())
        words = answer_to([{"content": body["prompt"]}], body["max_tokens"])
        usage = {"prompt_tokens": len(body["prompt"]) // CHARS_PER_TOKEN + 1}
        usage |= {"completion_tokens": len(words), "prompt_tokens_details": {"cached_tokens": 0}}
        head = {"id": "cmpl-1", "created": 1, "model": "m"}
        async with self._slots:
            return await self._stream(request, head, words, usage)

    async def _stream(self, request, head, words, usage):
        is_chat = "chat" in request.path

        def event(delta, reason=None, **more):
            piece = {"delta": delta} if is_chat else {"text": delta.get("content", "")}
            choices = [{"index": 0, **piece, "finish_reason": reason}]
            chunk = head | {"object": "chat.completion.chunk", "choices": choices} | more
            return b"data: " + orjson.dumps(chunk) + b"\n\n"

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for word in words:
                await self._step()
                await response.write(event({"content": word}))
            await response.write_eof(event({}, "stop", usage=usage) + b"data: [DONE]\n\n")
        return response

    async def _read(self, prompt):
        shared = (len(os.path.commonprefix([prompt, k])) for k in self._cache)  # noqa: RUF071
        cached = max(shared, default=0)
        if self._spec.read_per_s:
            async with self._reading:
                await asyncio.sleep(
                    (len(prompt) - cached) / CHARS_PER_TOKEN / self._spec.read_per_s
                )
        return cached

    def _keep(self, text):
        if self._spec.cached_prompts:
            others = [kept for kept in self._cache if not text.startswith(kept)]
            self._cache = [*others, text][-self._spec.cached_prompts :]

    async def _step(self):
        """Wait for the next step. As on a real card, one step makes a token for every stream."""
        if self._spec.write_per_s:
            self._writers.append(step := asyncio.Future())
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._run_steps())
            await step

    async def _run_steps(self):
        due = time.monotonic()
        while self._writers:
            due += (1 + self._spec.crowding * (len(self._writers) - 1)) / self._spec.write_per_s
            await asyncio.sleep(max(due - time.monotonic(), 0))
            writers, self._writers = self._writers, []
            for step in writers:
                if not step.done():
                    step.set_result(None)
            await asyncio.sleep(0)

    def app(self):
        def constant(answer):
            async def give(_):
                return web.json_response(answer)

            return give

        props = {"total_slots": self._spec.slots, "default_generation_settings": {"n_ctx": 32768}}
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self.chat)
        app.router.add_post("/v1/completions", self.complete)
        model = {"id": "m", "owned_by": "llamacpp" if self._spec.slots else "vllm"}
        app.router.add_get("/v1/models", constant({"data": [model]}))
        app.router.add_get("/props", constant(props))
        app.router.add_get("/health", constant({"status": "ok"}))
        return app


async def serve(specs):
    for port, spec in specs.items():
        runner = web.AppRunner(Card(Spec(**spec)).app(), access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(port), backlog=1024).start()
    print("Running")
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(json.loads(sys.argv[1])))
