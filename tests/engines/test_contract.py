"""One contract for every engine. Three run for real; the rest are scripted from their docs."""

import asyncio
import json
from dataclasses import dataclass

import pytest

from tests.support.cluster import run_on
from tests.support.kinds import CTX, SCRIPTED, TOO_LONG
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import ContextExceededError, Limits, ModelNotLoadedError, SetupError
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.engines import detect
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_cli.roles.box import BoxRole
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol.frames import Role
from tokenroom_protocol.jobs import Continuation, Dispatch, JobInfo
from tokenroom_protocol.work.chat import ChatRequest

REAL = {"llama_server": "m", "router": "theirs", "ollama": "theirs:latest"}


@dataclass
class Subject:
    server: object
    kind: str
    model: str
    ctx: int
    options: str = ""
    question: str = "What is the capital of France?"
    endless: dict = None


@pytest.fixture(params=[*REAL, *SCRIPTED])
def real_or_none(request):
    return request.param, request.getfixturevalue(request.param) if request.param in REAL else None


@pytest.fixture
async def subject(real_or_none, cluster, monkeypatch):
    name, server = real_or_none
    if server is not None:
        schema = {"type": "array", "items": {"type": "integer"}, "minItems": 150}
        endless = {"messages": "Count.", "max_tokens": 400}
        endless["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        kind = "ollama" if name == "ollama" else "llamacpp"
        return Subject(server, kind, REAL[name], CTX, endless=endless)
    monkeypatch.setenv("HOSTED_KEY", "hosted key")
    server = await cluster.engine(SCRIPTED[name])
    server.is_generating = lambda _: server.running
    endless = {"messages": "one PAUSE"}
    return Subject(
        server, name, server.models[0], server.ctx, server.options, "It is Paris", endless
    )


async def test_list_context_chat_stream_cancel_and_overflow(cluster, subject):
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[subject.server.url + subject.options])
    await cluster.serving(1, subject.model)
    (listed,) = await cluster.ask.models()
    assert (listed.ctx, listed.cards[0].gpu) == (subject.ctx, subject.kind)

    result = await cluster.ask.chat(subject.question, temperature=0, max_tokens=9)
    assert "Paris" in result.content
    assert result.finish_reason in ("stop", "length")
    assert result.usage.prompt_tokens > 0 < result.usage.completion_tokens

    async with cluster.ask.stream(subject.question, temperature=0, max_tokens=9) as stream:
        pieces = [delta.content async for delta in stream]
    assert len(pieces) > 2
    assert "Paris" in "".join(pieces)

    async def generating():
        return await asyncio.to_thread(subject.server.is_generating, subject.model)

    async def stopped():
        return not await generating()

    async with cluster.ask.stream(**subject.endless) as stream:
        await anext(stream)
        await until(generating)
    await until(stopped, 5)  # the whole answer would take longer

    with pytest.raises(ContextExceededError) as overflow:
        await cluster.ask.chat(TOO_LONG)
    assert overflow.value.prompt_tokens > overflow.value.ctx == subject.ctx
    assert not getattr(subject.server, "loaded_for_chat", None)


def test_every_kind_is_under_contract():
    assert set(ENGINE_KINDS) == {"llamacpp", "ollama", "whispercpp", *SCRIPTED}


@pytest.mark.parametrize("kind", ["lmstudio", "lemonade", "exo"])
async def test_a_model_that_has_just_gone_is_not_loaded_again_for_a_client(cluster, kind):
    await cluster.relay()
    cluster.limit(heartbeat_s=30, box_silence_s=60)  # so that the box has not noticed
    server = await cluster.engine(SCRIPTED[kind])
    box = (await cluster.own_box(engines=[server.url])).box
    await until(lambda: box.cards and box.cards[0].warm)
    server.models.clear()
    with pytest.raises(ModelNotLoadedError):
        await run_on(box, ChatRequest(messages=[{"role": "user", "content": "x"}]))
    assert server.loaded_for_chat == []


@pytest.mark.parametrize(
    ("kind", "options"), [("mlx", ""), ("nexa", ""), ("openai", "?kind=openai")]
)
async def test_where_listing_is_not_loading_the_operator_must_name_the_models(
    cluster, kind, options
):
    await cluster.relay()
    server = await cluster.engine(SCRIPTED[kind])
    settings = cluster.settings(engines=[server.url + options])
    with pytest.raises(ExceptionGroup) as caught:
        await BoxRole(settings).run(WebSocketLink(settings, Role.BOXES))
    assert caught.group_contains(SetupError, match=r"\?model=NAME")
    assert server.headers == []


async def test_engines_are_found_by_what_they_answer_and_never_used(cluster, monkeypatch):
    servers = {kind: await cluster.engine(SCRIPTED[kind]) for kind in SCRIPTED}
    ports = [free_port(), *(server.port for server in servers.values())]
    monkeypatch.setattr(detect, "usual_ports", lambda: ports)
    found = await detect.find_local_engines(Limits())
    del servers["openai"]
    assert {kind.key: url for kind, url in found} == {k: s.url for k, s in servers.items()}
    assert not any(server.headers for server in servers.values())


async def test_a_bare_box_prints_the_line_for_each_engine_and_shares_none(
    cluster, monkeypatch, capsys
):
    await cluster.relay()
    server = await cluster.engine(SCRIPTED["vllm"])
    monkeypatch.setattr(detect, "usual_ports", lambda: [server.port])
    box, printed = (await cluster.own_box()).box, []
    await until(
        lambda: printed.append(capsys.readouterr().err) or "no model yet" in "".join(printed)
    )
    assert f"Found vLLM. To share it with the room: tokenroom box --engine {server.url}" in "".join(
        printed
    )
    assert box.cards == []


def test_an_engine_may_be_named_by_its_kind():
    spec = EngineSpec.parse("ollama?capacity=2")
    assert (spec.url, spec.kind, spec.capacity) == ("http://127.0.0.1:11434", "ollama", 2)
    assert spec.address == EngineSpec.parse("localhost:11434/v1/").address
    for text in ("olama", "ollama?size=1", "ollama?ctx=big", "http://u:key@h", "h:1?key_env=UNSET"):
        with pytest.raises(SetupError, match="--engine"):
            EngineSpec.parse(text)


@pytest.mark.parametrize(("name", "kinds"), [("vllm", ["text"]), ("lmstudio", [])])
async def test_only_engines_that_are_known_to_are_asked_to_continue(cluster, name, kinds):
    await cluster.start(boxes=0)
    server = await cluster.engine(SCRIPTED[name])
    box = (await cluster.own_box(engines=[server.url])).box
    await cluster.serving(1)
    assert box.report().models[0].continues == kinds
    await cluster.ask.chat(
        [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "a"}]
    )
    assert server.requests[0].get("continue_final_message") is (True if kinds else None)


async def test_the_real_llama_server_continues_half_a_json_object(cluster, llama_server):
    await cluster.start(boxes=0)
    box = (await cluster.own_box(engines=[llama_server.url])).box
    await cluster.serving(1)
    assert box.report().models[0].continues == ["json", "text"]
    fields = {"city": {"enum": ["Paris"]}, "big": {"type": "boolean"}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "object", **schema}}}
    request = ChatRequest(messages=[{"role": "user", "content": "x"}], response_format=form)
    begun = Continuation(content='{"city": "Par')
    job = JobInfo(
        request_id="r",
        attempt=2,
        deadline_ms=60_000,
        chunk_deadline_ms=60_000,
        first_seq=5,
        continues=begun,
    )
    result = await run_on(box, request, Dispatch(job=job))
    assert json.loads(result.content).keys() == fields.keys()
