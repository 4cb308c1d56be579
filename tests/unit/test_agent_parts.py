"""An agent's settings, its ReAct format, and the turns that a client does not see."""

import os
import sys
from pathlib import Path

import pytest

from tokenroom_cli.settings import Settings
from tokenroom_gateway.agents import react
from tokenroom_gateway.agents.agent import Agents
from tokenroom_gateway.agents.hidden_turns import HiddenTurns
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, ChatResult, ToolCall

SERVER = '[agents.a.servers.s]\ncommand = ["x"]\ntools = ["t"]\n'


def load(text):
    home = Path(os.environ["TOKENROOM_HOME"])
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_bytes(text.encode())
    return Settings.load()


def test_an_ordinary_file_is_read():
    text = '\ufeff[agents.jarvis1.5]\nmodel = " m "\n[agents.jarvis1.5.servers.s]\n'
    text += (
        'command = "python \'my lamps.py\'"\ntools = "a, b"\nenv = {PORT = 80, KEY = "s3cret"}\n'
    )
    settings = load(text.replace("\n", "\r\n"))
    agent = settings.agents["jarvis1.5"]
    server = agent.servers["s"]
    assert (agent.model, server.command, server.tools) == ("m", ["python", "my lamps.py"], [*"ab"])
    assert server.env["PORT"] == "80"
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[agent.a]\nmodel = "m"', "[agents.NAME]"),
        ('[agents.a.servers]\ncommand = ["x"]', "[agents.NAME.servers.lamps]"),
        ('agents = "house"', "a table for each agent"),
        ('[agents.a]\nkind = "smart"', "kind of 'a' should be 'simple', 'orchestrator' or 'react'"),
        ("[agents.a]\nmax_turns = 0", "max_turns of 'a' should be greater than 0"),
        ("[agents.a]\nmax_turn = 3", "did you mean max_turns"),
        (SERVER.replace("servers", "server"), "did you mean servers"),
        (SERVER.replace(".s]", '."s 1"]'), "only letters, digits"),
        ('[agents.a.servers.s]\ncommand = ["x"]', "servers.s of 'a' needs the tools"),
        ('[agents.a.servers.s]\ntools = ["t"]', "either a `command` or a `url`"),
        (SERVER + 'url = "http://h/mcp"', "either a `command` or a `url`"),
        (SERVER + 'headers = {a = "b"}', "no `headers`"),
        ('[agents.a.servers.s]\nurl = "h:9000"', "should look like http://"),
        ('[agents.a]\nkind = "simple"\n' + SERVER, "calls no tools"),
        ('[agents.a]\nmodel = "b"\n[agents.b]\nmodel = "m"', "is the agent 'b'"),
        ('aliases = ["a=m"]\n' + SERVER, "also an alias"),
        ('fallbacks = ["m=a"]\n' + SERVER, "among the fallbacks"),
        ('agent = "b"\n' + SERVER, "should be one of a"),
        (SERVER + '[agents.a.servers.u]\nurl = "http://h"\ntools = ["t", "s_t"]', "two tools"),
    ],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(SetupError, match=r"config\.toml") as raised:
        load(text)
    assert words in raised.value.message


def test_only_servers_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "tokenroom_gateway.agents.servers.mcp_server", raising=False)
    settings = load('[agents.a]\nsystem = "Hi"')
    assert list(Agents(settings.agents, None, settings.limits).by_name) == ["a"]
    with pytest.raises(SetupError, match=r"pip install '\.\[agents\]'"):
        Agents(load(SERVER).agents, None, settings.limits)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("written", "answer", "called"),
    [
        ("Thought: easy\nFinal Answer: Yes.\nAction: t", "Yes.\nAction: t", None),
        ("**Final Answer:**\n\n*Yes*", "*Yes*", None),
        ("Just text.", "Just text.", None),
        ("x" * 70 + " Action: t", "x" * 70 + " Action: t", None),
        ("Final Answer:", "", None),
        ("Action: t\nAction: u\nAction Input: {}", "", "(missing)"),
        ('Action: t\nAction Input: {"a": 1}, "b": 2}', "", '{"a": 1}, "b": 2}'),
        ('Action: t\nAction Input: {"a": "}"}\nFinal Answer: made up', "", '{"a": "}"}'),
        ("**Action:** `t`\r\n**Action Input:**\n```json\n{}\n```", "", "{}"),
        ('Action: t\nAction Input: {"a": ', "", '{"a":'),
    ],
)
async def test_react_streams_just_the_answer_however_it_is_cut(written, answer, called, size):
    async def model(_, on_delta):
        for start in range(0, len(written), size):
            on_delta(Delta(written[start : start + size]))
        return ChatResult(content=written, finish_reason="stop")

    messages, tools = [{"role": "user", "content": "?"}], [{"function": {"name": "t"}}]
    deltas = []
    result = await react.ask_in_text(
        model, ChatRequest(messages=messages, tools=tools), deltas.append
    )
    assert "".join(delta.content for delta in deltas) == result.content == answer
    calls = [(call.function.name, call.function.arguments) for call in result.tool_calls]
    assert calls == ([("t", called)] if called else [])


def test_hidden_turns_return_only_to_their_conversation_and_are_bounded():
    def history(question, call_id):
        calls = [ToolCall(id=call_id, function={"name": "t"})]
        return [
            ChatMessage(role="user", content=question),
            ChatMessage(role="assistant", tool_calls=calls),
        ]

    def remember(question, call_id):
        asked, turn = history(question, call_id)
        store.remember("me", [asked], turn.tool_calls, [ChatMessage(role="tool", content=call_id)])

    def restored(asker, question, call_id):
        return [turn.content for turn in store.restore(asker, history(question, call_id))[1:-1]]

    store = HiddenTurns(2000)
    remember("a", "1")
    remember("a", "2")
    assert [restored("me", "a", call_id) for call_id in ("1", "2", "")] == [["1"], ["2"], ["2"]]
    assert restored("you", "a", "1") == restored("me", "b", "1") == []
    for number in range(9):
        remember(str(number), "3")
    assert restored("me", "a", "1") == []


def test_conversations_without_call_ids_are_told_apart_by_their_system_prompts():
    store, calls = HiddenTurns(10_000), [ToolCall(id="1", function={"name": "t"})]
    replayed = [ToolCall(function={"name": "t", "arguments": "{ }"})]
    for room in ("hall", "den"):
        asked = [ChatMessage(role="system", content=room)]
        store.remember("me", asked, calls, [ChatMessage(role="tool", content=f"{room} is lit")])
    asked = [
        ChatMessage(role="system", content="hall"),
        ChatMessage(role="assistant", tool_calls=replayed),
    ]
    assert store.restore("me", asked)[1].content == "hall is lit"
