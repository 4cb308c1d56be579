"""The commands for members and for a forwarder, as a user types them."""

import asyncio
import json
import socket
import textwrap
from urllib.parse import urlsplit

import pytest

from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom_common.invitation_line import InvitationLine


class Machines:
    """Each has a home folder of its own."""

    def __init__(self, commands, folder):
        self._commands, self.folder = commands, folder

    def start(self, machine, *arguments, **variables):
        return self._commands.start(*arguments, TOKENROOM_HOME=self.folder / machine, **variables)

    async def run(self, machine, *arguments, code=0, stdin="", **variables):
        home = {"TOKENROOM_HOME": self.folder / machine}
        done = await asyncio.to_thread(
            self._commands.run, *arguments, stdin=stdin, **home, **variables
        )
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    async def hub(self, **variables):
        hub = self.start("hub", "up", "--no-box", "--port", 0, "--relay-port", 0, **variables)
        await hub.says("tokenroom is ready")
        return hub

    async def checks(self, machine, code):
        checks = json.loads((await self.run(machine, "doctor", "--json", code=code)).stdout)[
            "checks"
        ]
        return {
            c["subject"]: f"{c['result']}: {c['text']}" for c in checks if c["section"] == "room"
        }


@pytest.fixture
def machines(commands, tmp_path):
    return Machines(commands, tmp_path)


@pytest.mark.slow
async def test_a_friend_joins_through_a_forwarder_and_is_revoked(machines):
    forward = ("forward", "--host", "127.0.0.1", "--port", free_port())
    server = machines.start("server", *forward)
    line = (await server.says(r"tokenroom-via1:\S+\n"))[0]
    for bad, reason in [("hello", "not a forwarder's line"), (line[:-9], "cut short")]:
        assert reason in (await machines.run("hub", "via", stdin=bad, code=2)).stderr
    await machines.run("hub", "via", stdin="\ufeff> " + "\r\n> ".join(textwrap.wrap(line, 60)))
    hub = await machines.hub()
    assert "forwarder_attached" in hub.output and line.strip() not in hub.output
    invitation = (await machines.run("hub", "invite", "anna", "--ask-only")).stdout
    assert "Ask with" in (await machines.run("anna", "join", stdin=invitation)).stdout
    assert "used already" in (await machines.run("ben", "join", stdin=invitation, code=1)).stderr
    assert not (machines.folder / "ben" / "joined.toml").exists()
    assert "may only ask" in (await machines.run("anna", "status", code=1)).stderr
    assert "not to be passed on" in (await machines.run("anna", "invite", code=2)).stderr
    assert (await machines.checks("anna", 0))["way in use"].startswith("ok: Far")
    assert (await machines.checks("hub", 0))["far way"].startswith("ok")
    assert {path.name for path in (machines.folder / "server").iterdir()} <= {
        "forwarder.toml",
        "forwarder-cert.pem",
        "forwarder-key.pem",
        "lock",
    }

    server.popen.kill()
    assert "Cannot reach the forwarder" in (await machines.checks("anna", 1))["far way"]
    assert "Cannot reach the forwarder" in (await machines.checks("hub", 1))["forwarder"]
    server = machines.start("server", *forward)
    assert (await server.says(r"tokenroom-via1:\S+\n"))[0] == line
    await server.says("hub_attached")
    (member,) = json.loads((await machines.run("hub", "members", "--json")).stdout)["members"]
    assert (member["name"], member["rights"], member["state"]) == ("anna", "ask-only", "offline")
    await machines.run("hub", "revoke", "anna")
    assert "revoked" in (await machines.run("anna", "models", code=1)).stderr
    hub.popen.kill()
    await server.says("hub_detached")
    assert "passes nothing on to a hub" in (await machines.checks("anna", 1))["far way"]
    assert "no hub is attached" in (await machines.checks("hub", 1))["forwarder"]


async def test_a_join_that_dies_halfway_can_be_repeated(machines):
    await machines.hub()
    line = InvitationLine.parse((await machines.run("hub", "invite", "anna")).stdout)
    relay = urlsplit(line.urls[0])

    async def lose_the_answer(reader, writer):
        """The relay gets the invitation, but `join` never hears that."""
        with socket.create_connection((relay.hostname, relay.port)) as onward:
            onward.sendall(await reader.readuntil(b"\r\n\r\n"))
            assert b" 101 " in await asyncio.to_thread(onward.recv, 4096)
        writer.transport.abort()

    async with await asyncio.start_server(lose_the_answer, "127.0.0.1", 0) as lossy:
        urls = [f"ws://127.0.0.1:{lossy.sockets[0].getsockname()[1]}"]
        detour = line.model_copy(update={"urls": urls}).text
        assert "the same line" in (await machines.run("anna", "join", stdin=detour, code=1)).stderr
    assert not (machines.folder / "anna" / "joined.toml").exists()
    assert "used already" in (await machines.run("ben", "join", stdin=line.text, code=1)).stderr
    await machines.run("anna", "join", stdin=line.text)
    assert "online as client" in (await machines.run("anna", "members")).stdout


@pytest.mark.slow
async def test_ending_the_shared_token_says_who_is_locked_out(machines):
    await machines.hub()
    await machines.run("old", "join", stdin=(await machines.run("hub", "invite")).stdout)
    old = machines.start("old", "box", "--node", "old-box", "--port", 0)
    own = machines.start("hub", "gateway", "--port", 0)
    await asyncio.gather(old.says("relay_connected"), own.says("relay_connected"))

    async def is_listed():
        return "old-box" in (await machines.run("hub", "members")).stdout

    await until(is_listed)
    said = (await machines.run("hub", "revoke", "--shared-token")).stdout
    assert said.index("old-box") < said.index("is ended")
    await old.says("ended this room's shared token")
    await machines.run("hub", "models")
    assert "relay_unreachable" not in own.output
    assert "was ended" in (await machines.run("hub", "invite", code=2)).stderr
    invitation = (await machines.run("hub", "invite", "old")).stdout
    assert "hosts that room" in (await machines.run("hub", "join", stdin=invitation, code=2)).stderr
    await machines.run("old", "join", stdin=invitation)
    await machines.run("old", "models")
    assert "shared token" in (await machines.run("old", "relay", "--port", 0, code=2)).stderr


async def test_the_hub_does_not_join_its_own_room_under_another_address(machines):
    await machines.hub()
    address = f"127.0.0.1:{free_port()}"
    invitation = (await machines.run("hub", "invite", "anna", "--address", address)).stdout
    assert "hosts that room" in (await machines.run("hub", "join", stdin=invitation, code=2)).stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["invite", "--ask-only"], "give a name"),
        (["invite", "anna", "--ask-only", "--bridge"], "Drop one"),
        (["revoke"], "either"),
        (["forward", "--host", "127.0.0.1", "--port", 0, "--relay-name", "a..b"], "between dots"),
        (["up", "--no-box", "--port", 0, "--relay-port", 0], "Bad TOKENROOM_VIA"),
    ],
)
async def test_mistakes_are_named(machines, arguments, reason):
    done = await machines.run("hub", *arguments, code=2, TOKENROOM_VIA="tokenroom-via1:secret")
    assert reason in done.stderr and "via1:secret" not in done.stderr
