"""Follows docs/guide.md to the letter, with each home behind its own NAT, and breaks things."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from benchmarks.lines.engine import answer_to
from tests.support.capture import Capture, is_tls
from tests.support.network import SERVER, Network
from tests.support.waiting import until
from tokenroom_common.invitation_line import InvitationLine
from tokenroom_common.setting_sources import JOINED_FILE, ROOM_FILE
from tokenroom_relay.forwarding import control
from tokenroom_relay.forwarding.via_line import ViaLine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"```sh\n# On (\w+)(; leave it running)?\n(.*?)```", re.DOTALL)
WAYS = {"cellar": "near", "anna": "far"}
SOME_WORDS = r"\w+ \w+ \w+ \w+"
CUT_SHORT = "\n(The answer stops here because it reached its token limit.)\n"


@pytest.fixture
def network(program_on_path):
    """Anna's machine has the same LAN address as the hub, so her near way leads astray."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    homes = {"home": ["hub", "cellar", "laptop"], "annas": ["anna"], "cafe": []}
    with Network(*map(program_on_path, ("ip", "nft", "curl")), homes).built() as network:
        yield network


@pytest.fixture
def capture(network):
    with contextlib.closing(Capture(network, "server")) as capture:
        yield capture


def steps():
    """Each command with its machine, and whether it is left running."""
    text = (ROOT / "docs" / "guide.md").read_text()
    blocks = BLOCK.findall(text)
    assert len(blocks) == text.count("```sh")
    for machine, stays, block in blocks:
        lines = re.split(r"\n(?=\S)", block.strip().replace("SERVER", SERVER))
        for line in lines:
            yield machine, line, bool(stays) and line is lines[-1]


class Reader:
    """Types the guide's next command. The test says which it expects, and never how."""

    def __init__(self, commands, network, folder):
        self._commands, self._network, self._folder = commands, network, folder
        self.steps = steps()
        subprocess.run([ROOT / "scripts" / "run", "--version"], check=True)  # while it can install
        for machine in network.machines:
            # A folder of its own, so that the developer's .env is not read.
            (script := folder / machine / "scripts" / "run").parent.mkdir(parents=True)
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(ROOT))}/scripts/run "$@"\n')
            script.chmod(0o755)

    def take(self, word, *, stays=False):
        machine, line, is_left_running = next(self.steps)
        assert (word in line.split()[:2], is_left_running) == (True, stays), line
        return machine, line

    def start(self, machine, line):
        return self._commands.start("-c", f"exec {line}", program=self._shell(machine))

    async def run(self, machine, line, pasted="", code=0):
        done = await asyncio.to_thread(
            self._commands.run, "-c", line, program=self._shell(machine), stdin=pasted
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    async def doctor(self, machine, code=0):
        """Return what `doctor` says about the room, by subject."""
        done = await self.run(machine, "./scripts/run doctor --json", "", code)
        assert done.stderr == ""
        report = json.loads(done.stdout)
        checks = (check for check in report["checks"] if check["section"] == "room")
        return {check["subject"]: f"{check['result']}: {check['text']}" for check in checks}

    def share_downloads(self, machine, cache):
        (self._folder / machine / ".cache").mkdir(exist_ok=True)
        (self._folder / machine / ".cache" / "tokenroom").symlink_to(cache)

    def saved_token(self, machine, file):
        (path,) = (self._folder / machine).rglob(file)
        return "".join(tomllib.loads(path.read_text())["rvs_token"])

    def _shell(self, machine):
        home = self._folder / machine
        fresh = ("env", "-i", "-C", home, f"HOME={home}", f"PATH={os.environ['PATH']}")
        # Both boxes share this machine's cores, and a plug stays out until its box is offline.
        tuned = ("TOKENROOM_THREADS=1", "TOKENROOM_LIMIT_BOX_GRACE_S=60")
        return (*self._network.inside(machine), *fresh, *tuned, "sh")


@contextlib.contextmanager
def held(*engines):
    """Stop the engines for a moment, or a fast machine would finish the answer first."""
    for engine in engines:
        engine.suspend()
    try:
        yield
    finally:
        for engine in engines:
            engine.resume()


class Room:
    """The guide's machines, and what has to stay hidden from the server."""

    def __init__(self, reader, network):
        self.reader, self.network = reader, network
        self.boxes, self._box_commands = {}, {}
        self.secrets = set()

    async def start_forwarder_and_hub(self, hub_flags=None):
        self._forward_command = self.reader.take("forward", stays=True)
        self.forwarder = self.reader.start(*self._forward_command)
        line = (await self.forwarder.says(r"tokenroom-via1:\S+\n"))[0]
        assert (await self.reader.run(*self.reader.take("via"), line)).stderr == ""
        machine, up = self.reader.take("up", stays=True)
        self.hub = self.reader.start(machine, up.replace("--no-box", hub_flags or "--no-box"))
        await self.hub.says("tokenroom is ready")
        await self.forwarder.says("hub_attached")
        self.secrets |= {ViaLine.parse(line).secret, self.reader.saved_token("hub", ROOM_FILE)}

    async def kill_forwarder(self):
        self.forwarder.popen.kill()
        await self.forwarder.ends()

    async def restart_forwarder(self):
        self.forwarder = self.reader.start(*self._forward_command)
        await self.forwarder.says("hub_attached")

    async def add_boxes(self):
        reader = self.reader
        invitations = [(await reader.run(*reader.take("invite"))).stdout for _ in WAYS]
        commands = [(reader.take("join"), reader.take("box", stays=True)) for _ in WAYS]

        async def add(invitation, commands):
            (name, join), box = commands
            self._box_commands[name] = box
            assert (await reader.run(name, join, invitation)).stderr == ""
            await self.start_box(name)
            token = reader.saved_token(name, JOINED_FILE)
            self.secrets |= {InvitationLine.parse(invitation).secret, token}

        await asyncio.gather(*map(add, invitations, commands))

    async def start_box(self, name):
        self.boxes[name] = self.reader.start(*self._box_commands[name])
        await self.boxes[name].says(f"relay_connected .*way='{WAYS[name]}'")

    def ways_of(self, name):
        """Return the way of each connection that a box has made."""
        return re.findall(r"way='(\w+)'", self.boxes[name].output)

    async def serves_on(self, *names):
        """Wait until exactly these boxes have the model ready, as the hub sees it."""

        async def is_so():
            listed = await self.reader.run("hub", "./scripts/run models --json")
            cards = [card for m in json.loads(listed.stdout)["models"] for card in m["cards"]]
            return {card["node"] for card in cards if card["state"] == "ready"} == set(names)

        await until(is_so, 90)

    async def start_chat(self, machine):
        """Return a chat whose answer has begun, the box that writes it, and that box's engine."""
        engines = {name: box.engines()[0] for name, box in self.boxes.items()}
        before = {name: engine.cpu_times().user for name, engine in engines.items()}
        chat = self.reader.start(machine, self.question)
        await chat.says(SOME_WORDS)
        writer = max(engines, key=lambda name: engines[name].cpu_times().user - before[name])
        return chat, writer, engines[writer]

    async def gets_its_answer(self, chat):
        assert await chat.ends() == 0, chat.output
        # Greedy, but a continued answer is computed in other batches, so later words may differ.
        assert chat.output[:40] == self.answer[:40] and chat.output.endswith(CUT_SHORT)
        self.secrets |= set(re.findall(r"\w{8,}", chat.output))

    async def answers_at_home(self):
        await self.gets_its_answer(self.reader.start("cellar", self.question))


async def test_the_guide_gives_a_private_room_that_outlasts_faults(
    network, capture, commands, real, tmp_path
):
    reader = Reader(commands, network, tmp_path)
    for name in WAYS:
        reader.share_downloads(name, real.cache)
    room = Room(reader, network)
    await room.start_forwarder_and_hub()
    await room.add_boxes()
    on_server = (*network.inside("server"), "ip")
    route = commands.run("route", "get", network.lan_address("hub"), program=on_server)
    assert "unreachable" in route.stderr
    assert "Far, through the forwarder" in (await reader.run(*reader.take("doctor"))).stdout
    await asyncio.gather(*(reader.run(*reader.take("load")) for _ in WAYS))
    status = (await reader.run(*reader.take("status"))).stdout
    assert sorted(re.findall(r"^(\w+) .* small +ready", status, re.MULTILINE)) == sorted(WAYS)

    machine, room.question = reader.take("chat")
    await check_that_the_homes_traffic_stays_there(room, capture)
    await pull_the_plugs(room, machine)
    await use_annas_gateway(room, capture)
    ways_at_home = room.ways_of("cellar")
    await kill_the_forwarder_under_answers(room)
    await cut_the_homes_internet(room)
    await revoke_anna(room)
    assert room.ways_of("cellar") == ways_at_home  # it never had to reconnect
    assert list(reader.steps) == []

    prompts = {"Describe the city", "capital of France", "Paris"}
    hidden = room.secrets | prompts | {"small", "SmolLM2", "token=", "cellar"}
    check_that_the_server_saw_none_of(hidden, network, capture)


async def check_that_the_homes_traffic_stays_there(room, capture):
    """Cellar has joined, loaded and asked, yet from home only the tunnel reaches the server."""
    room.answer = (await room.reader.run("cellar", room.question)).stdout
    assert "Paris" in room.answer
    from_home = capture.streams(room.network.public_address("home"))
    assert {stream[:1] for stream in from_home} == {control.CONTROL, control.PICK_UP}
    pick_ups = [stream for stream in from_home if stream.startswith(control.PICK_UP)]
    assert len(pick_ups) == len(capture.streams(room.network.public_address("annas")))


async def pull_the_plugs(room, machine):
    network = room.network
    chat, victim, engine = await room.start_chat(machine)
    with held(engine):
        network.unplug(victim)
    room.boxes.pop(victim).popen.kill()
    await room.gets_its_answer(chat)
    assert "failover" in room.hub.output

    # Beyond the guide: the last box loses only its link, and the answer waits for it.
    again, survivor, engine = await room.start_chat(machine)
    with held(engine):
        network.unplug(survivor)
    await room.hub.says(f"box_offline .*{survivor}")
    assert again.popen.poll() is None
    network.plug_in(survivor)
    await room.gets_its_answer(again)

    network.plug_in(victim)
    await room.start_box(victim)
    await until(lambda: room.ways_of("cellar")[-1] == "near")
    await room.serves_on(*WAYS)


async def use_annas_gateway(room, capture):
    reader, annas = room.reader, room.network.public_address("annas")
    reader.start(*reader.take("gateway", stays=True))
    await until(lambda: room.network.http("anna", "http://127.0.0.1:8099/health")[0] == 200)
    answer = json.loads((await reader.run(*reader.take("curl"))).stdout)
    assert "Paris" in answer["choices"][0]["message"]["content"]

    # Noise cannot be compressed, so the capture must grow by its size.
    noise, before = os.urandom(30_000).hex(), sum(map(len, capture.streams(annas)))
    body = {"model": "small", "messages": [{"role": "user", "content": noise}]}
    url, kind = "http://127.0.0.1:8099/v1/chat/completions", "Content-Type: application/json"
    assert room.network.http("anna", url, kind, body=body)[0] == 400  # too long for the context
    assert sum(map(len, capture.streams(annas))) - before > 30_000
    room.secrets.add(noise[:20])


async def kill_the_forwarder_under_answers(room):
    for asker in WAYS:
        chat, _, engine = await room.start_chat(asker)
        with held(engine):
            assert CUT_SHORT not in chat.output
            await room.kill_forwarder()
        if asker == "cellar":  # it needs no forwarder to end
            await room.gets_its_answer(chat)
            await room.answers_at_home()
            anna, hub, cellar = await asyncio.gather(
                *(room.reader.doctor(machine, code=1) for machine in ("anna", "hub", "cellar"))
            )
            assert "fault: Cannot reach the forwarder" in anna["far way"]
            assert "fault: Cannot reach the forwarder" in hub["forwarder"]
            assert "fault: Cannot reach the forwarder" in cellar["far way"]
            assert cellar["way in use"].startswith("ok: Near")
        await room.restart_forwarder()
        await room.gets_its_answer(chat)
        await room.serves_on(*WAYS)


async def cut_the_homes_internet(room):
    room.network.cut("home")
    await room.answers_at_home()
    await room.serves_on("cellar")
    await room.forwarder.says("hub_detached")
    assert "passes nothing on to a hub" in (await room.reader.doctor("anna", code=1))["far way"]
    await room.answers_at_home()
    room.network.mend("home")
    await room.serves_on(*WAYS)


async def revoke_anna(room):
    reader = room.reader
    members = (await reader.run(*reader.take("members"))).stdout
    assert sorted(re.findall(r"^(\w+) .* online as .*box", members, re.MULTILINE)) == sorted(WAYS)
    await reader.run(*reader.take("revoke"))
    await room.boxes["anna"].says("revoked")
    assert "revoked" in (await reader.run("anna", room.question, code=1)).stderr
    await room.serves_on("cellar")
    await room.answers_at_home()


def check_that_the_server_saw_none_of(hidden, network, capture):
    assert capture.find(hidden) == set()
    # A search would miss text that is only masked or compressed.
    greetings = {control.CONTROL: 1, control.PICK_UP: 1 + control.TICKET_BYTES}
    for stream in capture.streams():
        after_greeting = stream[greetings.get(stream[:1], 0) :]
        assert not after_greeting or is_tls(after_greeting), stream[:64]

    # The same search finds each of them in plain text, even with one byte in each packet.
    with network.socket("server") as listener, network.socket("anna") as sender:
        listener.bind((SERVER, 0))
        listener.listen()
        sender.connect(listener.getsockname())
        with listener.accept()[0] as receiver:
            for byte in " ".join(hidden).encode():
                sender.send(bytes([byte]))
                receiver.recv(1, socket.MSG_WAITALL)
    assert capture.find(hidden) == hidden


async def test_a_laptop_that_leaves_home_mid_answer_gets_every_word(network, commands, tmp_path):
    """The engine is scripted, so that each word of an answer is known."""
    on_hub = (*network.inside("hub"), "env", "-C", ROOT, sys.executable)
    script = commands.start("-um", "benchmarks.lines.engine", "127.0.0.1:8080", program=on_hub)
    await script.says("Running")
    engine, reader = psutil.Process(script.popen.pid), Reader(commands, network, tmp_path)
    room = Room(reader, network)
    await room.start_forwarder_and_hub("--engine http://127.0.0.1:8080")
    invitation = await reader.run("hub", "./scripts/run invite laptop --ask-only")
    await reader.run("laptop", "./scripts/run join", invitation.stdout)
    question = "./scripts/run chat --max-tokens 300 Hello"
    whole = "".join(answer_to([{"role": "user", "content": "Hello"}], 300)) + CUT_SHORT

    @contextlib.asynccontextmanager
    async def mid_answer(*machines):
        chats = [reader.start(machine, question) for machine in machines]
        await asyncio.gather(*(chat.says(SOME_WORDS) for chat in chats))
        with held(engine):
            assert not any(CUT_SHORT in chat.output for chat in chats)
            yield
        for chat in chats:
            assert (await chat.ends(), chat.output) == (0, whole)

    assert (await reader.doctor("laptop"))["way in use"].startswith("ok: Near")
    async with mid_answer("laptop"):
        network.move("laptop", "cafe")
    assert (await reader.doctor("laptop"))["way in use"].startswith("ok: Far")
    async with mid_answer("laptop", "hub"):
        await room.kill_forwarder()
        await room.restart_forwarder()
    async with mid_answer("laptop"):
        network.move("laptop", "home")
    assert (await reader.doctor("laptop"))["way in use"].startswith("ok: Near")
