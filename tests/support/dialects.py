"""The gateway's dialects: how each is asked, its official SDK, and answers to script."""

import json
from dataclasses import dataclass

import anthropic
import ollama
import openai

from tests.support.engine import chunk, ending, event
from tests.support.peers import user

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
PNG_URL = f"data:image/png;base64,{PNG}"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather now", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
_STRICT = {"max_retries": 0, "_strict_response_validation": True}


def call(index, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return chunk(tool_calls=[{"index": index, "function": function}])


SCRIPTS = {
    "weather?": chunk(reasoning_content="Two ")
    + chunk(reasoning_content="cities.")
    + chunk(content="Let me ")
    + chunk(content="look.")
    + call(0, "weather", city="Paris")
    + call(1, "weather", city="Köln")
    + ending(),
    "overflow": chunk(role="assistant")
    + event({"error": {"code": 400, "n_prompt_tokens": 9100, "n_ctx": 8192}}),
    "cut off": chunk(content="half") + ending("length"),
    "silent": ending(),
    "crash": (500, {"error": "oops"}),
    "give up": chunk(content="half") + event({"error": "gave up"}),
}


@dataclass(frozen=True)
class Dialect:
    path: str
    prompt_field: str
    text_at: tuple
    """Where a streamed event has the answer's text."""

    def body(self, text, stream=False, limit=None, **fields):
        prompt = text if self.prompt_field == "prompt" else user(text)
        body = {"model": "m", self.prompt_field: prompt, "stream": stream}
        if limit and self.path.startswith("/api/"):
            body["options"] = {"num_predict": limit}
        elif limit:
            body["max_output_tokens" if self.prompt_field == "input" else "max_tokens"] = limit
        return body | fields

    def text_in(self, events):
        text = ""
        for value in events:
            try:
                for step in self.text_at:
                    value = value[step]
            except LookupError:
                continue
            text += value
        return text


DIALECTS = CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE = (
    Dialect("/v1/chat/completions", "messages", ("choices", 0, "delta", "content")),
    Dialect("/v1/responses", "input", ("delta",)),
    Dialect("/v1/messages", "messages", ("delta", "text")),
    Dialect("/api/chat", "messages", ("message", "content")),
    Dialect("/api/generate", "prompt", ("response",)),
)


async def events_of(response):
    """From an event stream or from lines of JSON, cut as carelessly as some clients do."""
    async for data in response.content:
        for line in data.decode().splitlines():
            if line and not line.startswith(("event: ", "data: [DONE]")):
                yield json.loads(line.removeprefix("data: "))


async def serve(cluster, settings=None, **engine_options):
    """A gateway before one box. Gives an HTTP session and the engine, which knows SCRIPTS."""
    await cluster.start(**engine_options)
    engine = cluster.boxes[0].engine
    engine.scripts |= SCRIPTS
    return await cluster.gateway(**settings or {}), engine


async def openai_sdk(cluster, key="any", strict=False):
    """A strict one rejects even OpenAI's own base64 embeddings and streamed completions."""
    options = _STRICT | {"_strict_response_validation": strict}
    client = openai.AsyncOpenAI(base_url=f"{cluster.gateway_url}/v1", api_key=key, **options)
    return await cluster.exits.enter_async_context(client)


async def anthropic_sdk(cluster, key="any"):
    client = anthropic.AsyncAnthropic(base_url=cluster.gateway_url, api_key=key, **_STRICT)
    return await cluster.exits.enter_async_context(client)


async def ollama_sdk(cluster, key="any"):
    client = ollama.AsyncClient(cluster.gateway_url, headers={"Authorization": f"Bearer {key}"})
    cluster.exits.push_async_callback(client.close)
    return client
