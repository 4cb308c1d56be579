"""A hub, a box that joined with one pasted line, and an operator, each in a home of their own."""

import asyncio
import contextlib
import re
import shutil
import ssl
import textwrap
import tomllib

import psutil
import pytest

from tests.support.commands import is_alive
from tests.support.peers import Program
from tests.support.waiting import stop, until
from tokenroom import AsyncClient, UnreachableError

NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 200}


@pytest.fixture
async def hub(commands, tmp_path):
    """On every address, as a rented server would be, so it makes its own certificate."""
    hub = commands.start(
        "up", "--no-box", "--port", 0, "--relay-host", "0.0.0.0", "--relay-port", 0
    )
    await hub.says("tokenroom is ready")
    hub.invitation = commands.run("invite", "--address", "127.0.0.1").stdout
    return hub


@pytest.mark.slow
async def test_load_swap_rollback_unload_remove_and_restart(commands, hub, real, tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    for name in ("one", "two"):
        shutil.copy(real.model, models / f"{name}.gguf")
    # A sound header, so that only the engine can tell.
    damaged = real.model.read_bytes().replace(b"blk.0.attn_q.weight", b"blk.0.attn_X.weight", 1)
    (models / "corrupt.gguf").write_bytes(damaged)
    (models / "junk.gguf").write_text("<html>")
    there = {"TOKENROOM_HOME": tmp_path / "cellar", "TOKENROOM_MODEL_DIR": models}
    there |= {"TOKENROOM_LLAMA_SERVER": real.llama_server, "TOKENROOM_THREADS": 1}
    assert commands.run("join", stdin=hub.invitation, **there).returncode == 0
    start_box = ("box", "--node", "cellar", "--cpu-cards", 2, "--port", 0)
    box = commands.start(*start_box, **there)
    await box.says("relay_connected +relay='wss://")

    async def operate(line, code=0):
        done = await asyncio.to_thread(commands.run, *line.split())
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    async def served():
        with contextlib.suppress(UnreachableError):
            return {(m.model, m.cards[0].gpu, m.ctx) for m in await client.models() if m.available}

    async def keep_streaming(results):
        form = {"type": "json_schema", "json_schema": {"schema": NUMBERS}}
        while True:
            async with client.stream(
                "Count.", model="steady", max_tokens=60, response_format=form
            ) as s:
                text = "".join([delta.content async for delta in s])
                results.append(((result := await s.result()).attempts, result.content == text))

    async with AsyncClient() as client:
        await operate("load steady one.gguf --node cellar --gpu cpu --ctx 512")
        (steady,) = box.engines()
        streaming = asyncio.create_task(keep_streaming(results := []))

        assert "Loading first" in await operate(
            "load first two.gguf --gpu cpu1 --ctx 256 --slots 1"
        )
        assert "[swap]" in await operate("load second two.gguf --gpu cpu1 --ctx 768")
        assert await served() == {("steady", "cpu", 512), ("second", "cpu1", 768)}
        engines = box.engines()
        assert "not a GGUF model" in await operate("load bad junk.gguf --gpu cpu1", 1)
        assert "blk.0.attn_q.weight" in await operate("load bad corrupt.gguf --gpu cpu1", 1)
        assert box.engines() == engines
        # A draft's faults show only when the server starts.
        refusal = await operate("load bad two.gguf --draft corrupt.gguf --gpu cpu1 --ctx 256", 1)
        assert "blk.0.attn_q.weight" in refusal
        assert "'second' is back" in refusal
        assert (await client.chat("Hi", model="second", max_tokens=1)).gpu == "cpu1"
        assert "pinned" in await operate("remove second", 1)
        assert re.search(r"cellar +cpu1 .* second +ready +768", await operate("status"))
        await operate("unload second")
        assert "alone" in await operate("remove second", 1)
        assert (models / "two.gguf").exists()

        await until(lambda: results)
        await stop(streaming)
        assert (set(results), box.engines()) == ({(1, True)}, [steady])

        # With its watcher gone too, only the record can lead the next agent to the engine.
        for watcher in steady.children():
            watcher.kill()
        box.popen.kill()
        await box.ends()
        try:
            assert is_alive(steady)
            box = commands.start(*start_box, **there)
            await box.says("card_ready")
            assert not is_alive(steady)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                steady.kill()
        await until(served)
        assert await served() == {("steady", "cpu", 512)}
        assert (
            "Paris" in (await client.chat("What is the capital of France?", temperature=0)).content
        )

    refused = commands.run("unload", "steady", **there)
    assert (refused.returncode, "not signed" in refused.stderr) == (1, True)
    report = commands.run("doctor", **there)
    assert report.returncode == 0
    assert re.search(
        r"card cpu(?s:.*)recommended +llama.cpp(?s:.*)ok +bridge +It lists steady", report.stdout
    )


@pytest.mark.slow
async def test_invitations_and_the_relays_own_certificate(commands, hub, tmp_path):
    def join(pasted, home="friend"):
        return commands.run("join", stdin=pasted, TOKENROOM_HOME=tmp_path / home)

    line = hub.invitation.strip()
    assert re.fullmatch(r"tokenroom1:[\w-]+", line)
    for pasted in ("", "hello", line[:-30]):
        assert "invitation" in join(pasted).stderr
    assert not (tmp_path / "friend").exists()
    mailed = "Hi!\r\n> " + "\r\n> ".join(textwrap.wrap(f'"{line}"', 70)) + "\r\nSee you"
    assert join(mailed).returncode == 0
    saved = tmp_path / "friend" / "joined.toml"
    room = tomllib.loads(saved.read_text())
    assert saved.stat().st_mode & 0o077 == 0
    assert "`up` would start another" in commands.run("up", TOKENROOM_HOME=saved.parent).stderr

    url, _, fingerprint = room["rvs_url"][0].partition("#sha256=")
    trusting = ssl.create_default_context(cafile=tmp_path / "home" / "relay-cert.pem")
    program = await Program.connect(f"{url}/?token={room['rvs_token'][0]}", ssl=trusting)
    assert await program.models() == []
    await program.close()

    impostor = commands.run("doctor", RVS_URL=f"{url}#sha256={fingerprint[::-1]}")
    assert (impostor.returncode, "certificate that was pinned" in impostor.stdout) == (1, True)
    assert re.search("FAULT +token .*RVS_TOKEN", commands.run("doctor", RVS_TOKEN="wrong").stdout)

    assert (
        join(commands.run("invite", "--address", "127.0.0.1", "--operator").stdout).returncode == 0
    )
    key = (tmp_path / "home" / "operator.toml").read_text()
    assert (tmp_path / "friend" / "operator.toml").read_text() == key

    hub.popen.terminate()
    await hub.ends()
    relay = commands.start("relay", "--host", "0.0.0.0", "--port", url.rpartition(":")[2])
    await relay.url("relay")
    lonely = commands.run("doctor", TOKENROOM_HOME=saved.parent, TOKENROOM_LIMIT_LIST_TIMEOUT_S=1)
    assert re.search(r"ok +token(?s:.*)FAULT +bridge .*`tokenroom bridge`", lonely.stdout)
