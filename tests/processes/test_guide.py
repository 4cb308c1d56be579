"""Follows docs/guide.md to the letter, with each box behind its own NAT."""

import asyncio
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.network import HOME_ADDRESS, HOMES, SERVER
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"```sh\n# On (\w+)(; leave it running)?\n(.*?)```", re.DOTALL)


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

    def __init__(self, commands, network, folder, cache):
        self._commands, self._network, self._folder = commands, network, folder
        self.steps = steps()
        subprocess.run([ROOT / "scripts" / "run", "--version"], check=True)  # while it can install
        for machine in ("server", *HOMES):
            # A folder of its own, so that the developer's .env is not read.
            (script := folder / machine / "scripts" / "run").parent.mkdir(parents=True)
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(ROOT))}/scripts/run "$@"\n')
            script.chmod(0o755)
        for home in HOMES:
            (folder / home / ".cache").mkdir()
            (folder / home / ".cache" / "tokenroom").symlink_to(cache)

    def take(self, word, *, stays=False):
        machine, line, is_left_running = next(self.steps)
        assert (word in line.split()[:2], is_left_running) == (True, stays), line
        return machine, line

    def start(self, machine, line):
        return self._commands.start("-c", f"exec {line}", program=self._shell(machine))

    async def run(self, machine, line, pasted=""):
        done = await asyncio.to_thread(
            self._commands.run, "-c", line, program=self._shell(machine), stdin=pasted
        )
        assert done.returncode == 0, done.stderr
        return done

    def _shell(self, machine):
        home = self._folder / machine
        fresh = ("env", "-i", "-C", home, f"HOME={home}", f"PATH={os.environ['PATH']}")
        # Both boxes share this machine's cores.
        return (*self._network.inside(machine), *fresh, "TOKENROOM_THREADS=1", "sh")


async def cut_off_the_writer(network, boxes, chat):
    """Gives the name of the box that was writing."""
    engines = {name: box.engines()[0] for name, box in boxes.items()}
    before = {name: engine.cpu_times().user for name, engine in engines.items()}
    await chat.says(r"\w+ \w+ \w+ \w+")
    writer = max(engines, key=lambda name: engines[name].cpu_times().user - before[name])
    engines[writer].suspend()  # or a fast machine would finish first
    network.cut(writer)
    engines[writer].resume()
    return writer


@pytest.mark.slow
async def test_a_chat_outlasts_a_dead_box_and_a_cut_link(network, commands, real, tmp_path):
    reader = Reader(commands, network, tmp_path, real.cache)
    hub = reader.start(*reader.take("up", stays=True))
    await hub.says("tokenroom is ready")
    invitation = (await reader.run(*reader.take("invite"))).stdout

    async def add(joining, serving):
        assert (await reader.run(*joining, invitation)).stderr == ""
        box = reader.start(*serving)
        await box.says("relay_connected")
        return box

    orders = [(reader.take("join"), reader.take("box", stays=True)) for _ in HOMES]
    boxes = dict(zip(HOMES, await asyncio.gather(*(add(*o) for o in orders)), strict=True))
    route = commands.run("route", "get", HOME_ADDRESS, program=(*network.inside("server"), "ip"))
    assert "unreachable" in route.stderr
    await asyncio.gather(*(reader.run(*reader.take("load")) for _ in HOMES))
    status = (await reader.run(*reader.take("status"))).stdout
    assert sorted(re.findall(r"^(\w+) .* small +ready", status, re.MULTILINE)) == sorted(HOMES)

    machine, question = reader.take("chat")
    chat = reader.start(machine, question)
    victim = await cut_off_the_writer(network, boxes, chat)
    boxes.pop(victim).popen.kill()
    reader.start(*reader.take("gateway", stays=True))
    assert await chat.ends() == 0
    assert "failover" in hub.output
    assert "Paris" in chat.output and "reached its token limit" in chat.output

    # Beyond the guide: the last box loses only its link, and the answer waits for it.
    again = reader.start(machine, question)
    survivor = await cut_off_the_writer(network, boxes, again)
    await until(lambda: hub.output.count("box_offline") == 2)
    assert again.popen.poll() is None
    network.mend(survivor)
    assert await again.ends() == 0
    # Greedy, but a continued answer is computed in other batches, so later words may differ.
    assert again.output[:40] == chat.output[:40] and "reached its token limit" in again.output

    network.mend(victim)
    returned = reader.start(*orders[HOMES.index(victim)][1])
    await until(lambda: network.http("attic", "http://127.0.0.1:8099/health")[0] == 200)
    answer = json.loads((await reader.run(*reader.take("curl"))).stdout)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    await returned.says("relay_connected")
    await returned.says("card_ready")
    assert list(reader.steps) == []
