"""A scripted llama-server whose answers can be checked exactly.

python -m benchmarks.scripted_engine PORT
"""

import asyncio
import contextlib
import json
import secrets
import sys

from aiohttp import web

TOKEN_S = 0.025


def words_for(prompt, text):
    """Return the answer to "NAME COUNT". Each run has a random mark, which a continuation keeps."""
    name, _, count = prompt.partition(" ")
    mark = text[1:5] if text else secrets.token_hex(2)
    return [f" {mark}{name}.{number}" for number in range(int(count or 1))]


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


async def chat(request):
    messages = (await request.json())["messages"]
    begun = messages[1]["content"] if len(messages) > 1 else ""
    words = words_for(messages[0]["content"], begun)
    said = begun.count(" ")
    if begun != "".join(words[:said]):
        return web.json_response({"error": "asked to continue the wrong text"}, status=400)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for word in words[said:]:
            await response.write(event(choices=[{"delta": {"content": word}}]))
            await asyncio.sleep(TOKEN_S)
        usage = {"prompt_tokens": 2 + said, "completion_tokens": len(words) - said}
        await response.write(event(choices=[{"delta": {}, "finish_reason": "stop"}], usage=usage))
    return response


async def render(request):
    return web.json_response({"prompt": (await request.json())["messages"][-1]["content"]})


async def models(_):
    return web.json_response({"data": [{"id": "m", "owned_by": "llamacpp"}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.post("/apply-template", render)])
    app.add_routes([web.get("/v1/models", models)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.1, access_log=None)
