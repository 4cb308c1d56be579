"""An agent on the real llama-server, with MCP's reference time server."""

import json
import sys

import pytest

from tests.support.dialects import events_of
from tests.support.peers import user

EXAMPLES = {"Rome": "Europe/Rome", "Oslo": "Europe/Oslo", "Lima": "America/Lima"}
TIME = {"command": [sys.executable, "-m", "mcp_server_time"], "tools": ["get_current_time"]}


@pytest.mark.slow
@pytest.mark.parametrize("tool_server", [2048], indirect=True)
@pytest.mark.parametrize("kind", ["orchestrator", "react"])
async def test_the_small_model_asks_the_time_server_and_answers(cluster, tool_server, kind):
    await cluster.start(boxes=0)
    await cluster.box("b", engine=tool_server)
    agent = {"model": "m", "kind": kind, "temperature": 0, "servers": {"time": TIME}}
    http = await cluster.gateway(agents={"clock": agent | {"max_tokens": 60}})
    await cluster.serving(1)
    messages = []
    for city, zone in EXAMPLES.items():  # so small a model calls a tool only after examples
        function = {"name": "get_current_time", "arguments": json.dumps({"timezone": zone})}
        result = json.dumps({"timezone": zone, "day_of_week": "Monday"})
        messages += [
            *user(f"Day in {city}?"),
            {"role": "assistant", "tool_calls": [{"id": city, "function": function}]},
            {"role": "tool", "tool_call_id": city, "content": result},
            {"role": "assistant", "content": f"It is Monday in {zone}."},
        ]
    body = {"model": "clock", "messages": messages + user("Day in Paris?")}
    response = await http.post("/console/chat", json=body)
    assert response.status == 200, await response.text()
    lines = [line async for line in events_of(response)]
    started, ended = [line["step"] for line in lines if "step" in line]
    assert json.loads(started["arguments"])["timezone"] == "Europe/Paris"
    assert json.loads(ended["output"])["timezone"] == "Europe/Paris"
    assert "Paris" in "".join(line.get("content", "") for line in lines)
    assert lines[-1]["done"]["finish_reason"] == "stop"
