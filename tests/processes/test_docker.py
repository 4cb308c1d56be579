"""The image's steps and the services of compose.yaml, without a Docker engine."""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import TOKENROOM
from tests.support.network import SERVER
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom_cli.settings import Settings
from tokenroom_common.setting_sources import variable_name
from tokenroom_gateway.console.routes import PREFIX
from tokenroom_protocol.limits import Limits

ROOT = Path(__file__).parents[2]
PROFILES = ("cluster", "gpu-cluster", "hub", "box", "gateway")
GATEWAY = "http://127.0.0.1:8099"


def stages():
    """The Dockerfile's two stages, as lists of an instruction and its text."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in text.split("FROM")[1:]]


class Clone:
    """A fresh clone, as far as Compose reads it."""

    def __init__(self, command, folder):
        self._command, self.folder = command, folder
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        shutil.copy(ROOT / "compose.yaml", folder)

    def config(self, *flags, **shell):
        done = subprocess.run(
            [*self._command, *flags, "config", "--format", "json"],
            cwd=self.folder,
            env={name: os.environ[name] for name in ("HOME", "PATH")} | shell,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    def only(self, *flags, **shell):
        (service,) = self.config(*flags, **shell)["services"].values()
        return service


@pytest.fixture
def clone(compose_command, tmp_path):
    return Clone(compose_command, tmp_path / "clone")


class Container:
    """A service's own command, variables and health check, with folders for its volumes."""

    def __init__(self, service, machine, network, commands, cache):
        self._service, self._commands = service, commands
        home = commands.folder / machine / service["volumes"][0]["source"]
        home.mkdir(parents=True, exist_ok=True)
        places = {
            v["target"]: cache if "cache" in v["source"] else home for v in service["volumes"]
        }
        given = {"PATH": os.environ["PATH"], "TOKENROOM_THREADS": 1} | service["environment"]
        given["TOKENROOM_LLAMA_RELEASES"] = os.environ["TOKENROOM_LLAMA_RELEASES"]
        self._shell = (*network.inside(machine), "env", "-i", "-C", home)
        self._shell += tuple(f"{k}={places.get(v, v)}" for k, v in given.items() if v is not None)
        assert {given["TOKENROOM_HOME"], given["TOKENROOM_CACHE"]} == places.keys()

    def start(self):
        return self._commands.start(*self._service["command"], program=(*self._shell, *TOKENROOM))

    async def run(self, *arguments, stdin=""):
        program = (*self._shell, *TOKENROOM)
        return await asyncio.to_thread(self._commands.run, *arguments, program=program, stdin=stdin)

    def health(self):
        kind, python, script, *rest = self._service["healthcheck"]["test"]
        assert (kind, python) == ("CMD", "python")
        copied = dict(t.split()[:-3:-1] for name, t in stages()[1] if name == "COPY")
        check = (*self._shell, sys.executable, ROOT / copied[script])
        done = self._commands.run(*rest, program=check)
        return done.returncode, done.stdout + done.stderr

    async def healthy(self):
        await until(lambda: self.health()[0] == 0)


def published(service):
    return [f"{p['host_ip']}:{p['published']}:{p['target']}" for p in service.get("ports", [])]


def test_each_profile_selects_one_service_and_publishes_only_on_loopback(clone):
    assert list(clone.config()["services"]) == ["cluster"]
    everything = clone.config("--profile", "*")
    assert sorted(everything["services"]) == sorted(PROFILES)
    assert everything["networks"]["aria-llm"]["name"] == "aria-llm"
    for profile, service in everything["services"].items():
        assert list(clone.config("--profile", profile)["services"]) == [profile]
        assert all(port.startswith("127.0.0.1:") for port in published(service))
        assert not any(service["environment"].get(n) for n in ("RVS_TOKEN", "WRAPPER_API_KEY"))
        minutes, seconds = map(int, re.findall(r"\d+", service["stop_grace_period"]))
        assert 60 * minutes + seconds > Limits().drain_s + Limits().engine_stop_s
        has_gpus = "deploy" in service
        assert has_gpus == (profile in ("gpu-cluster", "box"))
        assert has_gpus == (service["volumes"][1]["source"] == "gpu-cache")
        if profile != "box":
            assert service["networks"]["aria-llm"]["aliases"] == ["openai-rvs-wrapper"]


def test_the_example_env_suits_compose_and_tokenroom_with_every_line_in_force(clone, monkeypatch):
    example = (ROOT / ".env.example").read_text()
    (clone.folder / ".env").write_text(example)
    assert list(clone.config()["services"]) == ["cluster"]

    in_force = re.sub(r"^#(?=\w)", "", example, flags=re.MULTILINE)
    (clone.folder / ".env").write_text(in_force.replace("=8444", "=9444"))
    hub = clone.only()
    assert published(hub) == ["0.0.0.0:8099:8099", "0.0.0.0:9444:9444"]
    assert (hub["command"], hub["environment"]["RVS_HOST"]) == (["up", "--no-box"], "")
    assert clone.only("--profile", "box")["environment"]["RVS_HOST"] == "hub.example.org"

    monkeypatch.chdir(clone.folder)
    assert Settings.load().relay_names == ["hub.example.org"]
    names = set(re.findall(r"^\w+", in_force, re.MULTILINE))
    others = names - set(map(variable_name, Settings.model_fields))
    assert others == {"COMPOSE_PROFILES", "RELAY_ADDRESS", "GATEWAY_ADDRESS", "HF_TOKEN"}


@pytest.mark.slow
async def test_the_default_service_is_a_cluster_that_needs_a_key_to_leave_loopback(
    clone, network, commands, real
):
    cluster = Container(clone.only(), "server", network, commands, real.cache)
    assert cluster.health()[0] == 1
    process = cluster.start()
    exposed = clone.only(GATEWAY_ADDRESS="0.0.0.0")
    refused = Container(exposed, "attic", network, commands, real.cache).start()
    assert await refused.ends() == 2 and "Set WRAPPER_API_KEY" in refused.output
    await process.says("docker compose exec cluster tokenroom chat")
    await cluster.healthy()

    def ask(host):
        body = {"messages": user("What is the capital of France?"), "temperature": 0}
        url, headers = f"http://{SERVER}:8099/v1/chat/completions", ("Authorization: Bearer any",)
        return network.http("cellar", url, f"Host: {host}", *headers, body=body | {"max_tokens": 9})

    for host in ("openai-rvs-wrapper:8099", "127.0.0.1:8099"):
        assert "Paris" in ask(host)[1]
    assert ask("rebound.example:8099")[0] == 403
    link, _, code = (await cluster.run("console")).stdout.strip().partition("#login=")
    assert link == f"{GATEWAY}/dashboard"
    login = (f"{GATEWAY}{PREFIX}login", f"Authorization: Operator {code}")
    assert network.http("server", *login, body={})[0] == 200
    process.popen.terminate()
    assert await process.ends() == 0


@pytest.mark.slow
async def test_a_box_joins_a_hub_by_invitation_and_a_gateway_by_variables(
    clone, network, commands, real
):
    def container(profile, machine, **shell):
        service = clone.only("--profile", profile, **shell)
        return Container(service, machine, network, commands, real.cache)

    (clone.folder / ".env").write_text(f"TOKENROOM_RELAY_NAMES={SERVER}\n")
    hub, box = container("hub", "server", RVS_TOKEN="room"), container("box", "cellar")
    hosting = hub.start()
    await hosting.says("tokenroom is ready")
    await hub.healthy()

    certificate = commands.folder / "server" / "home" / "relay-cert.pem"
    (clone.folder / ".env").write_text(f"RVS_CA_FILE={certificate}\nWRAPPER_API_KEY=k\n")
    gateway = container("gateway", "attic", RVS_HOST=SERVER, RVS_PORT="8444", RVS_TOKEN="room")
    gateway.start()
    invited = await hub.run("invite")
    assert "That is private" in invited.stderr  # SERVER is an address for documentation
    joined = await box.run("join", stdin=invited.stdout)
    assert (joined.returncode, joined.stderr) == (0, "")
    await box.start().says("relay_connected")
    assert box.health()[0] == 1 and "No model is ready" in box.health()[1]
    loaded = await hub.run("load", "small", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    assert loaded.returncode == 0, loaded.stderr
    await box.healthy()
    await gateway.healthy()
    assert network.http("attic", f"{GATEWAY}/v1/models", "Authorization: Bearer any")[0] == 401
    assert "small" in network.http("attic", f"{GATEWAY}/v1/models", "Authorization: Bearer k")[1]


def build_context(folder):
    """.dockerignore refuses everything, and then names what is let through."""
    rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert (rules[0], rules[-1]) == ("*", "**/__pycache__")
    for rule in rules[1:-1]:
        assert rule.startswith("!")
        (folder / rule[1:]).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / rule[1:]).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / rule[1:], folder / rule[1:], ignore=ignore)
        else:
            shutil.copy(ROOT / rule[1:], folder / rule[1:])
    return folder


@pytest.mark.slow
def test_the_images_steps_install_every_extra_at_its_pinned_version(tmp_path):
    context, work = build_context(tmp_path / "context"), tmp_path / "src"
    work.mkdir()
    build, final = ([(k, t.replace("/opt/", f"{tmp_path}/opt/")) for k, t in s] for s in stages())
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    for instruction, text in build:
        if instruction == "ENV" and "BYTECODE" not in text:  # compiling only takes time
            pairs = shlex.split(text.replace("$PATH", environment["PATH"]))
            environment |= dict(pair.split("=", 1) for pair in pairs)
        elif instruction == "COPY":
            subprocess.run(["cp", "-r", *text.split()[:-1], work], cwd=context, check=True)
        elif instruction == "RUN":
            subprocess.run(text, shell=True, cwd=work, env=environment, check=True)

    # Only what the second stage copies is left.
    (tmp_path / "opt").rename(tmp_path / "built")
    shutil.rmtree(work)
    for text in (text for instruction, text in final if instruction == "COPY"):
        *_, source, target = text.replace("/opt/", "/built/", "--from" in text).split()
        Path(target).parent.mkdir(exist_ok=True)
        subprocess.run(["cp", "-alT", source, target], cwd=context, check=True)
    shutil.rmtree(tmp_path / "built")

    image = tmp_path / "opt" / "tokenroom"
    *_, program = json.loads(dict(final)["ENTRYPOINT"])
    refusal = subprocess.run(
        [image / "bin" / program, "up", "--no-box", "--model", "m=m"], capture_output=True
    )
    assert b"leaves no box" in refusal.stderr  # by then it has imported every role
    (libraries,) = image.glob("lib/*/site-packages")
    pages = [path.relative_to(ROOT / "gateway") for path in ROOT.glob("gateway/**/static/**/*")]
    assert pages and all((libraries / page).exists() for page in pages)
    found = distributions(path=[str(libraries)])
    installed = {canonicalize_name(each.name): each.version for each in found}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert installed.pop("tokenroom") == project["version"]
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert set(installed.items()) <= set(pins) and "pytest" not in installed
    for extra in project["optional-dependencies"].keys() - {"dev"}:
        assert {Requirement(r).name for r in project["optional-dependencies"][extra]} <= {
            *installed
        }
