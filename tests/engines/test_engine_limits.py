"""What single engines cannot do, or do only when asked in their own way. All are scripted."""

from dataclasses import replace

import pytest

from tests.support.dialects import call
from tests.support.engine import ending
from tests.support.kinds import CTX, SCRIPTED, ScriptedOllama
from tests.support.ports import free_port
from tokenroom import BadRequestError, ModelError
from tokenroom_boxagent.engines.detect import usual_ports
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("lamp", "door")]
DOOR = {"type": "function", "function": {"name": "door"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}


async def attached(cluster, kind, options=None, **changes):
    await cluster.start(boxes=0)
    engine = await cluster.engine(SCRIPTED[kind])
    vars(engine).update(changes)
    url = engine.url + (engine.options if options is None else options)
    box = (await cluster.own_box(engines=[url])).box
    await cluster.serving(1, engine.models[0])
    return engine, box


@pytest.mark.parametrize(
    ("kind", "options", "field", "ctx"),
    [
        ("mlx", "?model=org/m&ctx=8192", "max_tokens", 8192),
        ("mlx", "?model=org/m", "max_tokens", 32768),
        ("nexa", "?model=m&ctx=8192", "max_completion_tokens", 8192),
    ],
)
async def test_an_engine_with_a_limit_of_its_own_is_given_the_rest_of_the_context(
    cluster, kind, options, field, ctx
):
    engine, _ = await attached(cluster, kind, options)
    await cluster.ask.chat("word " * 100, max_tokens=-1)
    await cluster.ask.chat("word", max_tokens=20)
    unlimited, limited = (body[field] for body in engine.requests)
    assert ctx - 200 < unlimited < ctx
    assert limited == 20


async def test_other_engines_get_no_limit_for_the_rest_of_the_context(cluster):
    engine, _ = await attached(cluster, "vllm")
    await cluster.ask.chat("word", max_tokens=-1)
    assert "max_tokens" not in engine.requests[0]


async def test_mlx_refuses_by_name_what_it_would_ignore(cluster):
    engine, box = await attached(cluster, "mlx")
    for field, value in [
        ("response_format", {"type": "json_object"}),
        ("response_format", SCHEMA),
        ("tool_choice", "required"),
        ("tool_choice", DOOR),
    ]:
        with pytest.raises(BadRequestError, match=f"MLX cannot .*`{field}`") as refusal:
            await cluster.ask.chat("x", tools=TOOLS, **{field: value})
        assert refusal.value.param == field
    assert (engine.requests, box.cards[0].failures) == ([], 0)

    await cluster.ask.chat("x", tools=TOOLS, tool_choice="auto", response_format={"type": "text"})
    await cluster.ask.chat("x", tools=TOOLS, tool_choice="none")
    assert [body.get("tools") for body in engine.requests] == [TOOLS, None]


async def test_lm_studio_gets_json_mode_as_a_schema(cluster):
    engine, _ = await attached(cluster, "lmstudio")
    for form in ({"type": "json_object"}, SCHEMA, {"type": "text"}):
        await cluster.ask.chat("[]", response_format=form)
    await cluster.ask.chat("{}", response_format={"type": "json_object"}, tools=TOOLS)
    json_mode, schema, text, *with_tools = (body.get("response_format") for body in engine.requests)
    assert (json_mode["type"], json_mode["json_schema"]["schema"]) == (
        "json_schema",
        {"type": "object"},
    )
    assert (schema, text, with_tools) == (SCHEMA, None, [None, json_mode])


async def test_lm_studio_gets_a_named_tool_as_the_only_one(cluster):
    engine, _ = await attached(cluster, "lmstudio")
    engine.scripts["x"] = call(0, "door") + ending("tool_calls")
    await cluster.ask.chat("x", tools=TOOLS, tool_choice=DOOR)
    assert (engine.requests[0]["tools"], engine.requests[0]["tool_choice"]) == ([DOOR], "required")
    with pytest.raises(BadRequestError, match="'door', which is not among the `tools`"):
        await cluster.ask.chat("x", tools=TOOLS[:1], tool_choice=DOOR)


@pytest.mark.parametrize(
    ("kind", "changes", "continues"),
    [
        ("vllm", {"models": ["openai/gpt-oss-20b"]}, []),
        ("vllm", {"harmony": True}, []),
        ("sglang", {"model_type": "gpt_oss"}, []),
        ("sglang", {}, ["text"]),
    ],
)
async def test_gpt_oss_continues_no_answer_under_any_name(cluster, kind, changes, continues):
    _, box = await attached(cluster, kind, **changes)
    assert box.report().models[0].continues == continues


async def ollama_and_a_spare(cluster, error):
    """Returns a scripted Ollama that gets the next request, and fails it with this error."""
    await cluster.start(boxes=0)
    ollama = await cluster.engine(ScriptedOllama)
    ollama.error = error
    await cluster.own_box("first", engines=[ollama.url])
    await cluster.serving(1)
    await cluster.box("spare")
    await cluster.serving(2)
    return ollama


@pytest.mark.parametrize(
    "error",
    [
        (500, "llama-server process has terminated: exit status 1: cudaMalloc failed"),
        (200, "llama-server process has terminated: signal: killed"),
        (500, "llama-server process no longer running: exit status 2"),
        (500, "llama runner process no longer running: -1"),
        (500, "timed out waiting for llama-server to start - "),
    ],
)
async def test_a_request_goes_elsewhere_when_ollamas_server_has_ended(cluster, error):
    ollama = await ollama_and_a_spare(cluster, error)
    result = await cluster.ask.chat("It is Paris")
    assert (result.content, result.node, result.attempts) == ("It is Paris", "spare", 2)
    assert len(ollama.requests) == 1


async def test_any_other_error_of_ollama_is_passed_on(cluster):
    await ollama_and_a_spare(cluster, (500, "invalid JSON schema in format"))
    with pytest.raises(ModelError, match="invalid JSON schema"):
        await cluster.ask.chat("x")


def test_both_default_ports_of_llama_server_are_among_the_usual_ones():
    assert {8080, 9931} <= set(usual_ports())


def stand_in_ports(monkeypatch, old, new):
    kind = replace(ENGINE_KINDS["llamacpp"], port=old, other_ports=(new,))
    monkeypatch.setitem(ENGINE_KINDS, "llamacpp", kind)


@pytest.mark.parametrize(
    ("on_old", "on_new", "found"),
    [("llama", "llama", "old"), (None, "llama", "new"), ("mlx", "llama", "new")],
)
async def test_the_kind_alone_finds_llama_server_on_either_port(
    cluster, monkeypatch, on_old, on_new, found
):
    async def port_of(kind, model):
        if kind is None:
            return free_port()
        engine = cluster.engine(SCRIPTED[kind]) if kind == "mlx" else cluster.engine(models=[model])
        return (await engine).port

    await cluster.start(boxes=0)
    stand_in_ports(monkeypatch, await port_of(on_old, "old"), await port_of(on_new, "new"))
    await cluster.own_box(engines=["llamacpp"])
    await cluster.serving(1, found)
    assert (await cluster.ask.chat("It is Paris")).model == found


async def test_a_llama_server_that_starts_later_is_found_on_the_new_port(cluster, monkeypatch):
    await cluster.start(boxes=0)
    engine = await cluster.engine(ctx=CTX)
    await engine.stop()
    stand_in_ports(monkeypatch, old := free_port(), engine.port)
    await cluster.own_box(engines=["llamacpp"])
    _, box = await cluster.operator()
    fault = box.status.detail.engines[0].fault
    assert (f":{old} " in fault, f":{engine.port} " in fault) == (True, True)
    await engine.start()
    await cluster.serving(1)
