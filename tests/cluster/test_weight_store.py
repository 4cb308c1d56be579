"""A box knows the library's weights by their content, and fetches them from Hugging Face."""

import asyncio
import hashlib
import os
import shutil

import pytest

from tests.support import llama_server
from tests.support.hub import ScriptedHub
from tests.support.stores import holder, quiet, stored_on, write_model
from tests.support.waiting import stop, until
from tests.support.whisper_model import integers
from tokenroom import BadRequestError, ForbiddenError
from tokenroom_boxagent.files import preview, retry
from tokenroom_boxagent.weights import holdings
from tokenroom_protocol.errors import SetupError

SOURCE = "hf:org/repo"


@pytest.fixture
async def box(cluster, tmp_path):
    cluster.limit(search_s=0.05, box_silence_s=0.5)
    await cluster.start(boxes=0)
    return await holder(cluster, "b", llama_server=llama_server.install(tmp_path))


@pytest.fixture
async def hub(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.01)
    names = ["mmproj-F16.gguf", "q/m-Q4_K_M-00001-of-00002.gguf", "q/m-Q4_K_M-00002-of-00002.gguf"]
    files = {n: write_model(tmp_path / "hub" / n, seed=n).read_bytes() for n in names}
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    hub.model = [files[name] for name in names[1:] + names[:1]]
    return hub


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are hashed."""
    names, real = [], holdings.hash_file
    monkeypatch.setattr(holdings, "hash_file", lambda p, _: names.append(p.name) or real(p, quiet))
    return names


async def test_a_split_model_with_a_projector_is_hashed_once_even_across_a_restart(
    cluster, box, hashed
):
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"]
    contents = [write_model(box.models / name, seed=name).read_bytes() for name in names]
    weights = await box.store.describe(names[1], quiet)
    assert [(file.name, file.size, file.sha256) for file in weights.files] == [
        (name, len(data), hashlib.sha256(data).hexdigest())
        for name, data in zip(names, contents, strict=True)
    ]
    assert weights.projector.name == names[2]
    assert await box.contents(weights) == contents

    await stop(box.running.task)
    box = await holder(cluster, "b")
    box.store.offer([weights])
    await until(lambda: box.store.has(weights))
    assert hashed == names


@pytest.mark.parametrize("content", [b"", b"\xff", b"version = 9", b"files = 3", b"files.a = []"])
async def test_a_damaged_index_is_rebuilt(cluster, content):
    await cluster.start(boxes=0)
    index = cluster.home / "boxes" / "b" / holdings.INDEX_FILE
    index.parent.mkdir(parents=True)
    index.write_bytes(content)
    box = await holder(cluster, "b")
    write_model(box.models / "m.gguf")
    (weights,) = await box.share("m.gguf")
    assert weights.parts[0].sha256 in index.read_text()


async def test_only_a_model_in_the_boxs_folders_is_described(box, tmp_path):
    outside = write_model(tmp_path / "outside.gguf")
    (box.models / "link.gguf").symlink_to(outside)
    (box.models / "notes.gguf").write_text("a secret")
    for source in (str(outside), "link.gguf", "../../outside.gguf"):
        with pytest.raises(ForbiddenError):
            await box.store.describe(source, quiet)
    for source, why in (("notes.gguf", "not a GGUF"), ("gone.gguf", "no file")):
        with pytest.raises(SetupError, match=why):
            await box.store.describe(source, quiet)


async def test_it_notices_a_file_appear_change_and_vanish_under_any_name(box, hashed):
    original = write_model(box.models / ".odd näme")
    (weights,) = await box.share(original.name)
    data, seen = original.read_bytes(), []
    await until(lambda: box.store._announced)
    box.store.on_change = lambda: seen.append(box.store.has(weights))
    write_model(box.models / "other-size.gguf", size=200_000)

    original.unlink()
    await until(lambda: seen == [False])
    renamed = write_model(box.models / "deep" / "renamed.gguf")
    await until(lambda: seen == [False, True])
    assert await box.contents(weights) == [data]
    renamed.write_bytes(data[::-1])
    await until(lambda: seen == [False, True, False])
    assert "other-size.gguf" not in hashed
    with pytest.raises(SetupError, match=r"No other box in the room has it\. Start a box"):
        await box.store.obtain(weights, quiet)
    assert not list(box.models.rglob(".tokenroom-download.toml"))


async def test_a_pin_of_verified_weights_outlives_a_restart_and_the_library(cluster, box, tmp_path):
    path = write_model(box.models / "m.gguf")
    (weights,) = await box.share("m.gguf")
    source = await box.store.obtain(weights, quiet)
    write_model(box.models / "mmproj-m.gguf", seed=1)  # not a part of these weights
    await cluster.order("load", model="m", source=source)
    await stop(box.running.task)
    os.utime(path, (1, 1))

    box = await holder(cluster, "b", llama_server=llama_server.install(tmp_path))
    assert "--mmproj" not in str(await cluster.launch_of("m"))
    assert [link.resolve() for link in (await box.files(source)).paths] == [path]
    write_model(path, seed=2)
    with pytest.raises(SetupError, match="has changed since it was verified"):
        await box.files(source)


async def test_the_hub_describes_without_a_download_and_its_files_are_fetched_once(
    cluster, box, hub
):
    (weights,) = await box.share(SOURCE)
    assert [file.sha256 for file in weights.files] == [
        hashlib.sha256(data).hexdigest() for data in hub.model
    ]
    assert (hub.sent, box.store.has(weights)) == (0, False)

    assert await asyncio.gather(box.contents(weights), box.contents(weights)) == [hub.model] * 2
    assert box.store.has(weights)
    assert [(m.model, m.source) for m in await stored_on(cluster, "b")] == [("m-Q4_K_M", SOURCE)]
    await cluster.order("load", model="m", source=SOURCE)
    assert hub.sent == weights.size
    with pytest.raises(BadRequestError, match="pinned as 'm'"):
        await cluster.order("remove", source=f"sha256:{weights.digest}")


async def test_a_cancelled_download_shows_its_progress_and_resumes(cluster, box, hub):
    (weights,) = await box.share(SOURCE)
    hub.pause_at = 200_000
    hub.go.clear()
    first, second = (cluster.run(box.store.obtain(weights, quiet)) for _ in range(2))
    await until(lambda: box.partial_bytes > 100_000)
    _, status = await cluster.operator()
    (transfer,) = status.status.detail.transfers
    assert (transfer.source, transfer.origin, transfer.total) == (SOURCE, "Hugging Face", 900_000)

    await stop(first)
    assert box.store.transfers
    await stop(second)
    assert not box.store.transfers
    hub.go.set()
    assert await box.contents(weights) == hub.model
    assert hub.sent < weights.size + 110_000


async def test_a_download_outlasts_the_hubs_hiccups(box, hub):
    (weights,) = await box.share(SOURCE)
    hub.listing_refusals, hub.refusals = [(429, {})], [(503, {}), None, (429, {})]
    assert await box.contents(weights) == hub.model


async def test_what_the_hub_sends_must_match_the_library(box, hub):
    (weights,) = await box.share(SOURCE)
    hub.damage = True
    with pytest.raises(SetupError, match="does not have the library's SHA-256"):
        await box.store.obtain(weights, quiet)
    assert (box.whole_files, hub.sent) == ([], 300_000)

    hub.damage = False
    hub.files["mmproj-F16.gguf"] = hub.model[0][::-1]
    with pytest.raises(SetupError, match=r"has changed on Hugging Face.*Add the model"):
        await box.store.obtain(weights, quiet)
    hub.files["mmproj-F16.gguf"] = hub.model[2]
    assert await box.contents(weights) == hub.model


async def test_another_version_in_the_downloads_folder_is_left_alone(box, hub):
    (weights,) = await box.share(SOURCE)
    theirs = write_model(box.models / "org/repo/default" / weights.parts[0].name, seed=9)
    before = theirs.read_bytes()
    assert await box.contents(weights) == hub.model
    assert (list(theirs.parent.iterdir()), theirs.read_bytes()) == ([theirs], before)


async def test_a_speech_model_is_described_and_stays_one(box):
    path = box.models / "ggml-tiny.bin"
    sizes, tensor = integers(1, 1, 1, 1, 1, 1, 1, 1, 1, 80, 0), integers(1, 0, 0, 1, 0)
    path.write_bytes(b"lmgg" + sizes + integers(0, 0, 0) + tensor * 50)
    (weights,) = await box.share(path.name)
    source = await box.store.obtain(weights, quiet)
    os.utime(path, (1, 1))
    assert preview.is_whisper(source, box.store._folders, quiet)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match="cut short"):
        await box.store.describe(path.name, quiet)


async def test_the_starter_is_described_from_its_built_file(box, starter):
    shutil.copytree(starter.parent, box.models.joinpath(*starter.parts[-4:-1]))
    (weights,) = await box.share("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    assert weights.parts[0].sha256 == hashlib.sha256(starter.read_bytes()).hexdigest()
