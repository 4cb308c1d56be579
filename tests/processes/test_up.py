"""`tokenroom up` with the real llama-server and the real starter model."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import openai
import pytest

from tests.support.agents import Lamps
from tests.support.commands import is_alive
from tests.support.peers import Program, user
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import AsyncClient, Client

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
FREE_PORTS = ("--port", 0, "--relay-port", 0, "--box-port", 0)


async def test_paris_comes_through_every_door_without_the_network(commands, with_engine, tmp_path):
    dead = f"http://127.0.0.1:{free_port()}"
    up = commands.start("up", *FREE_PORTS, HF_ENDPOINT=dead, https_proxy=dead, http_proxy=dead)
    await up.says("tokenroom is ready(?s:.*)only a smoke test(?s:.*)load qwen3-8b")
    token = tomllib.loads((tmp_path / "home" / "room.toml").read_text())["rvs_token"]
    options = {"temperature": 0, "max_tokens": 12}
    answers = []

    program = await Program.connect(f"{await up.url('relay')}/?token={token}")
    assert [(m["model"], m["ctx"]) for m in await program.models()] == [("smollm2-135m", 8192)]
    answers.append((await program.chat(QUESTION, **options))["content"])
    await program.chat(QUESTION, stream=True, **options)
    answers.append("".join(chunk["content"] for chunk in program.got("llm_cluster_chunk")))
    await program.close()

    async with AsyncClient() as client, client.stream(QUESTION, **options) as stream:
        answers.append("".join([delta.content async for delta in stream]))
    with Client() as client:
        answers.append(client.chat(QUESTION, **options).content)

    flags = ("--temperature", 0, "--max-tokens", 12)
    answers.append(commands.run("chat", *flags, QUESTION).stdout)
    answers.append(commands.run("chat", *flags, "--no-stream", stdin=QUESTION).stdout)
    assert "smollm2-135m  8192     1" in commands.run("models").stdout

    for role in ("gateway", "box"):
        with openai.OpenAI(base_url=f"{await up.url(role)}/v1", api_key="any") as sdk:
            request = {"model": "smollm2-135m", "messages": user(QUESTION), **options}
            answers.append(sdk.chat.completions.create(**request).choices[0].message.content)
            pieces = list(sdk.chat.completions.create(**request, stream=True))
            assert len(pieces) > 5
            answers.append("".join(piece.choices[0].delta.content or "" for piece in pieces))

    assert [answer for answer in answers if "Paris" not in answer] == []
    (engine,) = up.engines()
    assert token not in " ".join([*engine.cmdline(), *engine.environ().values()])
    up.popen.send_signal(signal.SIGINT)
    assert await up.ends() == 0
    assert not is_alive(engine)
    assert token not in up.output
    assert QUESTION not in up.output.partition("only a smoke test")[2]


@pytest.mark.slow
async def test_unloading_the_starter_names_no_flag_that_was_not_given(commands, with_engine):
    await commands.start("up", *FREE_PORTS).says("tokenroom is ready")
    assert "`up` brings it back" in commands.run("unload", "smollm2-135m").stdout


@pytest.mark.slow
async def test_a_killed_engine_is_restarted_and_a_killed_agent_leaves_none(commands, with_engine):
    up = commands.start("up", *FREE_PORTS)
    await up.says("tokenroom is ready")
    (first,) = up.engines()
    async with AsyncClient() as client:
        first.suspend()  # so that the request is surely running when the engine dies
        answering = asyncio.create_task(client.chat(QUESTION, temperature=0))
        await until(lambda: up.connections_to(first))
        first.kill()
        result = await answering
    assert ("Paris" in result.content, result.attempts) == (True, 2)
    (second,) = up.engines()
    up.popen.kill()
    await until(lambda: not is_alive(second))


@pytest.mark.parametrize(
    ("keep", "reason"), [(0, "not a GGUF model"), (5_000_000, "cut short")], ids=["junk", "cut"]
)
def test_a_broken_model_file_is_one_clear_line(commands, with_engine, tmp_path, keep, reason):
    with with_engine.model.open("rb") as model:
        (tmp_path / "bad.gguf").write_bytes(model.read(keep) or b"not a model at all")
    done = commands.run("up", *FREE_PORTS, "--model", "bad=bad.gguf")
    assert done.returncode == 2
    assert reason in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("extra", ["", "[agents]"])
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
async def test_up_works_when_installed_elsewhere(
    commands, with_engine, program_on_path, tmp_path, source, extra
):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    copy, uv = tmp_path / "copy", (sys.executable, "-m", "uv")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        run(*uv, "build", "--out-dir", "dist", str(copy))
        (url,) = (wheel.as_uri() for wheel in (tmp_path / "dist").glob("*.whl"))
    else:
        git = (program_on_path("git"), "-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run(*git, *step, cwd=copy)
        url = f"git+{copy.as_uri()}"
    requirement = f"tokenroom{extra} @ {url}"
    run(*uv, "venv", "--python", sys.executable, "venv")
    constraints = ("--constraint", "constraints.txt")
    run(*uv, "pip", "install", "-p", str(tmp_path / "venv"), *constraints, requirement, cwd=ROOT)
    shutil.rmtree(copy)

    installed = (tmp_path / "venv" / "bin" / "tokenroom",)
    servers = {"lamps": Lamps(tmp_path).config(["lamp_on"])}
    agents = {"TOKENROOM_AGENTS": json.dumps({"house": {"kind": "react", "servers": servers}})}
    if not extra:
        refused = commands.run("up", *FREE_PORTS, program=installed, **agents)
        assert (refused.returncode, "pip install '.[agents]'" in refused.stderr) == (2, True)
    up = commands.start("up", *FREE_PORTS, program=installed, **agents if extra else {})
    await up.says("tokenroom is ready")
    if extra:
        async with openai.AsyncOpenAI(base_url=f"{await up.url('gateway')}/v1", api_key="-") as api:
            answer = await api.chat.completions.create(
                model="house", messages=user(QUESTION), temperature=0, max_tokens=8
            )
        assert (answer.model, answer.usage.prompt_tokens > 100) == ("house", True)
    assert "Paris" in commands.run("chat", "--temperature", 0, QUESTION, program=installed).stdout
