"""Any valid JSON Schema works on a real engine, and no answer that breaks one is a success."""

import asyncio
import json

import pytest

from tests.support.asked import Asked, TemplateServer, refusal, request
from tests.support.engine import chunk, ending
from tests.support.schemas import DIGITS, FLAG, HARD, form, record, ref, string, tool
from tests.support.waiting import until
from tokenroom import BadRequestError, ModelError
from tokenroom_boxagent.serving.run import Run
from tokenroom_boxagent.serving.schemas import worker, workers
from tokenroom_protocol.jobs import Continuation, Dispatch, JobInfo
from tokenroom_protocol.work.completion import CompletionRequest

GREEDY = {"temperature": 0, "max_tokens": 60}
QUICK = ("class escape", "long string")
# The small model never stops nesting a tree, which has a test of its own.
CASES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in HARD if n != "tree"]
CODE = [tool(record(a=DIGITS))]


@pytest.fixture(scope="module")
def tool_server(real):
    with TemplateServer().serving(real, "tools") as server:
        yield server


def fault(schema, text):
    return worker.check(schema, text, 20_000, is_tool=False)["fault"]


def says(text, finish_reason="stop"):
    return chunk(content=text) + ending(finish_reason)


def calls(arguments):
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    return chunk(tool_calls=[call]) + ending("tool_calls")


class InTurn:
    """Scripts for an engine that gives these replies to any prompts. The last one repeats."""

    def __init__(self, *replies):
        self.replies = list(replies)

    def get(self, _):
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]


async def scripted(cluster, *replies, kind=None, **fields):
    asked = await Asked.on(cluster, kind, **fields)
    asked.engine.scripts = InTurn(*replies)
    return asked


async def streamed(asked, deltas, begun=None, **fields):
    times = {"deadline_ms": 60_000, "chunk_deadline_ms": 60_000}
    job = begun and JobInfo(request_id="r", attempt=2, first_seq=1, continues=begun, **times)
    run = Run(request(stream=True, **fields), asked.box, Dispatch(job=job), deltas.append)
    result = await asked.backend.execute(run)
    begun = begun or Continuation()
    assert begun.content + "".join(delta.content for delta in deltas) == result.content
    assert begun.reasoning + "".join(d.reasoning for d in deltas) == (result.reasoning or "")
    return result


@pytest.mark.parametrize("name", CASES)
async def test_the_real_llama_server_answers_in_any_schema(cluster, tool_server, name):
    asked = await Asked.on(cluster, engine=tool_server)
    result = await asked.chat("Fill it in.", response_format=form(HARD[name]), **GREEDY)
    assert (result.finish_reason, fault(HARD[name], result.content)) == ("stop", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES[:1] + CASES[2:])
async def test_the_small_model_makes_a_forced_call_in_any_schema(cluster, tool_server, name):
    asked = await Asked.on(cluster, engine=tool_server)
    forced = {"tools": [tool(HARD[name])], "tool_choice": "required", "temperature": 0}
    result = await asked.chat("Tell me a story.", max_tokens=100, **forced)
    (call,) = result.tool_calls
    assert (result.finish_reason, result.content, call.function.name) == ("tool_calls", "", "f")
    assert fault(HARD[name], call.function.arguments) is None


@pytest.mark.slow
async def test_the_real_llama_server_writes_trees_and_survives_ambiguous_ones(cluster, tool_server):
    asked = await Asked.on(cluster, engine=tool_server)
    start = (
        '{"a": true, "b": [{"a": false, "b": [{"a": true, "b": []}, {"a": true, "b": []}]}, {"a":'
    )
    start += ' true, "b": []'
    begun = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": start}]
    result = await asked.chat(begun, response_format=form(HARD["tree"]), **GREEDY)
    assert fault(HARD["tree"], start + result.content) is None
    lists = [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in range(1, 40)]
    begun[1]["content"] = "[" * 12
    result = await asked.chat(begun, response_format=form({"anyOf": lists}), max_tokens=2)
    assert (result.finish_reason, asked.box.cards[0].failures) == ("length", 0)


@pytest.mark.slow
async def test_the_real_grammar_holds_a_call_in_the_models_own_form(cluster, tool_server):
    asked = await Asked.on(cluster, engine=tool_server)
    (card,) = asked.box.cards
    # All tools go into one grammar, so one that the engine cannot read would spoil it.
    tools = [tool(schema, f"f{number}") for number, schema in enumerate(HARD.values())]
    tools = [
        tool(record(a=DIGITS) | {"properties": {"a": DIGITS, "b": {"$ref": "#"}}}),
        *tools[1:8],
    ]
    begun = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "<tool_call>\n"}]
    result = await asked.chat(begun, tools=tools, tool_choice="required", **GREEDY)
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in tools}
    function = result.tool_calls[0].function
    assert (fault(schemas[function.name], function.arguments), card.failures) == (None, 0)


@pytest.mark.slow
async def test_a_real_completion_takes_any_schema_and_keeps_a_cut(cluster, tool_server):
    asked = await Asked.on(cluster, engine=tool_server)

    async def complete(schema, limit):
        fields = {"complete": "The code:", "response_format": form(schema), "max_tokens": limit}
        return await asked.backend.run(CompletionRequest.from_payload(fields | {"temperature": 0}))

    for schema in (DIGITS, {"type": "number", "minimum": 77.5, "maximum": 77.6}):
        assert fault(schema, (await complete(schema, 60)).content) is None
    assert (await complete(DIGITS, 2)).finish_reason == "length"
    with pytest.raises(BadRequestError, match="in a circle"):
        await complete({"$ref": "#"}, 2)


@pytest.mark.slow
async def test_the_real_ollama_takes_any_schema_and_makes_a_forced_call(cluster, ollama, real):
    template = "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n"
    template += "{{ .Content }}{{ range .ToolCalls }}<tool_call>{{ .Function.Name }}{{ end }}"
    template += "<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    ollama.call("/api/create", {"model": "m", "from": "a", "template": template, "stream": False})
    ollama.unload("theirs")
    ollama.load("m", ctx=2048)
    try:
        asked = await Asked.on(cluster, engine=ollama)
        for name in ("class escape", "booleans"):
            result = await asked.chat("Fill it in.", response_format=form(HARD[name]), **GREEDY)
            assert fault(HARD[name], result.content) is None
            tools = [tool({}, "g"), tool(HARD[name])]
            result = await asked.chat("Hi", tools=tools, tool_choice=tools[1], **GREEDY)
            ((function,),) = [[call.function for call in result.tool_calls]]
            assert (function.name, fault(HARD[name], function.arguments)) == ("f", None)
    finally:
        ollama.unload("m")


async def test_an_answer_that_breaks_the_schema_is_asked_for_again_and_then_an_error(cluster):
    asked = await scripted(cluster, says('"12"'), says('"123"'), says('"1"'))
    assert (await asked.chat(response_format=form(DIGITS))).content == '"123"'
    assert "'12' does not match" in asked.engine.requests[1]["messages"][-1]["content"]
    with pytest.raises(ModelError, match=r"breaks the schema in `response_format`: at `\$`, '1' "):
        await asked.chat(response_format=form(DIGITS))
    assert (len(asked.engine.requests), asked.box.cards[0].failures) == (5, 0)


async def test_a_stream_is_checked_whole_also_after_a_failover(cluster):
    replies = says('3"'), says('34"'), says('"1', "length"), says('"1"')
    asked = await scripted(cluster, *replies, continues=("content",))
    fields, begun = {"response_format": form(DIGITS)}, Continuation(content='"12')
    assert (await streamed(asked, [], begun, **fields)).content == '"123"'
    with pytest.raises(ModelError, match="'1234' does not match"):
        await streamed(asked, [], begun, **fields)
    assert (await streamed(asked, [], **fields)).finish_reason == "length"
    with pytest.raises(ModelError, match="'1' does not match"):
        await streamed(asked, [], **fields)
    assert len(asked.engine.requests) == 4


async def test_a_forced_call_streams_its_reasoning_once_and_never_the_prose(cluster):
    prose = chunk(reasoning="hm") + says("Once upon a time. " * 9)
    as_json = chunk(reasoning="so") + says('{"name": "f", "arguments": {"a": "123"}}')
    asked = await scripted(cluster, prose, as_json, prose)
    result = await streamed(asked, [], tools=CODE, tool_choice="required")
    assert (result.reasoning, result.content, len(result.tool_calls)) == ("hm", "", 1)
    with pytest.raises(ModelError, match="without the tool call that `tool_choice` demands"):
        await asked.chat(tools=CODE, tool_choice="required")
    with pytest.raises(BadRequestError, match="'g', which is not among"):
        await asked.chat(tools=CODE, tool_choice=tool({}, "g"))


@pytest.mark.parametrize("kind", [None, "vllm"])
async def test_a_call_that_breaks_a_rule_is_made_again_or_an_error(cluster, kind):
    wrong = calls({"a": "1"})
    asked = await scripted(
        cluster, chunk(content="So.") + wrong, calls({"a": "123"}), wrong, kind=kind
    )
    result = await streamed(asked, [], tools=CODE)
    assert (result.content, result.tool_calls[0].function.arguments) == ("So.", '{"a": "123"}')
    for tools in (CODE, [tool(record(a=FLAG), strict=True)]):
        with pytest.raises(ModelError, match="arguments for the tool 'f' break its schema"):
            await asked.chat(tools=tools)
    assert (await asked.chat(tools=[tool(record(a=FLAG))])).tool_calls  # as the vendors do


async def test_another_engine_gets_the_original_unless_it_refuses_or_might_fetch(cluster):
    replies = says('"123"'), refusal("Unsupported JSON schema"), says('"123"')
    asked = await scripted(cluster, *replies, kind="vllm")
    assert (await asked.sent(response_format=form(DIGITS)))["response_format"] == form(DIGITS)
    assert "^[0-9]{3}$" in json.dumps(await asked.sent(response_format=form(DIGITS)))
    remote = [tool(record(a={"$ref": f"{asked.engine.url}/schema"}))]
    assert "$ref" not in json.dumps(await asked.sent(tools=remote))


async def test_an_invalid_schema_is_named_and_never_reaches_the_engine(cluster):
    cluster.limit(schema_nodes=50)
    asked = await Asked.on(cluster)
    chain = {"$defs": {str(n): ref(n + 1) for n in range(60)} | {"60": FLAG}} | ref(0)
    for schema, words in [({"type": "text"}, "is invalid: `#/type`"), (chain, "schema_nodes")]:
        with pytest.raises(BadRequestError, match=f"of the tool 'g' .*{words}") as refused:
            await asked.chat(tools=[*CODE, tool(schema, "g")])
        assert refused.value.param == "tools[1].function.parameters"
        with pytest.raises(BadRequestError, match=f"in `response_format` .*{words}"):
            await asked.chat(response_format=form(schema))
    assert asked.engine.requests == []


@pytest.mark.slow
async def test_a_hostile_pattern_is_stopped_and_holds_up_nobody(cluster):
    asked = await scripted(cluster, says(json.dumps("a" * 60 + "!")), says('"123"'))
    hostile = asyncio.create_task(asked.chat(response_format=form(string(pattern="^(a+)+$"))))
    await until(lambda: asked.engine.requests)
    assert (await asked.chat()).content == '"123"'
    assert not hostile.done()
    with pytest.raises(BadRequestError, match="takes too long to check"):
        await hostile
    assert (await asked.chat(response_format=form(DIGITS))).content == '"123"'


async def test_known_tools_and_plain_chats_need_no_worker(cluster, monkeypatch):
    asked = await Asked.on(cluster)
    first = await asked.sent(tools=CODE)
    monkeypatch.setattr(workers, "run", None)
    assert await asked.sent(tools=CODE) == first
    assert (await asked.chat()).content == "x"


@pytest.mark.parametrize("wanted", [form(record(a=DIGITS)), {"type": "json_object"}])
async def test_a_model_that_must_answer_in_json_can_still_call_a_tool(cluster, wanted):
    lookalike = '{"name": "f", "arguments": {"a": "123"}}'
    replies = chunk(content="So.") + calls({"a": "123"}), says(lookalike), says('{"a": "456"}')
    asked = await scripted(cluster, *replies)
    called = await streamed(asked, [], tools=CODE, response_format=wanted)
    assert (called.content, called.tool_calls[0].function.arguments) == ("", '{"a": "123"}')
    answered = await streamed(asked, [], tools=CODE, response_format=wanted)
    assert (answered.content, answered.tool_calls) == ('{"a": "456"}', [])
    forms = [body.get("response_format", {}).get("type") for body in asked.engine.requests]
    assert forms == [None, None, "json_schema"]
    assert asked.engine.requests[-1]["tool_choice"] == "none"


@pytest.mark.slow
async def test_the_real_llama_server_answers_in_json_after_any_assistants_turn(
    cluster, tool_server
):
    asked = await Asked.on(cluster, engine=tool_server)
    schema = record(a=DIGITS)

    def after(said):
        turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": said}]
        return asked.chat(turns, response_format=form(schema), **GREEDY)

    for said in ("Let me think.", '{"a": "111"}'):
        assert fault(schema, (await after(said)).content) is None
    with pytest.raises(BadRequestError, match="begins an answer that does not fit"):
        await after("[1, ")


async def test_a_template_that_reads_types_takes_any_array_and_a_list_of_types(cluster, real):
    schema = record(
        a={"type": "array"},
        b={"type": "array", "prefixItems": [FLAG]},
        c={"type": ["string", "null"]},
    )
    with TemplateServer().serving(real, "typed") as server:
        asked = await Asked.on(cluster, engine=server)
        result = await asked.chat(tools=[tool(schema)], max_tokens=1)
    assert (result.usage.completion_tokens, asked.box.cards[0].quirks.no_type_lists) == (1, True)
