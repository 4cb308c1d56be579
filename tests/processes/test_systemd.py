"""The units: as systemd reads them, and their commands as processes."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import TOKENROOM, is_alive
from tests.support.network import SERVER
from tests.support.waiting import until
from tokenroom_protocol.limits import Limits

UNITS = Path(__file__).parents[2] / "deploy" / "systemd"
PROGRAM = "/opt/tokenroom/bin/tokenroom"
MACHINE_OF = {"hub": "server", "up": "cellar"}
MACHINE_OF |= dict.fromkeys(("relay", "bridge", "box", "gateway"), "attic")


def directives(role):
    files = [UNITS / "tokenroom@.service", *UNITS.glob(f"tokenroom@{role}.service.d/*.conf")]
    text = "".join(file.read_text() for file in files).replace("%i", role)
    return re.findall(r"^(\w+)=(.*)", text, re.MULTILINE)


def test_systemd_finds_no_fault_and_a_stop_has_time_to_drain(tmp_path, program_on_path):
    for file in shutil.copytree(UNITS, tmp_path / "units").rglob("*.*"):
        if file.is_file():
            file.write_text(file.read_text().replace(PROGRAM, sys.executable))
    units = [tmp_path / "units" / f"tokenroom@{role}.service" for role in MACHINE_OF]
    verify = [program_on_path("systemd-analyze"), "verify", "--man=no", *units]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert done.returncode == 0 and "tokenroom" not in done.stderr, done.stderr
    stop_s = float(dict(directives("box"))["TimeoutStopSec"])
    assert stop_s > Limits().drain_s + Limits().engine_stop_s


@pytest.mark.slow
async def test_every_role_serves_and_ends_cleanly_on_sigterm(
    network, commands, with_engine, tmp_path
):
    def start(role):
        machine, given = MACHINE_OF[role], directives(role)
        places = {
            "/var/lib/tokenroom": tmp_path / machine,
            "/var/cache/tokenroom": with_engine.cache,
        }
        pairs = [pair for k, text in given if k == "Environment" for pair in shlex.split(text)]
        variables = {k: places.get(v, v) for k, v in (pair.split("=", 1) for pair in pairs)}
        program, *arguments = shlex.split(dict(given)["ExecStart"])
        assert program == PROGRAM
        inside = (*network.inside(machine), *TOKENROOM)
        return commands.start(*arguments, program=inside, **variables)

    running = {role: start(role) for role in ("relay", "hub", "up")}
    await running["relay"].url("relay")  # the others find their room in the home that they share
    running |= {role: start(role) for role in ("bridge", "box", "gateway")}
    await running["box"].says("relay_connected")
    await running["gateway"].says("relay_connected")
    await running["up"].says("sudo tokenroom chat")
    await running["hub"].says("sudo tokenroom invite")
    for machine in ("server", "cellar", "attic"):
        await until(lambda m=machine: network.http(m, "http://127.0.0.1:8099/health")[0] == 200)
    assert network.http("attic", f"http://{SERVER}:8099/health")[0] == 0

    (engine,) = running["up"].engines()
    for process in running.values():
        process.popen.terminate()  # as with KillMode=mixed
    assert [await process.ends() for process in running.values()] == [0] * len(MACHINE_OF)
    assert not is_alive(engine)
