"""A scripted llama-server whose answers can be checked exactly.

python -m benchmarks.scripted_engine PORT
"""

import asyncio
import contextlib
import json
import secrets
import sys
import zlib

from aiohttp import web

from tests.support.whisper import hear

TOKEN_S = 0.025
MODELS = ("m", "r", "t")


def words_for(prompt, text):
    """Return the answer to "NAME COUNT". Each run has a random mark, which a continuation keeps."""
    name, _, count = prompt.partition(" ")
    mark = text[1:5] if text else secrets.token_hex(2)
    return [f" {mark}{name}.{number}" for number in range(int(count or 1))]


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def scores_for(query, documents):
    return [zlib.crc32(f"{query} {text}".encode()) / 2**32 for text in documents]


async def chat(request):
    body = await request.json()
    if body["model"] == "t":
        raise web.HTTPNotImplemented
    messages = body["messages"]
    begun = messages[1]["content"] if len(messages) > 1 else ""
    return await write(request, messages[0]["content"], begun, lambda w: {"delta": {"content": w}})


async def complete(request):
    prompt, _, begun = (await request.json())["prompt"].partition(">")
    return await write(request, prompt, begun, lambda word: {"text": word})


async def rerank(request):
    """Score the documents for the model `r`, one in each token's time."""
    body = await request.json()
    if body["model"] != "r":
        raise web.HTTPNotImplemented
    await asyncio.sleep(TOKEN_S * len(body["documents"]))
    scores = enumerate(scores_for(body["query"], body["documents"]))
    return web.json_response({"results": [{"index": n, "relevance_score": s} for n, s in scores]})


async def transcribe(request):
    """Hear the words for the model `t`, one in each token's time, and mark them with the prompt."""
    form = await request.post()
    with form["file"].file as file:
        words = [word["word"] + form.get("prompt", "") for word in hear(file.read())]
    await asyncio.sleep(TOKEN_S * len(words))
    return web.json_response({"text": "".join(words)})


async def write(request, prompt, begun, choice_of):
    words = words_for(prompt, begun)
    said = begun.count(" ")
    if begun != "".join(words[:said]):
        return web.json_response({"error": "asked to continue the wrong text"}, status=400)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for word in words[said:]:
            await response.write(event(choices=[choice_of(word)]))
            await asyncio.sleep(TOKEN_S)
        usage = {"prompt_tokens": 2 + said, "completion_tokens": len(words) - said}
        await response.write(event(choices=[{"delta": {}, "finish_reason": "stop"}], usage=usage))
    return response


async def render(request):
    return web.json_response({"prompt": (await request.json())["messages"][-1]["content"]})


async def models(_):
    return web.json_response({"data": [{"id": name, "owned_by": "llamacpp"} for name in MODELS]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.post("/apply-template", render)])
    app.add_routes([web.post("/v1/completions", complete), web.post("/v1/rerank", rerank)])
    app.add_routes(
        [web.get("/v1/models", models), web.post("/v1/audio/transcriptions", transcribe)]
    )
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.1, access_log=None)
