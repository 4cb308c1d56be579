"""Completions of raw prompts, over each dialect that has them."""

import asyncio
import json

import ollama
import openai
import pytest

from tests.support.dialects import openai_sdk
from tests.support.engine import ending, event, tokens_of
from tests.support.waiting import until
from tokenroom import BadRequestError, BoxOfflineError, Client


async def completions_of(cluster, boxes=1, **engine_options):
    await cluster.start(boxes, **engine_options)
    cluster.web = await cluster.gateway()
    return (await openai_sdk(cluster)).completions


async def test_a_prompt_reaches_the_engine_as_it_is(cluster):
    completions = await completions_of(cluster)
    answer = await completions.create(model="m", prompt="a b >", stop="\n", temperature=0)
    openai.types.Completion.model_validate(answer.to_dict(), strict=True)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.total_tokens) == (" a b", "stop", 9)
    sent = cluster.boxes[0].engine.requests[-1]
    assert (sent["prompt"], sent["stop"], sent["max_tokens"]) == ("a b >", ["\n"], 16)
    assert "messages" not in sent


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_of_a_list_gets_its_own_choices_and_its_echo(cluster, stream):
    completions = await completions_of(cluster, boxes=2)
    request = {"model": "m", "prompt": ["a b >", "c >"], "n": 2, "echo": True, "seed": 5}
    if stream:
        usage = {"include_usage": True}
        events = [
            e async for e in await completions.create(**request, stream=True, stream_options=usage)
        ]
    else:
        events = [await completions.create(**request)]
    texts, reasons = [""] * 4, [None] * 4
    for choice in (choice for piece in events for choice in piece.choices):
        texts[choice.index] += choice.text
        reasons[choice.index] = choice.finish_reason
    assert (texts, reasons) == (["a b > a b"] * 2 + ["c > c"] * 2, ["stop"] * 4)
    assert (events[-1].usage.prompt_tokens, events[-1].usage.completion_tokens) == (14, 6)
    assert all(box.engine.requests for box in cluster.boxes)
    sent = [(body["prompt"], body["seed"]) for box in cluster.boxes for body in box.engine.requests]
    assert sorted(sent) == [("a b >", 5), ("a b >", 6), ("c >", 5), ("c >", 6)]


async def test_a_streamed_completion_continues_on_another_card(cluster):
    """Unlike a chat, it needs no template that leaves a turn open."""
    await cluster.start(boxes=2)
    options = {"max_tokens": 10, "logprobs": True, "top_logprobs": 1}
    async with cluster.ask.stream_completion("a bb PAUSE ccc >", **options) as stream:
        deltas = [await anext(stream), await anext(stream)]
        cluster.boxes[1].engine.go.set()
        await cluster.boxes[0].kill()
        deltas += [delta async for delta in stream]
        result = await stream.result()
    assert [delta.content for delta in deltas] == [" a", " bb", " ccc"]
    assert (result.content, result.attempts, result.node) == (" a bb ccc", 2, "b1")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (7, 3)
    assert result.logprobs == [entry for delta in deltas for entry in delta.logprobs]
    assert [entry.logprob for entry in result.logprobs] == [-0.5, -0.75, -1.0]
    (sent,) = cluster.boxes[1].engine.requests
    assert (sent["prompt"], sent["max_tokens"]) == ("a bb PAUSE ccc > a bb", 8)


async def test_under_a_grammar_a_stream_fails_openly_and_a_whole_answer_starts_again(cluster):
    await cluster.start(boxes=1)
    grammar = {"grammar": "root ::= [a-z ]*"}
    whole = asyncio.create_task(cluster.ask.complete("a PAUSE b >", **grammar))
    async with cluster.ask.stream_completion("a PAUSE b >", **grammar) as stream:
        await anext(stream)
        await until(lambda: cluster.boxes[0].engine.paused == 2)
        other = await cluster.box("other")
        other.engine.go.set()
        await cluster.serving(2)
        await cluster.boxes[0].kill()
        with pytest.raises(BoxOfflineError):
            await stream.result()
    assert (await whole).content == " a b"
    assert [body["grammar"] for body in other.engine.requests] == [grammar["grammar"]]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_keystroke_frees_the_only_slot_for_the_next(cluster, stream):
    await completions_of(cluster, slots=1)
    engine = cluster.boxes[0].engine
    for number in range(1, 6):
        body = {"prompt": f"PAUSE key{number} >", "stream": stream}
        typing = asyncio.create_task(cluster.web.post("/v1/completions", json=body))
        await until(lambda number=number: len(engine.requests) == number and engine.paused)
        typing.cancel()
    assert (await cluster.ask.complete("done >")).content == " done"
    assert (engine.aborted, engine.running) == (5, 0)


async def test_one_failed_choice_fails_the_request_and_stops_the_others(cluster):
    completions = await completions_of(cluster, slots=4)
    engine = cluster.boxes[0].engine

    async def refusal():
        await until(lambda: engine.paused)
        yield event({"error": {"message": "no", "code": 400}})

    engine.scripts["bad"] = lambda _: refusal()
    with pytest.raises(openai.BadRequestError, match="no"):
        await completions.create(model="m", prompt=["PAUSE >", "bad"])
    await until(lambda: engine.aborted == 1 and not engine.running)


async def test_a_limit_of_no_tokens_only_reads_the_prompt(cluster):
    completions = await completions_of(cluster)
    answer = await completions.create(model="m", prompt="a >", max_tokens=0, echo=True)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("a >", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 0)


async def test_logprobs_in_columns_are_read_and_written(cluster):
    completions = await completions_of(cluster)
    columns = {"tokens": ["x", "yy"], "token_logprobs": [-1, -2]}
    columns["top_logprobs"] = [{"x": -1, "z": -0.5}, {"yy": -2}]
    piece = event({"choices": [{"text": "xyy", "logprobs": columns}]})
    cluster.boxes[0].engine.scripts["p"] = piece + ending()
    logprobs = (await completions.create(model="m", prompt="p", logprobs=1)).choices[0].logprobs
    assert (logprobs.tokens, logprobs.token_logprobs) == (["x", "yy"], [-1, -2])
    assert logprobs.top_logprobs == [{"z": -0.5, "x": -1}, {"yy": -2}]
    assert logprobs.text_offset == [0, 1]


async def test_ollamas_raw_prompt_and_llama_servers_own_routes(cluster):
    await completions_of(cluster)
    async with ollama.AsyncClient(cluster.gateway_url) as sdk:
        whole = await sdk.generate("m", "a b >", raw=True, logprobs=True)
        lines = [line async for line in await sdk.generate("m", "a b >", raw=True, stream=True)]
    assert (whole.response, [entry.token for entry in whole.logprobs]) == (" a b", [" a", " b"])
    assert [(line.response, line.done) for line in lines] == [
        (" a", False),
        (" b", False),
        ("", True),
    ]

    body = {"prompt": "a b >", "response_fields": ["content", "timings/predicted_n", "none"]}
    answer = await (await cluster.web.post("/completion", json=body)).json()
    assert answer == {"content": " a b", "timings/predicted_n": 2}
    assert "max_tokens" not in cluster.boxes[0].engine.requests[-1]
    response = await cluster.web.post("/completion", json={"prompt": ["a >"], "stream": True})
    events = [json.loads(line[6:]) async for line in response.content if line.strip()]
    assert [(e["content"], e["stop"]) for e in events] == [(" a", False), ("", True)]


async def test_tokenizing_waits_for_no_slot(cluster):
    await completions_of(cluster, slots=1)
    async with cluster.ask.stream_completion("a PAUSE b >") as stream:
        await anext(stream)
        answer = await (await cluster.web.post("/tokenize", json={"content": "one two"})).json()
    assert answer == {"tokens": tokens_of("one two")}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": 5}, "prompt"),
        ("/v1/completions", {"prompt": ["a", None]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [1, "a"]}, "prompt"),
        ("/v1/completions", {"prompt": [[1], [-1]]}, "prompt[1]"),
        ("/v1/completions", {"prompt": ["a"] * 129}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 2, "n": 65}, "n"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
        ("/v1/completions", {"prompt": "a", "max_tokens": -2}, "max_tokens"),
        ("/v1/completions", {"prompt": [1], "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        (
            "/infill",
            {"input_prefix": "a", "input_suffix": "", "input_extra": [{}]},
            "input_extra[0].text",
        ),
        ("/completion", {"prompt": ["a", "b"]}, "prompt"),
        ("/detokenize", {"tokens": [1.5]}, "tokens"),
    ],
)
async def test_a_bad_request_names_its_field(cluster, path, body, param):
    await completions_of(cluster)
    response = await cluster.web.post(path, json=body)
    assert (response.status, (await response.json())["error"]["param"]) == (400, param)
    assert not cluster.boxes[0].engine.requests


async def test_the_blocking_client_completes_and_tokenizes(cluster):
    await cluster.start()

    def use():
        with Client(cluster.url, "the-room-token") as client:
            with client.stream_completion("a b >") as stream:
                assert [delta.content for delta in stream] == [" a", " b"]
            assert client.complete("c >").content == " c"
            assert client.tokenize("a b") == tokens_of("a b")
            with pytest.raises(TypeError, match="CompletionOptions"):
                client.complete("c >", tools=[])
            with pytest.raises(TypeError, match="dry_multiplyer"):
                client.complete("c >", engine_options={"dry_multiplyer": 1})
            with pytest.raises(BadRequestError, match="needs `logprobs`"):
                client.complete("c >", echo=True)

    await asyncio.to_thread(use)
