"""A gateway with an agent, as a process: its log, and the processes that it leaves."""

import asyncio
import json
import signal

import psutil
import pytest

from tests.support.agents import Lamps, PlannedEngine, ask, house, say
from tests.support.dialects import call
from tests.support.waiting import PATIENCE_S, until

FREE_PORTS = ("--port", 0, "--relay-port", 0, "--box-port", 0)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
async def test_no_text_is_logged_and_no_process_is_left(cluster, commands, tmp_path, stop_signal):
    lamps, broken = Lamps(tmp_path), Lamps(tmp_path, "broken")
    broken.notes.with_suffix(".broken").touch()
    engine = await cluster.engine(PlannedEngine)
    tools = [call(0, "chatter", room="PRIVATE"), call(0, "die"), call(0, "hang")]
    engine.plan = [say("", tool) for tool in tools]
    servers = {"lamps": lamps.config(), "bad": broken.config(["x"], env={"LAMP_KEY": "PRIVATE"})}
    commands.environment |= {"TOKENROOM_AGENTS": json.dumps(house(servers))}
    up = commands.start(
        "up", *FREE_PORTS, "--engine", engine.url, "--agent", "house", TOKENROOM_LOG_LEVEL="debug"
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


async def test_a_planned_stop_lets_a_run_finish(cluster, commands, tmp_path):
    lamps, engine = Lamps(tmp_path), await cluster.engine(PlannedEngine)
    engine.plan = [say("", call(0, "wait")), say("Done.")]
    agents = json.dumps(house({"lamps": lamps.config()}))
    up = commands.start("up", *FREE_PORTS, "--engine", engine.url, TOKENROOM_AGENTS=agents)
    await up.says("tokenroom is ready")
    asking = asyncio.create_task(ask(await cluster.http(url := await up.url("gateway"))))
    await until(lambda: lamps.calls)
    up.popen.terminate()
    port = int(url.rpartition(":")[2])
    sockets = psutil.Process(up.popen.pid).net_connections
    await until(lambda: all(s.laddr.port != port or s.status != "LISTEN" for s in sockets()))
    lamps.notes.with_suffix(".go").touch()
    assert await asyncio.wait_for(asking, PATIENCE_S) == "Done."
    assert await up.ends() == 0
