"""A scripted llama-server whose answers can be checked exactly.

python -m benchmarks.scripted_engine PORT [MODEL ...]
"""

import asyncio
import contextlib
import json
import secrets
import sys
import zlib

import orjson
from aiohttp import web

from tests.support.whisper import hear

TOKEN_S = 0.025
MODELS = ("m", "r", "t")


def words_for(prompt, text):
    """Return the answer to "NAME COUNT". Each run has a random mark, which a continuation keeps."""
    name, _, count = prompt.partition(" ")
    mark = text[1:5] if text else secrets.token_hex(2)
    return [f" {mark}{name}.{number}" for number in range(int(count or 1))]


def prompt_of(messages):
    """Return a chat's "NAME COUNT", the first line of its question.

    Where a chat has more than that line, the name ends in a checksum of every message and picture.
    """
    content = messages[-1]["content"]
    prompt = (content if isinstance(content, str) else content[0]["text"]).partition("\n")[0]
    if len(messages) == 1 and content == prompt:
        return prompt
    turns = [(message["role"], message["content"]) for message in messages]
    name, _, count = prompt.partition(" ")
    return f"{name}-{zlib.crc32(orjson.dumps(turns, option=orjson.OPT_SORT_KEYS)):x} {count}"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def scores_for(query, documents):
    return [zlib.crc32(f"{query} {text}".encode()) / 2**32 for text in documents]


async def chat(request):
    body = await request.json()
    if body["model"] == "t":
        raise web.HTTPNotImplemented
    messages = body["messages"]
    begun = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    return await write(request, prompt_of(messages), begun, lambda w: {"delta": {"content": w}})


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
    names = sys.argv[2:] or MODELS
    return web.json_response({"data": [{"id": name, "owned_by": "llamacpp"} for name in names]})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post("/v1/chat/completions", chat), web.post("/apply-template", render)])
    app.add_routes([web.post("/v1/completions", complete), web.post("/v1/rerank", rerank)])
    app.add_routes(
        [web.get("/v1/models", models), web.post("/v1/audio/transcriptions", transcribe)]
    )
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.1, access_log=None)
