"""The same request gets the same kind of answer, whatever the engine wants to be told."""

import asyncio
import json
from functools import partial

import pytest

from tests.support.asked import Asked, refusal, request
from tests.support.engine import chunk, ending, event
from tests.support.kinds import CTX, SCRIPTED, TOO_LONG
from tests.support.peers import user
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import BadRequestError, ContextExceededError, ModelError
from tokenroom_boxagent.engines import thinking
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.jobs import Continuation, Dispatch, JobInfo
from tokenroom_protocol.work.chat import estimate_tokens

THINKER = {"chat_template_caps": {"supports_tools": True}, "chat_template": "{{ enable_thinking }}"}
PLAIN = {"chat_template_caps": {"supports_tools": False}, "chat_template": "{{ messages }}"}
TOOLS = [{"function": {"name": "f"}}, {"function": {"name": "g"}}]
ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
OFF = {"enable_thinking": False, "thinking": False}


def tool_turns(call_id="call_1"):
    call = {"id": call_id, "function": {"name": "f", "arguments": '{"a":1}'}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "2"}
    return [*user("a"), {"role": "assistant", "tool_calls": [call]}, result]


@pytest.fixture
def serve(cluster, monkeypatch):
    """A box without a relay, on a scripted engine of some kind or on a given one."""
    monkeypatch.setenv("HOSTED_KEY", "hosted key")
    return partial(Asked.on, cluster)


@pytest.mark.parametrize(
    ("kind", "on", "off"),
    [
        (None, {"chat_template_kwargs": ON}, {"chat_template_kwargs": OFF}),
        ("mlx", {"chat_template_kwargs": ON}, {"chat_template_kwargs": OFF}),
        (
            "vllm",
            {"chat_template_kwargs": ON, "reasoning_effort": "high"},
            {"chat_template_kwargs": OFF},
        ),
        ("lmstudio", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        (
            "lemonade",
            {"chat_template_kwargs": ON, "enable_thinking": True},
            {"chat_template_kwargs": OFF, "enable_thinking": False},
        ),
        ("nexa", {"enable_think": True}, {"enable_think": False}),
        ("openai", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ],
)
async def test_thinking_is_switched_in_the_way_each_engine_wants(serve, kind, on, off):
    card = await serve(kind)
    unsaid = await card.sent()
    assert await card.sent(reasoning_effort="high") == unsaid | on
    assert await card.sent(reasoning_effort="none") == unsaid | off
    assert await card.sent(reasoning_effort="off") == unsaid | off
    assert await card.sent(reasoning_effort="default") == unsaid


def test_anthropic_gets_a_budget_within_the_output_limit():
    budget = {"type": "enabled", "budget_tokens": 2000}
    roomy, tight = ({"max_tokens": limit, "temperature": 0.7} for limit in (4000, 512))
    assert thinking.by_budget(roomy, "high") == {"max_tokens": 4000, "thinking": budget}
    assert (thinking.by_budget(tight, "high"), thinking.by_budget(roomy, "none")) == (tight, roomy)


async def test_a_model_gets_the_nearest_effort_that_it_takes_or_none(serve):
    plain = await serve(props=PLAIN)
    assert await plain.sent(reasoning_effort="high") == await plain.sent()
    harmony = await serve(props=THINKER | {"chat_template": "<|channel|> reasoning_effort"})
    assert harmony.box.report().models[0].capabilities == ["tools", "thinking"]
    for asked, given in [("none", "low"), ("max", "high"), ("ultra", "medium")]:
        sent = await harmony.sent(reasoning_effort=asked)
        assert sent["chat_template_kwargs"]["reasoning_effort"] == given


async def test_what_a_hosted_model_refuses_is_left_out_from_then_on(serve):
    def choosy(body):
        if "reasoning_effort" in body:
            return refusal("Unrecognized request argument supplied: reasoning_effort")
        if "temperature" in body:
            return refusal("Unsupported value: 'temperature' does not support 0.7")
        return None

    card = await serve("openai")
    card.engine.scripts["x"] = choosy
    assert (await card.chat(reasoning_effort="high")).content == "x"
    efforts = [body.get("reasoning_effort") for body in card.engine.requests]
    assert efforts == ["high", "xhigh", "medium", None, None]
    await card.chat(reasoning_effort="high")
    assert len(card.engine.requests) == 6
    with pytest.raises(ModelError, match="temperature"):  # the caller's own value is never dropped
        await card.chat(temperature=0.2)


async def test_defaults_rank_below_the_request_and_differ_while_it_thinks(serve):
    options = {
        "sampling": {"top_k": 20, "top_p": 0.8},
        "thinking_sampling": {"top_p": 0.95, "temperature": 0.6, "max_tokens": 2000},
    }

    async def sampling(card, **fields):
        sent = await card.sent(**fields)
        return [sent[name] for name in ("temperature", "top_p", "top_k", "max_tokens")]

    card = await serve(props=THINKER, options=options)
    assert await sampling(card) == [0.6, 0.95, 20, 2000]
    assert await sampling(card, reasoning_effort="none") == [0.7, 0.8, 20, 512]
    assert await sampling(card, temperature=0, max_tokens=9) == [0, 0.95, 20, 9]
    card = await serve(props=THINKER, options=options | {"thinking": "off"})
    assert (await card.sent())["chat_template_kwargs"] == OFF
    assert await sampling(card) == [0.7, 0.8, 20, 512]
    assert await sampling(card, reasoning_effort="low") == [0.6, 0.95, 20, 2000]
    card = await serve(props=PLAIN, options=options)
    assert await sampling(card, reasoning_effort="low") == [0.7, 0.8, 20, 512]


async def test_three_ways_of_reasoning_reach_the_client_as_one(serve):
    card = await serve()
    harmony = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"
    for script in (
        chunk(reasoning="hm") + chunk(content="\n\n42"),
        chunk(content="<thi") + chunk(content="nk>hm</think>42<|im_") + chunk(content="end|>"),
        chunk(content=harmony) + chunk(content="42<|return|>"),
    ):
        card.engine.scripts["x"] = script + ending(completion_tokens=8)
        result = await card.chat()
        assert (result.reasoning, result.content, result.usage.reasoning_tokens) == ("hm", "42", 4)


async def test_a_tag_that_the_prompt_opens_is_probed_for_or_declared(serve, cluster):
    engine = await cluster.engine(SCRIPTED["vllm"])
    engine.opens_thinking = True
    for card in (await serve(engine=engine), await serve("sglang", {"opens_thinking": True})):
        card.engine.scripts["x"] = chunk(content="hm</think>42") + ending()
        result = await card.chat()
        assert (result.reasoning, result.content) == ("hm", "42")
        assert (await card.chat("plain", reasoning_effort="none")).content == "plain"
    parsing = await cluster.engine(SCRIPTED["vllm"])
    parsing.opens_thinking, parsing.scripts["Hi"] = True, chunk(reasoning="So") + ending("length")
    assert (await (await serve(engine=parsing)).chat("at once")).content == "at once"


async def test_a_continued_answer_keeps_its_tags_and_counts_its_reasoning(serve):
    card = await serve(continues=("content", "reasoning_content"))
    card.engine.scripts["x"] = chunk(content="<think> tag<|im_end|>") + ending()
    begun = Continuation(content="The ", reasoning="hmmm")
    times = {"deadline_ms": 9000, "chunk_deadline_ms": 9000}
    job = JobInfo(request_id="r", attempt=2, first_seq=4, continues=begun, **times)
    deltas = []
    run = Run(request(stream=True), card.box, Dispatch(job=job), deltas.append)
    result = await card.backend.execute(run)
    assert [delta.content for delta in deltas] == ["<think> tag"]
    assert (result.content, result.usage.reasoning_tokens) == ("The <think> tag", 2)


async def test_the_output_limit_is_clamped_to_the_remaining_context(serve):
    card = await serve(ctx=16384)
    assert (await card.sent(" word" * 300, max_tokens=32000))["max_tokens"] == 16084
    assert (await card.sent(" word" * 300, max_tokens=16000))["max_tokens"] == 16000
    uncounted = await serve("sglang")
    assert CTX - 20 < (await uncounted.sent(max_tokens=32000))["max_tokens"] < CTX


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 16384 tokens. However, you requested 32300 tokens "
        "({} in the messages, 32000 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 32000. This model's maximum "
        "context length is 16384 tokens and your request has {} input tokens",
        "Requested token count exceeds the model's maximum context length of 16384 tokens. You "
        "requested a total of 32300 tokens: {} tokens from the input messages and 32000 tokens "
        "for the completion.",
    ],
)
async def test_a_refused_output_limit_is_an_overflow_only_if_the_prompt_is_too_long(serve, words):
    card = await serve("openai")
    card.engine.scripts["x"] = lambda body: body.get("max_tokens") and refusal(words.format(300))
    assert (await card.chat(max_tokens=32000)).content == "x"
    card.engine.scripts["x"] = refusal(words.format(20000))
    with pytest.raises(ContextExceededError) as overflow:
        await card.chat(max_tokens=32000)
    assert (overflow.value.prompt_tokens, overflow.value.ctx) == (20000, 16384)


async def test_a_pin_may_answer_without_the_tools_but_not_without_a_forced_one(serve):
    card = await serve(props=PLAIN, options={"optional_tools": True})
    sent = await card.sent([*tool_turns(), *user("b")], tools=TOOLS, tool_choice="auto")
    assert not sent.keys() & {"tools", "tool_choice"}
    assert [(turn["role"], turn["content"]) for turn in sent["messages"]] == [
        ("user", "a"),
        ("assistant", 'I called f({"a":1}).'),
        ("user", "Result of f:\n\n2\n\nb"),
    ]
    with pytest.raises(BadRequestError, match="cannot call tools"):
        await card.chat(tools=TOOLS, tool_choice="required")
    unknown = await serve("vllm", {"optional_tools": True})
    words = '"auto" tool choice requires --enable-auto-tool-choice'
    unknown.engine.scripts["x"] = lambda body: body.get("tools") and refusal(words)
    assert (await unknown.chat(tools=TOOLS)).content == "x"


async def test_call_ids_in_the_history_are_kept_or_made_up_alike_each_time(serve):
    card = await serve()
    assert (await card.sent(tool_turns()))["messages"][2]["tool_call_id"] == "call_1"
    _, call, result = (sent := await card.sent(tool_turns("")))["messages"]
    assert len(result["tool_call_id"]) == 9
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert await card.sent(tool_turns("")) == sent


async def test_llama_server_is_made_to_call_a_named_tool_by_offering_no_other(serve):
    card = await serve()
    card.engine.scripts["x"] = chunk(
        tool_calls=[{"index": 0, "function": {"name": "g", "arguments": "{}"}}]
    ) + ending("tool_calls")
    sent = await card.sent(tools=TOOLS, tool_choice={"function": {"name": "g"}})
    assert ([tool["function"]["name"] for tool in sent["tools"]], sent["tool_choice"]) == (
        ["g"],
        "required",
    )


async def test_a_usage_chunk_after_the_finish_chunk_is_read(serve):
    card = await serve()
    usage = {"prompt_tokens": 31, "completion_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 24}
    card.engine.scripts["x"] = chunk("length", content="a") + event({"choices": [], "usage": usage})
    result = await card.chat()
    assert (result.usage.total_tokens, result.usage.cached_tokens) == (33, 24)


async def test_a_local_engine_is_never_reached_through_a_proxy(serve, cluster, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert (await (await serve()).chat()).content == "x"


async def test_40_counts_are_answered_while_every_slot_and_the_queue_are_full(serve, cluster):
    cluster.limit(waiting_per_model=40)
    card = await serve(slots=1)
    busy = [cluster.run(card.chat("PAUSE")) for _ in range(41)]
    await until(lambda: card.engine.paused == len(busy))
    counts = await asyncio.gather(*(card.count("word " * n) for n in range(1, 41)))
    assert counts == [(n + 1, False) for n in range(1, 41)]


async def test_a_count_is_exact_where_that_loads_nothing_and_else_an_estimate(serve):
    estimate = (estimate_tokens(request(TOO_LONG)), True)
    assert await (await serve("vllm")).count(TOO_LONG) == (1000, False)
    assert await (await serve("lmstudio")).count(TOO_LONG) == estimate
    assert await (await serve(props={"is_sleeping": True})).count(TOO_LONG) == estimate
    card = await serve()
    await card.engine.stop()
    await until(lambda: not card.box.cards[0].warm)
    assert await card.count(TOO_LONG) == estimate


@pytest.mark.slow
async def test_the_real_llama_server_counts_what_it_then_reads(serve, llama_server):
    card = await serve(engine=llama_server)
    turns = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    turns += tool_turns()
    read = (await card.chat(turns, max_tokens=1, reasoning_effort="high")).usage.prompt_tokens
    assert await card.count(turns) == (read, False)
    with pytest.raises(ContextExceededError) as overflow:
        await card.chat(TOO_LONG, max_tokens=32000)
    assert await card.count(TOO_LONG) == (overflow.value.prompt_tokens, False)
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    assert json.loads((await card.chat(max_tokens=32000, response_format=form)).content) in (0, 1)


async def test_the_real_llama_server_with_a_choosy_template_that_thinks(serve, thinking_server):
    card = await serve(engine=thinking_server)
    assert "thinking" in card.box.report().models[0].capabilities
    for effort in (None, "high", "none"):  # the template refuses `high`
        result = await card.chat("Say hi.", reasoning_effort=effort, max_tokens=3, temperature=0)
        assert (bool(result.reasoning), bool(result.content)) == (
            effort != "none",
            effort == "none",
        )
    turns = [*tool_turns(), {"role": "system", "content": "Be brief."}, *user("b")]
    read = (await card.chat(turns, max_tokens=1)).usage.prompt_tokens
    assert await card.count(turns) == (read, False)


@pytest.mark.parametrize("form", [{"type": "json_object"}, {"type": "json_schema"}])
async def test_the_real_llama_server_writes_json_without_a_schema(serve, llama_server, form):
    card = await serve(engine=llama_server)
    question = "What is the capital of France?"
    answer = await card.chat(question, response_format=form, temperature=0, max_tokens=8)
    assert answer.content.startswith("{")
