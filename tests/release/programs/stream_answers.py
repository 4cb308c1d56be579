"""Streams several chats at once, then embeds and counts. It prints a JSON line for each event."""

import asyncio
import json
import sys

from tokenroom import AsyncClient


def report(**event):
    print(json.dumps(event), flush=True)


async def stream(client, prompt, tools):
    async with client.stream(prompt, model="m", tools=tools) as answer:
        async for delta in answer:
            report(prompt=prompt, delta=delta.content)
        result = await answer.result()
    calls = [[call.function.name, call.function.arguments] for call in result.tool_calls]
    report(prompt=prompt, content=result.content, calls=calls, attempts=result.attempts)


async def main(tools_by_prompt, text):
    async with AsyncClient() as client:
        await asyncio.gather(*(stream(client, *chat) for chat in tools_by_prompt.items()))
        embedded = await client.embed(text, model="e")
        counted = await client.count_tokens(text, model="m")
        report(vectors=embedded.vectors, tokens=counted.usage.prompt_tokens)


asyncio.run(main(json.loads(sys.argv[2]), sys.argv[1]))
