"""Roles of the release and of this checkout share a room, as they do during an upgrade."""

import asyncio
import contextlib
import json
import math
import re

import anthropic
import openai
import psutil
import pytest

from tests.support import loopback_lan, sleeping_machine, versions
from tests.support.engine import ScriptedEngine, chunk, ending, text_of, vector_of
from tests.support.gguf import write_gguf
from tests.support.peers import user
from tests.support.ports import free_port, free_ports
from tests.support.waiting import until
from tokenroom import AsyncClient, UnreachableError

pytestmark = pytest.mark.slow

# A gateway and a Python client never talk to each other, so one room tests both.
ROLES = ("relay", "bridge", "callers", "dying_box", "surviving_box")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ARGUMENTS = '{"a": 1, "b": 2}'
TEXT = "five words to be embedded"


def story(name):
    """Return a prompt, which an engine echoes with a pause in the middle."""
    words = [f"{name}{number}" for number in range(20)]
    return " ".join([*words[:8], "PAUSE", *words[8:]])


def answer_to(prompt):
    return prompt.replace(" PAUSE", "")


class Engine(ScriptedEngine):
    """Echoes, or calls a tool if it is offered one.

    A box holds a call back until it is whole, and a new one sends progress frames meanwhile.
    """

    def __init__(self):
        super().__init__(continues=("content",))

    async def echo(self, body, response):
        if not body.get("tools"):
            return await super().echo(body, response)
        if text_of(body).startswith("PAUSE"):
            await self.pause()
        call = {"index": 0, "id": "call", "function": {"name": "add", "arguments": ARGUMENTS[:5]}}
        await response.write(chunk(tool_calls=[call]))
        await self.pause()
        rest = {"index": 0, "function": {"arguments": ARGUMENTS[5:]}}
        return await response.write(chunk(tool_calls=[rest]) + ending("tool_calls"))


class PythonCaller:
    """A program that streams answers with one version's Python client."""

    def __init__(self, version, name):
        self.stories = [story(f"{name}-{letter}") for letter in "abcd"]
        self.calls = [f"PAUSE before {name}'s call", f"within {name}'s call"]
        self.stream_count = len(self.stories) + len(self.calls)
        tools = dict.fromkeys(self.stories) | dict.fromkeys(self.calls, TOOLS)
        self._process = version.start_program("stream_answers.py", TEXT, json.dumps(tools))

    def has_first_words(self):
        assert self._process.popen.poll() is None, self._process.output
        return all(map(self._streamed, self.stories))

    async def check_answers(self):
        """Check every answer, and return how many of them took a second attempt."""
        assert await self._process.ends() == 0, self._process.output
        *events, last = self._events()
        results = {event["prompt"]: event for event in events if "content" in event}
        for prompt in self.stories:
            assert self._streamed(prompt) == results[prompt]["content"] == answer_to(prompt)
        for prompt in self.calls:
            assert (self._streamed(prompt), results[prompt]["calls"]) == ("", [["add", ARGUMENTS]])
        assert last == {"vectors": [unit_vector(TEXT)], "tokens": 5}
        return sum(result["attempts"] - 1 for result in results.values())

    def _events(self):
        *whole_lines, _ = self._process.output.split("\n")
        return [json.loads(line) for line in whole_lines if line.startswith("{")]

    def _streamed(self, prompt):
        return "".join(e.get("delta", "") for e in self._events() if e.get("prompt") == prompt)


class HttpCaller:
    """Streams answers from a gateway, with the SDKs of OpenAI and Anthropic."""

    stream_count = 4

    def __init__(self, url):
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="any", max_retries=0)
        self._streamed = {}
        self._answers = asyncio.gather(
            self._stream_openai(story("openai")),
            self._stream_anthropic(story("anthropic")),
            self._stream_call("PAUSE before the gateway's call"),
            self._stream_call("within the gateway's call"),
        )

    def has_first_words(self):
        assert not self._answers.done(), self._answers.result()
        return len(self._streamed) == 2

    async def check_answers(self):
        async with self._openai, self._anthropic:
            await self._answers
            assert self._streamed == {prompt: answer_to(prompt) for prompt in self._streamed}
            embedded = await self._openai.embeddings.create(model="e", input=TEXT)
            assert [item.embedding for item in embedded.data] == [unit_vector(TEXT)]
            counted = await self._anthropic.messages.count_tokens(model="m", messages=user(TEXT))
            assert counted.input_tokens == 5

    async def _stream_openai(self, prompt):
        create = self._openai.chat.completions.create
        async for event in await create(model="m", messages=user(prompt), stream=True):
            if text := event.choices[0].delta.content:
                self._streamed[prompt] = self._streamed.get(prompt, "") + text

    async def _stream_anthropic(self, prompt):
        request = {"model": "m", "messages": user(prompt), "max_tokens": 100}
        async with self._anthropic.messages.stream(**request) as stream:
            async for text in stream.text_stream:
                self._streamed[prompt] = self._streamed.get(prompt, "") + text

    async def _stream_call(self, prompt):
        create = self._openai.chat.completions.create
        stream = await create(model="m", messages=user(prompt), tools=TOOLS, stream=True)
        deltas = [event.choices[0].delta async for event in stream]
        pieces = [call.function.arguments for delta in deltas for call in delta.tool_calls or ()]
        assert "".join(pieces) == ARGUMENTS


def unit_vector(text):
    vector = vector_of(text)
    return pytest.approx([number / math.hypot(*vector) for number in vector])


@pytest.fixture(autouse=True)
def room(commands):
    """Give every process the address and the token of a relay that the test then starts."""
    port = free_port()
    commands.environment |= {"TOKENROOM_RELAY_PORT": port, "RVS_TOKEN": "a token"}
    commands.environment["RVS_URL"] = f"ws://127.0.0.1:{port}"


@pytest.fixture
def start_box(start_engine):
    async def start(version, node):
        """Return a box that has the chat model `m` and the embedding model `e`, and m's engine."""
        engine = await start_engine(Engine)
        embedder = await start_engine(models=["e"], embedding=True)
        engines = ("--engine", engine.url, "--engine", embedder.url)
        return version.start("box", "--node", node, *engines), engine

    return start


async def until_two_boxes_serve(commands):
    async def both_serve():
        with contextlib.suppress(UnreachableError):
            return {m.model: m.available for m in await client.models()} == {"m": 2, "e": 2}

    url, token = commands.environment["RVS_URL"], commands.environment["RVS_TOKEN"]
    async with AsyncClient(url, token) as client:
        await until(both_serve)


async def until_all_pause(callers, engines):
    """Wait until each engine holds some of the streams, and return how many there are in all."""
    total = sum(caller.stream_count for caller in callers)
    await until(lambda: all(caller.has_first_words() for caller in callers))
    await until(lambda: sum(engine.paused for engine in engines) == total)
    assert all(engine.paused for engine in engines)
    return total


async def kill_box_and_finish(box, its_engine, other_engine):
    """Kill a box, and let the other box finish every stream."""
    total = its_engine.paused + other_engine.paused
    stories = {text_of(body) for body in its_engine.requests if not body.get("tools")}
    assert stories
    box.popen.kill()
    await until(lambda: other_engine.paused == total)
    continued = [b for b in other_engine.requests if b["messages"][-1]["role"] == "assistant"]
    assert {text_of(body) for body in continued} == stories
    other_engine.go.set()


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("alone", ["old", "new"])
async def test_one_role_among_the_other_versions_while_a_box_dies(
    commands, old, new, start_box, alone, role
):
    one, others = (old, new) if alone == "old" else (new, old)
    version_of = dict.fromkeys(ROLES, others) | {role: one}
    await version_of["relay"].start("relay").url("relay")
    version_of["bridge"].start("bridge")
    gateway = version_of["callers"].start("gateway")
    dying_box, dying = await start_box(version_of["dying_box"], "dying")
    _, surviving = await start_box(version_of["surviving_box"], "surviving")
    await gateway.says("relay_connected")
    await until_two_boxes_serve(commands)

    python = PythonCaller(version_of["callers"], "python")
    await until_all_pause([python], [dying, surviving])
    pythons_on_dying_box = dying.paused
    http = HttpCaller(await gateway.url("gateway"))
    await until_all_pause([python, http], [dying, surviving])
    await kill_box_and_finish(dying_box, dying, surviving)
    assert await python.check_answers() == pythons_on_dying_box
    await http.check_answers()


@pytest.mark.parametrize("first", ["old", "new"])
async def test_a_bridge_takes_running_streams_over_from_the_other_version(
    commands, old, new, start_box, first
):
    before, after = (old, new) if first == "old" else (new, old)
    await before.start("relay").url("relay")
    active = before.start("bridge")
    gateway = after.start("gateway")
    engines = [(await start_box(old, "old"))[1], (await start_box(new, "new"))[1]]
    await active.says("bridge_active")
    standby = after.start("bridge")
    await standby.says("relay_connected")
    await gateway.says("relay_connected")
    await until_two_boxes_serve(commands)

    pythons = [PythonCaller(old, "old"), PythonCaller(new, "new")]
    http = HttpCaller(await gateway.url("gateway"))
    total = await until_all_pause([*pythons, http], engines)
    assert "bridge_active" not in standby.output
    active.popen.kill()
    await standby.says("bridge_active")
    for engine in engines:
        engine.go.set()
    assert [await python.check_answers() for python in pythons] == [0, 0]
    await http.check_answers()
    assert sum(len(engine.requests) for engine in engines) == total  # none was started again


@pytest.mark.parametrize("operator_is", ["old", "new"])
async def test_an_operator_commands_a_box_of_the_other_version(
    old, new, start_engine, tmp_path, operator_is
):
    operator, other = (old, new) if operator_is == "old" else (new, old)
    write_gguf(tmp_path / "cache" / "models" / "small.gguf")
    await other.start("relay").url("relay")
    other.start("bridge")
    box = other.start("box", "--node", "cellar", "--engine", (await start_engine()).url)
    await box.says("relay_connected")

    async def cards():
        (status,) = json.loads(await operator.run("status", "--json"))["boxes"]
        return {card["model"]: (card["state"], card["ctx"]) for card in status["models"]}

    options = ("--gpu", "cpu1", "--ctx", 512, "--sampling", "temperature=0.25,top_k=7")
    await operator.run("load", "small", "small.gguf", *options)
    launch = json.loads(await operator.run("chat", "--model", "small", "launch"))
    assert (launch["temperature"], launch["top_k"]) == (0.25, 7)
    await operator.run("drain", "cellar")
    assert await cards() == {"m": ("draining", 4096), "small": ("draining", 512)}
    await operator.run("drain", "cellar", "--undo")
    await operator.run("unload", "small")
    assert await cards() == {"m": ("ready", 4096)}


@pytest.mark.parametrize("old_role", ["bridge", "box"])
async def test_the_release_is_never_sent_work_or_an_option_that_it_does_not_know(
    commands, old, new, start_box, old_role
):
    await new.start("relay").url("relay")
    (old if old_role == "bridge" else new).start("bridge")
    engines = [(await start_box(old, "old"))[1], (await start_box(new, "new"))[1]]
    await until_two_boxes_serve(commands)
    url, token = commands.environment["RVS_URL"], commands.environment["RVS_TOKEN"]
    async with AsyncClient(url, token) as client:
        asked = [client.complete("a >", model="m") for _ in range(4)]
        asked += [client.chat("a", model="m", logit_bias={1: 5}) for _ in range(4)]
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
    if old_role == "bridge":
        assert all("bridge is too old" in str(outcome) for outcome in outcomes), outcomes
    else:
        assert {outcome.node for outcome in outcomes} == {"new"}
    assert [len(engine.requests) for engine in engines] == [0, 8 * (old_role == "box")]


async def test_a_released_box_keeps_its_pin_and_a_released_client_loads_on_demand(
    old, new, tmp_path
):
    for number, name in enumerate(["pinned", "wanted"]):
        write_gguf(tmp_path / "cache" / "models" / f"{name}.gguf", block_count=number + 1)
    await old.start("relay").url("relay")
    new.start("bridge")
    boxes = [
        old.start("box", "--node", "old", "--model", "pinned=pinned.gguf"),
        new.start("box", "--node", "new", "--model", "other=pinned.gguf"),
    ]
    for box in boxes:
        await box.says("card_ready")
    await new.run("library", "add", "wanted", "wanted.gguf", "--copies", 2)
    for model in ("wanted", "pinned"):
        assert (await old.run("chat", "--model", model, "Hello")).strip() == "Hello"
    listed = json.loads(await old.run("models", "--json"))["models"]
    assert {m["model"]: [card["node"] for card in m["cards"]] for m in listed} == {
        "other": ["new"],
        "pinned": ["old"],
        "wanted": ["new"],
    }
    assert "wanted" in await old.run("status")


async def test_a_released_bridge_and_gateway_take_a_resting_box_for_away(
    commands, old, new, start_box, http
):
    old.start("relay"), old.start("bridge")
    gateway = await old.start("gateway").url("gateway")
    commands.environment["TOKENROOM_LIMIT_PAUSE_GRACE_S"] = 0.2
    _, pausing = await start_box(new, "pc")
    del commands.environment["TOKENROOM_LIMIT_PAUSE_GRACE_S"]
    await until(lambda: pausing.warm_ups)
    _, staying = await start_box(old, "cellar")
    await until_two_boxes_serve(commands)

    async def ask(prompt, **options):
        body = {"model": "m", "messages": user(prompt), **options}
        async with http.post(f"{gateway}/v1/chat/completions", json=body) as response:
            return response.status, response.headers.get("x-aria-node"), await response.text()

    streams = asyncio.gather(*(ask(story(name), stream=True) for name in "ab"))
    await until(lambda: pausing.paused and staying.paused)
    assert "is paused" in await new.run("pause", "pc")
    staying.go.set()
    for name, (_, _, events) in zip("ab", await streams, strict=True):
        assert re.findall(rf'"content": ?" ?({name}\d+)', events) == answer_to(story(name)).split()
    assert {(await ask("Hello"))[1] for _ in range(4)} == {"cellar"}

    elsewhere = {"TOKENROOM_HOME": commands.folder / "laptop"}
    refused = await asyncio.to_thread(commands.run, "pause", "cellar", **elsewhere)
    assert refused.returncode == 1 and "older tokenroom" in refused.stderr


async def test_a_released_bridge_refuses_at_once_while_the_only_box_sleeps(
    commands, old, start_engine, http
):
    announce_port, wake_port = free_ports(2)
    old.start("relay"), old.start("bridge")
    gateway = await old.start("gateway").url("gateway")
    card = (loopback_lan.card(9).mac, loopback_lan.BROADCAST, wake_port)
    for number, model, flags in ((2, "other", ()), (9, "m", ("--sleep-after", 1))):
        engine = await start_engine(models=[model])
        box = commands.start(
            *("box", "--node", f"box{number}", "--engine", engine.url, *flags),
            program=loopback_lan.command(number, announce_port, wake_port),
            PYTHONPATH=versions.ROOT,
            TOKENROOM_SLEEP_COMMAND=sleeping_machine.command(*card),
        )
    await box.says("box_sleeping")

    async def status_of(model):
        body = {"model": model, "messages": user("Hello")}
        async with http.post(f"{gateway}/v1/chat/completions", json=body) as response:
            return response.status

    await until(lambda: psutil.Process(box.popen.pid).status() == psutil.STATUS_STOPPED)
    assert await status_of("other") == 200
    assert await status_of("m") in (404, 503)
