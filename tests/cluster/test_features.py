"""Options and kinds of work that only some cards serve: who gets them, and who is named instead."""

import asyncio

import openai
import pytest

from tests.cluster.test_access import bearer, keys
from tests.support.dialects import openai_sdk
from tests.support.engine import chunk, ending
from tests.support.kinds import SCRIPTED
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import BadRequestError

SAMPLERS = {"dry_multiplier": 0.8, "dry_base": 1.5, "xtc_probability": 0.5, "mirostat": 2}
SAMPLERS |= {"typical_p": 0.9, "top_n_sigma": 1.5, "samplers": ["dry", "top_k"]}


async def test_options_reach_the_engine_and_survive_a_failover(cluster):
    await cluster.start(boxes=2, continues=("content",))
    await cluster.gateway()
    extras = SAMPLERS | {"chat_template_kwargs": {"persona": "x", "enable_thinking": False}}
    options = {"logprobs": True, "top_logprobs": 2, "logit_bias": {"7": -100}, "extra_body": extras}
    completions = (await openai_sdk(cluster)).chat.completions
    async with completions.stream(model="m", messages=user("a PAUSE bbb"), **options) as events:
        await until(lambda: cluster.boxes[0].engine.paused)
        await anext(events)
        cluster.boxes[1].engine.go.set()
        await cluster.boxes[0].kill()
        (choice,) = (await events.get_final_completion()).choices
    assert choice.message.content == "a bbb"
    entries = choice.logprobs.content
    assert [(e.token, e.logprob, e.bytes[0]) for e in entries] == [
        ("a", -0.25, 97),
        (" bbb", -1, 32),
    ]
    assert [top.token for top in entries[0].top_logprobs] == ["a", "other"]
    for (sent,) in (box.engine.requests for box in cluster.boxes):
        assert sent.items() >= (SAMPLERS | {"logit_bias": {"7": -100}, "top_logprobs": 2}).items()
        assert sent["chat_template_kwargs"]["persona"] == "x"
    assert sent["messages"][-1] == {"role": "assistant", "content": "a"}


async def test_each_of_n_choices_fails_over_by_itself(cluster):
    await cluster.start(boxes=2, continues=("content",))
    await cluster.gateway()
    completions = (await openai_sdk(cluster)).chat.completions
    request = {"model": "m", "messages": user("a PAUSE b"), "n": 3}
    async with completions.stream(**request, stream_options={"include_usage": True}) as events:
        await until(lambda: sum(box.engine.paused for box in cluster.boxes) == 3)
        cluster.boxes[1].engine.go.set()
        await cluster.boxes[0].kill()
        streamed = await events.get_final_completion()
    for answer in (streamed, await completions.create(**request)):
        choices = [(c.index, c.message.role, c.message.content) for c in answer.choices]
        assert choices == [(index, "assistant", "a b") for index in range(3)]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 6)


async def test_choices_take_one_of_a_keys_slots(cluster):
    await cluster.start(slots=4)
    key = keys("add", "one", "--concurrency", "1")
    await cluster.gateway()
    completions = (await openai_sdk(cluster, key)).chat.completions
    request = {"model": "m", "messages": user("PAUSE a")}
    answer = asyncio.create_task(completions.create(**request, n=3))
    await until(lambda: cluster.boxes[0].engine.paused)
    with pytest.raises(openai.RateLimitError):
        await completions.create(**request)
    assert len(cluster.boxes[0].engine.requests) == 1
    cluster.boxes[0].engine.go.set()
    assert len((await answer).choices) == 3


async def test_an_option_goes_only_to_an_engine_that_honours_it(cluster):
    await cluster.start(boxes=0)
    vllm = await cluster.engine(SCRIPTED["vllm"])
    (model,) = vllm.models
    await cluster.box("vllm", vllm)
    await cluster.serving(1, model)
    for name, options in [
        ("grammar", {"grammar": 'root ::= "a"'}),
        ("dry_multiplier", {"engine_options": {"dry_multiplier": 1}}),
    ]:
        with pytest.raises(BadRequestError, match=f"cannot honour `{name}`") as refusal:
            await cluster.ask.chat("hi", **options)
        assert refusal.value.param == name
    idle = {"dry_multiplier": 0, "dry_base": 1.75, "mirostat": 0, "mirostat_tau": 5, "min_keep": 1}
    await cluster.ask.chat("hi", engine_options=idle | {"ignore_eos": True})
    (sent,) = vllm.requests
    assert (sent["ignore_eos"], idle.keys() & sent.keys()) == (True, set())

    await cluster.box("llama", models=[model])
    await cluster.serving(2, model)
    answers = [cluster.ask.chat("hi", grammar='root ::= "a"') for _ in range(6)]
    assert {answer.node for answer in await asyncio.gather(*answers)} == {"llama"}


async def test_an_engine_that_leaves_logprobs_out_is_found_out(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine(SCRIPTED["vllm"])
    engine.scripts["hi"] = chunk(content="text") + ending()
    await cluster.box("b", engine)
    await cluster.serving(1, engine.models[0])
    with pytest.raises(BadRequestError, match="cannot honour `logprobs`"):
        await cluster.ask.chat("hi", logprobs=True)


async def test_a_refusal_names_a_model_that_can_and_that_the_key_may_use(cluster):
    await cluster.start(props={"chat_template_caps": {"supports_tools": False}})
    await cluster.box("r", models=["ranker"], reranking=True)
    await cluster.box("e", models=["embedder"], embedding=True)
    await cluster.serving(1, "ranker")
    await cluster.serving(1, "embedder")
    full, limited = keys("add", "full"), keys("add", "limited", "--model", "m")
    http = await cluster.gateway()
    ranking, chat = {"query": "q", "documents": ["d"]}, {"messages": user("hi")}

    async def refusal(path, model, body, key=full):
        response = await http.post(path, json=body | {"model": model}, headers=bearer(key))
        assert response.status == 400
        return (await response.json())["error"]["message"]

    for path, model, body, able in [
        ("/v1/rerank", "m", ranking, "ranker"),
        ("/v1/rerank", "embedder", ranking, "ranker"),
        ("/v1/chat/completions", "ranker", chat, "m"),
        ("/v1/chat/completions", "embedder", chat | {"stream": True}, "m"),
        ("/v1/completions", "ranker", {"prompt": "a"}, "m"),
        ("/v1/embeddings", "ranker", {"input": "a"}, "embedder"),
    ]:
        assert (await refusal(path, model, body)).endswith(f"The model {able!r} can.")
    assert "ranker" not in await refusal("/v1/rerank", "m", ranking, limited)
    with pytest.raises(BadRequestError, match=r"'m' cannot rerank\. The model 'ranker' can\."):
        await cluster.ask.rerank("q", ["d"], model="m")
    own_port = await cluster.http(cluster.boxes[0].url)
    response = await own_port.post("/v1/rerank", json=ranking, headers=bearer(full))
    assert "cannot rerank. No loaded model can" in (await response.json())["error"]["message"]

    # Without a name, each kind of work finds its one model.
    assert (await cluster.ask.rerank("q", ["d"])).model == "ranker"
    assert (await cluster.ask.complete("a >")).model == "m"
    listing = await (await http.get("/v1/models", headers=bearer(full))).json()
    kinds = {"chat", "completion", "embed", "rerank"}
    assert {entry["id"]: kinds & {*entry["features"]} for entry in listing["data"]} == {
        "m": {"chat", "completion"},
        "ranker": {"rerank"},
        "embedder": {"embed"},
    }
