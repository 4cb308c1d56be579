"""Relay, bridge, gateway and two boxes with real llama-servers, as processes, over wss."""

import asyncio
import contextlib
from collections import Counter

import openai
import pytest
import trustme

from tests.support.commands import is_alive
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import AsyncClient, ContextExceededError, UnreachableError

STORY = "Describe the city of Paris in detail."
QUESTION = "What is the capital of France?"


@pytest.mark.slow
async def test_load_spreads_overflow_is_exact_and_a_killed_box_costs_no_answer(
    commands, with_engine, tmp_path
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("relay.pem")
    port = free_port()
    url, token = f"wss://127.0.0.1:{port}", "a token"
    commands.environment |= {"RVS_URL": url, "RVS_TOKEN": token, "RVS_CA_FILE": "ca.pem"}
    pin = ("--model", f"small={with_engine.model}", "--ctx", 512, "--port", 0)
    boxes = {node: commands.start("box", "--node", node, *pin) for node in ("cellar", "workshop")}
    gateway = commands.start("gateway", "--port", 0, WRAPPER_API_KEY="key")
    bridge = commands.start("bridge")
    relay = commands.start(
        "relay", "--port", port, "--tls-cert", "relay.pem", "--tls-key", "relay.pem"
    )
    await relay.url("relay")

    untrusting = commands.run("models", RVS_CA_FILE="")
    assert (untrusting.returncode, "RVS_CA_FILE" in untrusting.stderr) == (2, True)

    sdk = openai.AsyncOpenAI(base_url=f"{await gateway.url('gateway')}/v1", api_key="key")
    async with AsyncClient(url, token, ca_file="ca.pem") as client, sdk:

        async def both_ready():
            with contextlib.suppress(UnreachableError):
                return [(m.available, m.ctx) for m in await client.models()] == [(2, 512)]

        await until(both_ready, 90)
        await gateway.says("relay_connected")

        results = await asyncio.gather(*(client.chat(QUESTION, temperature=0) for _ in range(6)))
        assert all("Paris" in result.content for result in results)
        assert Counter(result.node for result in results) == {"cellar": 3, "workshop": 3}

        # The template adds 30 tokens to the 1,000 words.
        with pytest.raises(ContextExceededError) as overflow:
            await client.chat(" ".join(["word"] * 1000))
        assert (overflow.value.prompt_tokens, overflow.value.ctx) == (1030, 512)
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError) as refused:
                await sdk.chat.completions.create(
                    model="small", messages=user(" ".join(["word"] * 1000)), stream=stream
                )
            assert refused.value.body == {
                "message": "This model's maximum context length is 512 tokens. However, your "
                "messages resulted in 1030 tokens. Please reduce the length of the messages.",
                "type": "invalid_request_error",
                "param": "messages",
                "code": "context_length_exceeded",
            }

        # Paused engines keep the request running until we know which box has it.
        engines = {node: box.engines()[0] for node, box in boxes.items()}
        for engine in engines.values():
            engine.suspend()
        answering = asyncio.create_task(client.chat(QUESTION, temperature=0))
        (victim,) = await until(lambda: [n for n in boxes if boxes[n].connections_to(engines[n])])
        (survivor,) = boxes.keys() - {victim}
        boxes[victim].popen.kill()
        engines[survivor].resume()
        result = await answering
        assert ("Paris" in result.content, result.attempts, result.node) == (True, 2, survivor)
        await until(lambda: not is_alive(engines[victim]))

        boxes[victim] = commands.start("box", "--node", victim, *pin)
        await until(both_ready, 90)
        story = {"model": "small", "messages": user(STORY), "temperature": 0, "max_tokens": 40}
        undisturbed = await sdk.chat.completions.create(**story)
        stream = await sdk.chat.completions.create(
            **story, stream=True, stream_options={"include_usage": True}
        )
        events = [await anext(stream) for _ in range(4)]
        answering = boxes[stream.response.headers["X-Aria-Node"]]
        answering.popen.kill()
        events += [event async for event in stream]
        choices = [event.choices[0] for event in events[:-1]]
        text = "".join(choice.delta.content or "" for choice in choices)
        # Greedy, but a prompt is computed in batches, so later sentences may differ.
        assert text.partition(".")[0] == undisturbed.choices[0].message.content.partition(".")[0]
        assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
        assert events[-1].usage.completion_tokens == 40
        assert abs(events[-1].usage.prompt_tokens - undisturbed.usage.prompt_tokens) <= 1
        assert bridge.output.count("failover") == 2

    assert not [output for output in commands.outputs() if token in output or QUESTION in output]
