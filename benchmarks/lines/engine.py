"""A scripted llama-server that reads in no time, and whose answer proves what it has received.

python -m benchmarks.lines.engine HOST:PORT[:PEM_FILE] ...
"""

import asyncio
import contextlib
import functools
import hashlib
import re
import secrets
import ssl
import sys
import time

import orjson
import uvloop
from aiohttp import web

from benchmarks.lines.texts import prose

MODEL = "qwen3-8b"
TOKEN_S = 0.025
_PROPS = {
    "total_slots": 4,
    "default_generation_settings": {"n_ctx": 262144},
    "chat_template_caps": {"supports_tools": True},
    "modalities": {"vision": True},
}


@functools.cache
def _words():
    return [f" {word}" for word in re.findall(r"[A-Za-z]+[,.]?", prose())]


def answer_to(messages, tokens):
    """Return the answer's tokens: words of prose, and last a hash of every message and picture."""
    digest = hashlib.sha256()
    for message in messages:
        digest.update(
            orjson.dumps([message["role"], message["content"]], option=orjson.OPT_SORT_KEYS)
        )
    start = int(digest.hexdigest(), 16) % (len(_words()) - tokens)
    return [*_words()[start : start + tokens - 1], f" {digest.hexdigest()[:12]}"]


async def chat(request):
    body = orjson.loads(await request.read())
    messages = body["messages"]
    # A box that continues another's answer asks only for the tokens that are left.
    said = messages.pop()["content"].count(" ") if messages[-1]["role"] == "assistant" else 0
    words = answer_to(messages, said + body.get("max_tokens", 1))[said:]
    tail = {"created": int(time.time()), "id": f"chatcmpl-{secrets.token_urlsafe(24)}"}
    tail |= {"model": MODEL, "system_fingerprint": "b8681-506200c"}
    tail |= {"object": "chat.completion.chunk"}

    def event(delta, reason=None, **more):
        """Return a chunk with the fields that llama-server writes, in its order."""
        choices = [{"finish_reason": reason, "index": 0, "delta": delta}]
        return b"data: " + orjson.dumps({"choices": choices} | tail | more) + b"\n\n"

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(event({"role": "assistant", "content": None}))
        for word in words:
            await response.write(event({"content": word}))
            await asyncio.sleep(TOKEN_S)
        usage = {"prompt_tokens": request.content_length // 4, "completion_tokens": len(words)}
        await response.write_eof(event({}, "length", usage=usage) + b"data: [DONE]\n\n")
    return response


async def render(request):
    return web.json_response({"prompt": str((await request.json())["messages"][-1]["content"])})


def _constant(value):
    async def reply(_):
        return web.json_response(value)

    return reply


async def serve(addresses):
    _words()
    app = web.Application(client_max_size=2**25)
    app.add_routes([web.post("/v1/chat/completions", chat), web.post("/apply-template", render)])
    app.router.add_get("/v1/models", _constant({"data": [{"id": MODEL, "owned_by": "llamacpp"}]}))
    app.router.add_get("/props", _constant(_PROPS))
    app.router.add_get("/health", _constant({"status": "ok"}))
    await (runner := web.AppRunner(app, access_log=None, keepalive_timeout=3600)).setup()
    for host, port, *pem_file in (address.split(":", 2) for address in addresses):
        context = None
        if pem_file:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*pem_file)
        await web.TCPSite(runner, host, int(port), ssl_context=context).start()
    print("Running")
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1:]))
