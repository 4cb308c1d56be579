import asyncio
import random
import shutil
import sys
import time
from email.utils import formatdate
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.hub import ScriptedHub
from tests.support.ports import free_port
from tests.support.waiting import stop, until
from tokenroom import SetupError
from tokenroom_boxagent.files import huggingface as hub_client
from tokenroom_boxagent.files import quant_choice, retry, sources
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.system.threads import run_with_progress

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
    assert quant_choice.choose("org/repo", quant, NAMES) == ["mmproj-m-F16.gguf", *files]


def test_a_missing_quant_lists_the_others():
    with pytest.raises(SetupError, match=r"no Q2_K quant.*m-Q4_K_M"):
        quant_choice.choose("org/repo", "Q2_K", NAMES)


COMPANIONS = [
    *(f"{head}-big-20b-Q8_0.gguf" for head in ("eagle3", "mtp", "dflash", "dspark")),
    "big-20b-EAGLE3-Q4_K_M.gguf",
    "MTP/big-20b-MTP-Q8_0.gguf",
    "imatrix.gguf",
    "big-20b-BF16.imatrix.gguf",
]


@pytest.mark.parametrize("companion", COMPANIONS)
def test_a_companion_file_is_never_taken_for_the_model(companion):
    names = [companion, "big-20b-MXFP4.gguf"]
    assert quant_choice.choose("org/repo", None, names) == ["big-20b-MXFP4.gguf"]
    for quant in ("Q8_0", "Q4_K_M", "BF16"):
        with pytest.raises(SetupError, match="it has big-20b-MXFP4"):
            quant_choice.choose("org/repo", quant, names)


@pytest.mark.parametrize("tag", ["eagle3", "eagle3-big-20b-Q8_0"])
def test_a_draft_head_can_be_named_and_comes_without_the_projector(tag):
    names = ["big-20b-MXFP4.gguf", "mmproj-F16.gguf", "eagle3-big-20b-BF16.gguf", *COMPANIONS[:4]]
    assert quant_choice.choose("org/repo", tag, names) == ["eagle3-big-20b-Q8_0.gguf"]


@pytest.mark.parametrize("quant", [None, "Q8_0"])
@pytest.mark.parametrize("name", ["m-MTP-Q8_0.gguf", "m-Q8_0-imatrix.gguf", "eagle3-m-Q8_0.gguf"])
def test_a_repository_with_only_such_a_name_still_gives_it(name, quant):
    assert quant_choice.choose("org/repo", quant, ["imatrix.gguf", name]) == [name]


def test_when_in_doubt_the_choices_are_listed():
    with pytest.raises(SetupError, match=r"m-IQ3_M, m-MXFP4, mtp-m-Q8_0 \(a draft head\)"):
        quant_choice.choose("org/repo", None, ["m-MXFP4.gguf", "m-IQ3_M.gguf", "mtp-m-Q8_0.gguf"])


@pytest.mark.parametrize("source", ["hf:repo", "hf:../x", "hf:org/..", "hf:a/b:../c", "hf:a/b/c"])
def test_a_hub_source_is_never_a_path(source):
    with pytest.raises(SetupError, match="hf:org/repo"):
        sources.parse(source, ModelFolders(Path()))


@pytest.fixture
async def hub(cluster, monkeypatch):
    files = {"a/m-00001-of-00002.gguf": DATA, "a/m-00002-of-00002.gguf": b"tail"}
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    return hub


async def obtain(tmp_path, source="hf:org/repo", progress=lambda *_: None):
    files = await run_with_progress(
        partial(sources.obtain, source, ModelFolders(tmp_path / "models")), progress
    )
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
    monkeypatch.setattr(retry, "GIVE_UP_AFTER_S", 0)
    hub.break_after = 1_000_000
    with pytest.raises(SetupError, match="Could not download org/repo"):
        await obtain(tmp_path)
    hub.break_after, hub.ranges = None, []
    assert (await obtain(tmp_path)).read_bytes() == DATA
    assert hub.ranges == [1_000_000, 0]


@pytest.fixture
def clock(monkeypatch):
    """Lets the pauses between tries pass at once, and adds them up in `now`."""
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 1e-6))
    monkeypatch.setattr(retry, "time", clock)
    return clock


async def test_a_cut_download_waits_out_minutes_of_refusals_and_resumes(hub, tmp_path, clock):
    hub.files, hub.break_after = {"m.gguf": DATA}, 1_000_000
    hub.refusals = [None, *[(429, {"Retry-After": "100"})] * 3, (503, {})]
    tasks = set()

    def progress(task, *_):
        tasks.add(task)
        if "waiting" in task:
            hub.break_after = None

    assert (await obtain(tmp_path, progress=progress)).read_bytes() == DATA
    assert (hub.ranges, hub.sent) == ([0, *[1_000_000] * 5], len(DATA))
    assert 300 < clock.now < 320
    assert "Downloading org/repo (waiting to try again)" in tasks


@pytest.mark.parametrize("ignores_ranges", [False, True])
async def test_a_download_that_gets_no_further_gives_up(hub, tmp_path, clock, ignores_ranges):
    hub.break_after, hub.ignores_ranges = 1000, ignores_ranges
    with pytest.raises(SetupError, match="Could not download org/repo"):
        await obtain(tmp_path)
    assert 500 < clock.now < 601
    assert len(hub.ranges) < 50


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        *(((status, {}), "does not give out") for status in (401, 403, 404)),
        ((400, {}), "Check the name"),
        ((429, {"Retry-After": "86400"}), "Try again later"),
    ],
)
async def test_a_refusal_that_will_not_pass_fails_at_once(hub, tmp_path, clock, refusal, words):
    hub.refusals = [refusal]
    with pytest.raises(SetupError, match=words):
        await obtain(tmp_path)
    assert (hub.ranges, clock.now) == ([0], 0)


async def test_without_a_network_the_first_request_fails_at_once(hub, tmp_path, clock):
    await hub.stop()
    with pytest.raises(SetupError, match="Check the network"):
        await obtain(tmp_path)
    assert clock.now == 0


async def test_a_rate_limit_on_the_list_of_files_is_waited_out(hub, tmp_path, clock):
    hub.listing_refusals = [(429, {"RateLimit": '"api";r=0;t=55'})]
    assert (await obtain(tmp_path)).read_bytes() == DATA
    assert clock.now == pytest.approx(55, abs=0.1)


def test_retry_after_may_be_a_date_or_nonsense():
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    assert 30 < retry.asked_wait_s({"Retry-After": in_a_minute}) <= 60
    assert {retry.asked_wait_s({"Retry-After": text}) for text in ("", "-1", "nan", "soon")} == {0}


async def test_a_download_can_be_stopped_while_it_waits(hub, tmp_path):
    hub.refusals, tasks = [(429, {"Retry-After": "500"})], []
    waiting = asyncio.create_task(obtain(tmp_path, progress=lambda task, *_: tasks.append(task)))
    await until(lambda: any("waiting" in task for task in tasks))
    await stop(waiting)
    async with asyncio.timeout(30):  # the stopped one has let go of the folder
        assert (await obtain(tmp_path)).read_bytes() == DATA


async def test_even_the_first_request_has_a_range_as_huge_files_need(hub, tmp_path):
    hub.needs_range = True
    assert (await obtain(tmp_path)).read_bytes() == DATA


@pytest.mark.parametrize("ignores_ranges", [False, True])
async def test_part_of_a_remote_file_is_read_without_a_download(hub, tmp_path, ignores_ranges):
    hub.files = {"m.gguf": DATA, "mmproj-F16.gguf": b"f"}
    projector, file = await asyncio.to_thread(hub_client.find_model, "org/repo", None, print)
    assert (projector.name, file.name, file.size) == ("mmproj-F16.gguf", "m.gguf", len(DATA))
    # A reader that wanted more than it needs would wait at this pause.
    hub.ignores_ranges, hub.pause_at = ignores_ranges, 1_000_000
    read = partial(asyncio.to_thread, hub_client.read_range, file, progress=print)
    assert await read(100_000, 200_000) == DATA[100_000:300_000]
    assert ignores_ranges or hub.sent == 200_000
    hub.go.set()
    assert await read(len(DATA) - 5, 100) == DATA[-5:]
    assert await read(len(DATA), 100) == b""
    hub.refusals = [(403, {})]
    with pytest.raises(SetupError, match="does not give out org/repo"):
        await read(0, 10)


async def test_only_a_whole_model_counts_as_on_disk(hub, tmp_path):
    models = tmp_path / "models"
    assert (
        sources.on_disk("hf:org/repo", ModelFolders(models))
        is sources.on_disk("a.gguf", ModelFolders(models))
        is None
    )
    path = await obtain(tmp_path)
    await hub.stop()
    whole = sources.on_disk("hf:org/repo", ModelFolders(models))
    assert (whole.parts[0], sources.on_disk(str(path), ModelFolders(models))) == (path, whole)
    whole.parts[1].unlink()
    assert (
        sources.on_disk("hf:org/repo", ModelFolders(models))
        is sources.on_disk(str(path), ModelFolders(models))
        is None
    )


async def test_a_download_overwrites_no_link_of_the_users(hub, tmp_path):
    link = tmp_path / "models" / "org" / "repo" / "default" / "m-00002-of-00002.gguf"
    link.parent.mkdir(parents=True)
    link.symlink_to(tmp_path / "unplugged")
    with pytest.raises(SetupError, match="is a link"):
        await obtain(tmp_path)
    assert link.is_symlink()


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


async def test_a_vision_projector_comes_with_its_model(hub, tmp_path):
    hub.files = {"m.gguf": b"m", "mmproj-BF16.gguf": b"b", "mmproj-F16.gguf": b"f"}
    files = await run_with_progress(
        partial(sources.obtain, "hf:org/repo", ModelFolders(tmp_path)), lambda *_: None
    )
    assert files.projector.read_bytes() == b"f"


def test_a_local_model_gets_only_a_projector_that_is_plainly_its_own(tmp_path):
    for name in ("a.gguf", "b.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert (
        sources.obtain("a.gguf", ModelFolders(tmp_path), None).projector
        == tmp_path / "mmproj-a.gguf"
    )
    assert sources.obtain("b.gguf", ModelFolders(tmp_path), None).projector is None


async def test_downloads_use_the_proxy_variables(hub, tmp_path, commands):
    fetch = "from pathlib import Path; from tokenroom_boxagent.files import sources; "
    fetch += "sources.obtain('hf:org/repo', sources.ModelFolders(Path('models')), lambda *_: None)"
    # The endpoint is a closed port, so only the proxy, which is our scripted hub, can answer.
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "http_proxy": hub.url}
    done = await asyncio.to_thread(
        commands.run, "-c", fetch, program=(sys.executable,), no_proxy="", **variables
    )
    assert done.returncode == 0, done.stderr
    assert len(list((tmp_path / "models").rglob("*.gguf"))) == 2
