"""A gateway with an agent, as a process: its log, and the processes that it leaves."""

import asyncio
import json
import signal

import pytest

from tests.support.agents import Lamps, PlannedEngine, ask, house, say
from tests.support.dialects import call
from tests.support.waiting import until


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
async def test_no_text_is_logged_and_no_process_is_left(cluster, commands, tmp_path, stop_signal):
    lamps, broken = Lamps(tmp_path), Lamps(tmp_path, "broken")
    broken.notes.with_suffix(".broken").touch()
    engine = await cluster.engine(PlannedEngine)
    tools = [call(0, "chatter", room="PRIVATE"), call(0, "die"), call(0, "hang")]
    engine.plan = [say("", tool) for tool in tools]
    servers = {"lamps": lamps.config(), "bad": broken.config(["x"], env={"LAMP_KEY": "PRIVATE"})}
    commands.environment |= {"TOKENROOM_AGENTS": json.dumps(house(servers))}
    ports = ("--port", 0, "--relay-port", 0, "--box-port", 0)
    up = commands.start(
        "up", *ports, "--engine", engine.url, "--agent", "house", TOKENROOM_LOG_LEVEL="debug"
    )
    await up.says("tokenroom is ready")
    refused = await asyncio.to_thread(commands.run, "chat", "-m", "house", "Hi")
    assert "runs in the gateway" in refused.stderr

    asking = asyncio.create_task(ask(await cluster.http(await up.url("gateway")), model="m"))
    await until(lambda: "hang" in lamps.calls and len(lamps.living()) == 2)
    up.popen.send_signal(stop_signal)
    await up.ends()
    await asyncio.gather(asking, return_exceptions=True)
    await until(lambda: not lamps.living())
    for words in ("tool_called", "exited with status 3", "No bulb for ..."):
        assert words in up.output
    assert "PRIVATE" not in up.output
