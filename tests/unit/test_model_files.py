import asyncio
import random
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.hub import ScriptedHub
from tests.support.ports import free_port
from tokenroom import SetupError
from tokenroom_boxagent.files import llama_server, retry, sources
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.files.work import in_thread

NAMES = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K.gguf",
    "mmproj-m-F16.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]
DATA = random.Random(1).randbytes(3_000_000)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m-Q4_K.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q8_0", sorted(NAMES[-2:])),
    ],
)
def test_a_quant_names_its_files(quant, files):
    assert sources.choose(HubSource("org/repo", quant), NAMES) == ["mmproj-m-F16.gguf", *files]


def test_a_missing_quant_lists_the_others():
    with pytest.raises(SetupError, match=r"no Q2_K quant.*m-Q4_K_M"):
        sources.choose(HubSource("org/repo", "Q2_K"), NAMES)


@pytest.mark.parametrize("source", ["hf:repo", "hf:../x", "hf:org/..", "hf:a/b:../c", "hf:a/b/c"])
def test_a_hub_source_is_never_a_path(source):
    with pytest.raises(SetupError, match="hf:org/repo"):
        sources.parse(source, Path())


@pytest.fixture
async def hub(cluster, monkeypatch):
    files = {"a/m-00001-of-00002.gguf": DATA, "a/m-00002-of-00002.gguf": b"tail"}
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    return hub


async def obtain(tmp_path, source="hf:org/repo", progress=lambda *_: None):
    files = await in_thread(partial(sources.obtain, source, tmp_path / "models"), progress)
    return files.parts[0]


async def test_a_split_model_is_fetched_whole_and_then_needs_no_network(hub, tmp_path):
    reports = []
    path = await obtain(tmp_path, progress=lambda *report: reports.append(report[1:]))
    assert path.read_bytes() == DATA
    assert path.with_name("m-00002-of-00002.gguf").read_bytes() == b"tail"
    assert len(reports) > 3
    assert reports[-1] == (len(DATA) + 4, len(DATA) + 4)
    await hub.stop()
    assert await obtain(tmp_path) == path


async def test_a_broken_download_goes_on_where_it_stopped(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE_S", 0)
    hub.break_after = 1_000_000
    with pytest.raises(SetupError, match="Could not download org/repo"):
        await obtain(tmp_path)
    hub.break_after, hub.ranges = None, []
    assert (await obtain(tmp_path)).read_bytes() == DATA
    assert hub.ranges == [1_000_000, 0]


async def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.damage = True
    with pytest.raises(SetupError, match="damaged"):
        await obtain(tmp_path)
    hub.damage = False
    assert (await obtain(tmp_path)).read_bytes() == DATA


async def test_a_full_disk_is_noticed_before_the_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SetupError, match="TOKENROOM_MODEL_DIR"):
        await obtain(tmp_path)
    assert hub.ranges == []


async def test_an_unknown_repository_is_named(hub, tmp_path):
    with pytest.raises(SetupError, match="does not give out org/other"):
        await obtain(tmp_path, "hf:org/other")


def test_a_llama_server_on_the_path_is_used_and_nothing_is_fetched(tmp_path, monkeypatch):
    (tmp_path / "llama-server").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert llama_server.obtain(None, tmp_path / "cache", None) == tmp_path / "llama-server"
    assert not (tmp_path / "cache").exists()


async def test_a_vision_projector_comes_with_its_model(hub, tmp_path):
    hub.files = {"m.gguf": b"m", "mmproj-BF16.gguf": b"b", "mmproj-F16.gguf": b"f"}
    files = await in_thread(partial(sources.obtain, "hf:org/repo", tmp_path), lambda *_: None)
    assert files.projector.read_bytes() == b"f"


def test_a_local_model_gets_only_a_projector_that_is_plainly_its_own(tmp_path):
    for name in ("a.gguf", "b.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert sources.obtain("a.gguf", tmp_path, None).projector == tmp_path / "mmproj-a.gguf"
    assert sources.obtain("b.gguf", tmp_path, None).projector is None


async def test_downloads_use_the_proxy_variables(hub, tmp_path, commands):
    fetch = "from pathlib import Path; from tokenroom_boxagent.files import sources; "
    fetch += "sources.obtain('hf:org/repo', Path('models'), lambda *_: None)"
    # The endpoint is a closed port, so only the proxy, which is our scripted hub, can answer.
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "http_proxy": hub.url}
    done = await asyncio.to_thread(
        commands.run, "-c", fetch, program=(sys.executable,), no_proxy="", **variables
    )
    assert done.returncode == 0, done.stderr
    assert len(list((tmp_path / "models").rglob("*.gguf"))) == 2
