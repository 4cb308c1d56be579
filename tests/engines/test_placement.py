"""Placement on two real llama-servers, each with four slots that share one context."""

import asyncio

import pytest

from tests.support.peers import user
from tests.support.waiting import until


@pytest.mark.slow
async def test_follow_ups_hit_the_cache_and_long_prompts_share_a_pool(cluster, real):
    cluster.limit(box_silence_s=10, bridge_silence_s=10)  # the engines take both cores
    await cluster.start(boxes=0)
    pins = {
        "models": [f"m={real.model}"] * 2,
        "cache": real.cache,
        "llama_server": real.llama_server,
    }
    box = await cluster.own_box(**pins, ctx=512, slots=4, threads=1)
    await until(lambda: [card.state for card in box.box.cards] == ["ready"] * 2, 120)
    await cluster.serving(2)
    chats = [user(f"Tell me about {topic}. " * 12) for topic in ("Paris", "rivers")]
    homes = await asyncio.gather(*(cluster.ask.chat(chat, max_tokens=4) for chat in chats))
    assert homes[0].gpu != homes[1].gpu
    latest = list(homes)
    for which in (1, 1, 0, 0, 1):  # no rotation would get this right
        chats[which] += [latest[which].to_message(), *user("Go on.")]
        read_before = latest[which].usage.prompt_tokens
        latest[which] = await cluster.ask.chat(chats[which], max_tokens=4)
        assert latest[which].gpu == homes[which].gpu
        assert latest[which].usage.cached_tokens >= read_before

    # A digit is a token, so these are four times as long as they look. No two fit together.
    http = await cluster.http(box.url)

    async def through_the_room(digit):
        async with cluster.ask.stream(digit * 260, max_tokens=4) as stream:
            return (await stream.result()).attempts

    async def directly(digit):
        body = {"messages": user(digit * 260), "max_tokens": 4, "stream": True}
        return (await (await http.post("/v1/chat/completions", json=body)).text())[-8:]

    outcomes = await asyncio.gather(*map(through_the_room, "1234"), *map(directly, "56"))
    assert outcomes == [1] * 4 + ["[DONE]\n\n"] * 2
