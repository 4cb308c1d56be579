"""A program written for the release's Python API. It prints as JSON what it got.

It runs unchanged on every later version, so do not adapt it to one.
"""

import asyncio
import dataclasses
import json

from tokenroom import (
    AsyncClient,
    BadRequestError,
    ChatOptions,
    Client,
    ContextExceededError,
    Limits,
    ModelError,
    ModelUnavailableError,
    SetupError,
    TokenroomError,
)

TIMINGS = {"elapsed_ms", "queue_ms", "first_token_ms"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
OPTIONS = ChatOptions(
    model="m",
    max_tokens=50,
    temperature=0.5,
    stop=["never"],
    tools=TOOLS,
    tool_choice="auto",
    parallel_tool_calls=False,
    top_p=0.9,
    top_k=20,
    min_p=0.1,
    presence_penalty=0.2,
    frequency_penalty=0.3,
    repeat_penalty=1.1,
    seed=7,
    response_format={"type": "text"},
    reasoning_effort="low",
)


def fields_of(result):
    return result.model_dump(exclude=TIMINGS) | {
        name: isinstance(getattr(result, name), int) for name in TIMINGS
    }


def error_of(kind, attributes, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        assert isinstance(error, TokenroomError) and error.message == str(error)
        return {name: getattr(error, name) for name in ("code", "details", *attributes)}
    raise AssertionError(f"no {kind.__name__}")


def use_client():
    with Client(limits=Limits(deadline_s=60)) as client:
        with client.stream("think", model="m") as stream:
            deltas = [dataclasses.asdict(delta) for delta in stream]
            streamed = stream.result()
        called = client.chat("call", model="m", tools=TOOLS)
        (call,) = called.tool_calls
        history = [{"role": "user", "content": "call"}, called.to_message()]
        history.append({"role": "tool", "tool_call_id": call.id, "content": "it is three"})
        embedded = client.embed(["one", "two words"], model="e", dimensions=4)
        return {
            "models": [model.model_dump() for model in client.models()],
            "chat": fields_of(client.chat("every option", **OPTIONS)),
            "deltas": deltas,
            "streamed": fields_of(streamed),
            "call": [call.id, call.type, call.function.name, call.function.arguments],
            "message": called.to_message(),
            "after the call": fields_of(client.chat(history, model="m", tools=TOOLS)),
            "embedded": fields_of(embedded) | {"vectors": embedded.vectors},
            "counted": fields_of(client.count_tokens("three short words", model="m")),
            "errors": [
                error_of(ModelUnavailableError, ["available"], client.chat, "hi", model="absent"),
                error_of(BadRequestError, ["param"], client.chat, "hi", model="m", top_p=9),
                error_of(
                    ContextExceededError,
                    ["prompt_tokens", "ctx"],
                    client.chat,
                    "overflow",
                    model="m",
                ),
                error_of(ModelError, ["engine_status"], client.chat, "fail", model="m"),
                error_of(SetupError, [], Client, "not an address"),
            ],
        }


async def use_async_client():
    async with AsyncClient() as client:
        async with client.stream("one two", model="m") as stream:
            text = "".join([delta.content async for delta in stream])
            streamed = await stream.result()
        return {
            "models": [model.model for model in await client.models()],
            "chat": fields_of(await client.chat([{"role": "user", "content": "hi"}], model="m")),
            "streamed": fields_of(streamed) | {"text": text},
            "vectors": (await client.embed("one", model="e")).vectors,
            "counted": fields_of(await client.count_tokens("one", model="m")),
        }


print(json.dumps({"sync": use_client(), "async": asyncio.run(use_async_client())}))
