"""Machines that run the release work in a room that has members and a forwarder."""

import asyncio
import shutil

import pytest

from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow


async def test_released_roles_work_with_members_tokens(old, new, commands, start_engine, tmp_path):
    server = new.start(
        "forward", "--host", "127.0.0.1", "--port", free_port(), TOKENROOM_HOME=tmp_path / "server"
    )
    hub = new.start("relay", TOKENROOM_VIA=(await server.says(r"(tokenroom-via1:\S+)\n"))[1])
    await hub.says("forwarder_attached")

    async def join(name, *flags):
        line, home = await new.run("invite", name, *flags), tmp_path / name
        refused = await asyncio.to_thread(
            commands.run, "join", program=[old.python.with_name("tokenroom")], stdin=line
        )
        assert "Upgrade tokenroom" in refused.stderr
        await new.run("join", stdin=line, TOKENROOM_HOME=tmp_path / "scratch")
        home.mkdir()
        shutil.copy(tmp_path / "scratch" / "joined.toml", home)
        return {"TOKENROOM_HOME": home}

    engine = await start_engine()
    bridge = old.start("bridge", **await join("bridge", "--bridge"))
    box = old.start("box", "--engine", engine.url, "--node", "old", **await join("box"))
    asker = await join("asker", "--ask-only")
    await asyncio.gather(bridge.says("box_online"), box.says("card_ready"))
    await new.run("revoke", "--shared-token")

    async def is_listed():
        return "old" in await old.run("models", **asker)

    await until(is_listed)
    for version, home in ((old, asker), (new, asker), (new, {})):
        assert (await version.run("chat", "one two", **home)).strip() == "one two"
    await new.run("drain", "old")
    await new.run("revoke", "box")
    await box.says("refused the token")
    assert "frame_refused" not in hub.output
