"""An agent `house` with a scripted MCP server, and a scripted model that follows a plan."""

import json
import sys
from pathlib import Path

import psutil

from tests.support.commands import is_alive
from tests.support.dialects import CHAT, events_of
from tests.support.engine import ScriptedEngine, chunk, ending

ALLOWED = ["lamp_on", "lamp_off", "fail", "flood", "picture", "garble", "environment", "ignore"]
ALLOWED += ["wait", "hang", "die", "flood_for_ever", "chatter"]


class Lamps:
    """What lamp_server.py has noted."""

    def __init__(self, folder, name="lamps"):
        self.notes = folder / f"{name}.notes"
        self.notes.touch()
        script = Path(__file__).with_name("lamp_server.py")
        self.command = [sys.executable, "-S", str(script), str(self.notes)]

    def config(self, tools=ALLOWED, **fields):
        return {"command": self.command, "tools": tools, **fields}

    def noted(self, field):
        lines = self.notes.read_text().split("\n")[:-1]
        return [note[field] for note in map(json.loads, lines) if field in note]

    @property
    def calls(self):
        return self.noted("tool")

    def living(self):
        def lives(pid):
            try:
                return is_alive(psutil.Process(pid))
            except psutil.NoSuchProcess:
                return False

        return list(filter(lives, self.noted("pid")))


class PlannedEngine(ScriptedEngine):
    """Answers a chat with the entry of `plan` for the number of turns that it has had."""

    plan = ()

    async def respond(self, request, body, prompt, echo):
        if self.plan and "messages" in body and prompt != "Hi":
            turns = sum(message["role"] == "assistant" for message in body["messages"][:-1])
            self.scripts[prompt] = self.plan[min(turns, len(self.plan) - 1)]
        return await super().respond(request, body, prompt, echo)

    def results(self):
        """The tools' results in the latest request."""
        return [m["content"] for m in self.requests[-1]["messages"] if m["role"] == "tool"]

    def offered(self):
        return [tool["function"]["name"] for tool in self.requests[-1].get("tools", ())]


def say(text, *calls, finish="stop"):
    """A turn that writes its text letter by letter, and then makes its calls."""
    return b"".join([*(chunk(content=letter) for letter in text), *calls, ending(finish)])


def house(servers, **fields):
    return {"house": {"model": "m", "system": "You run the house.", "servers": servers} | fields}


async def start(cluster, plan, agents, boxes=1, settings=None, **engine_options):
    """A gateway with agents, before boxes that follow a plan. Gives the first box's engine too."""
    await cluster.start(boxes=0)
    for number in range(boxes):
        engine = await cluster.engine(PlannedEngine, **engine_options)
        engine.plan = plan
        cluster.boxes.append(await cluster.box(f"b{number}", engine))
        await cluster.serving(number + 1)
    return await cluster.gateway(agents=agents, **settings or {}), cluster.boxes[0].engine


def post(http, text="Light!", dialect=CHAT, key=None, **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = dialect.body(text, **{"model": "house"} | fields)
    return http.post(dialect.path, json=body, headers=headers)


async def ask(http, text="Light!", *, stream=False, **fields):
    """The text of a chat completion that succeeds."""
    async with post(http, text, stream=stream, **fields) as response:
        assert response.status == 200, await response.text()
        if not stream:
            return (await response.json())["choices"][0]["message"]["content"]
        events = [event async for event in events_of(response)]
    assert events[-1]["choices"][0]["finish_reason"], events[-1]
    return CHAT.text_in(events)
