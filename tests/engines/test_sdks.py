"""The official SDKs, through a whole cluster, against the real llama-server."""

import json
import math

import anthropic
import pytest

from tests.support.dialects import TOOLS, anthropic_sdk, ollama_sdk, openai_sdk
from tests.support.kinds import CTX
from tests.support.peers import user

QUESTION = user("What is the capital of France?")


async def sdks_for(cluster, server, model):
    await cluster.start(boxes=0)
    await cluster.box("b", engine=server)
    await cluster.gateway()
    sdks = await openai_sdk(cluster), await anthropic_sdk(cluster), await ollama_sdk(cluster)
    await cluster.serving(1, model)
    return sdks


async def test_each_sdk_chats_and_streams(cluster, tool_server):
    openai, claude, ollama = await sdks_for(cluster, tool_server, "m")
    ask = {"model": "m", "messages": QUESTION}
    chat = ask | {"temperature": 0, "max_tokens": 32000, "stop": "."}  # far more than the context
    response = {"model": "m", "input": QUESTION, "temperature": 0, "max_output_tokens": 6}
    message = ask | {"max_tokens": 6, "extra_body": {"temperature": 0}}
    line = ask | {"options": {"temperature": 0, "num_predict": 6}}
    answers = [
        (await openai.chat.completions.create(**chat)).choices[0].message.content,
        (await openai.responses.create(**response)).output_text,
        (await claude.messages.create(**message)).content[0].text,
        (await ollama.chat(**line)).message.content,
    ]
    chunks = await openai.chat.completions.create(**chat, stream=True)
    streams = [[chunk.choices[0].delta.content or "" async for chunk in chunks]]
    events = await openai.responses.create(**response, stream=True)
    streams.append([e.delta async for e in events if e.type == "response.output_text.delta"])
    async with claude.messages.stream(**message) as stream:
        streams.append([text async for text in stream.text_stream])
        prompt = (await stream.get_final_message()).usage
    streams.append([part.message.content async for part in await ollama.chat(**line, stream=True)])
    assert (
        answers + ["".join(pieces) for pieces in streams] == ["The capital of France is Paris"] * 8
    )
    assert min(map(len, streams)) > 1

    counted = await claude.messages.count_tokens(**ask)
    assert counted.input_tokens == prompt.input_tokens + prompt.cache_read_input_tokens
    with pytest.raises(anthropic.BadRequestError, match=rf"too long: \d+ tokens > {CTX} maximum"):
        await claude.messages.create(**message | {"messages": user("word " * 2 * CTX)})


@pytest.mark.slow
async def test_the_small_model_calls_a_tool_after_three_examples(cluster, tool_server):
    openai, *_ = await sdks_for(cluster, tool_server, "m")
    messages = []
    for city in ("Rome", "Oslo", "Lima"):
        call = {
            "id": city,
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        messages += [*user(f"Weather in {city}?"), {"role": "assistant", "tool_calls": [call]}]
    answer = await openai.chat.completions.create(
        model="m",
        messages=messages + user("Weather in Paris?"),
        tools=TOOLS,
        temperature=0,
        max_tokens=60,
    )
    (choice,) = answer.choices
    assert choice.finish_reason == "tool_calls", choice
    function = choice.message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Paris"})


async def test_the_openai_and_ollama_sdks_get_the_engines_own_vectors(cluster, embedding_server):
    openai, _, ollama = await sdks_for(cluster, embedding_server, "e")
    texts = ["The cat sleeps.", "Taxes rose."]
    own = embedding_server.call("/v1/embeddings", {"input": texts})["data"]
    packed = await openai.embeddings.create(model="e", input=texts)
    floats = await openai.embeddings.create(model="e", input=texts, encoding_format="float")
    for vectors in (
        [entry.embedding for entry in packed.data],
        [entry.embedding for entry in floats.data],
        (await ollama.embed("e", texts)).embeddings,
    ):
        for vector, entry in zip(vectors, own, strict=True):
            assert math.dist(vector, entry["embedding"]) < 0.05
        assert math.dist(*vectors) > 0.2
