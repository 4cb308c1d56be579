"""`remove` deletes what tokenroom downloaded, as it was confirmed, and nothing else."""

import os
import shutil

import pytest

from tests.support import llama_server
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.waiting import until
from tokenroom import BadRequestError
from tokenroom_boxagent.files.download_folder import RECORD_FILE
from tokenroom_gateway.console import box_views

SOURCE = "hf:org/repo"


@pytest.fixture
async def models(cluster, tmp_path, monkeypatch):
    """The model folder of a running box. The hub has two quants of 3 MB."""
    await cluster.start(boxes=0)
    weights = write_gguf(tmp_path / "models" / "own.gguf").read_bytes().ljust(3_000_000, b"\0")
    files = {"m-Q4_K_M.gguf": weights, "m-Q8_0.gguf": weights}
    (await cluster.engine(ScriptedHub, files=files)).stand_in(monkeypatch)
    await cluster.own_box(
        model_dir=tmp_path / "models", llama_server=llama_server.install(tmp_path)
    )
    return tmp_path / "models"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


async def load_once(cluster, model, source):
    await cluster.order("load", model=model, source=source)
    await cluster.order("unload", model=model)


async def rows(cluster):
    """The console's list of models on disk, with whether each has a Remove button."""
    _, box = await cluster.operator()
    return {row["model"]: row["removable"] for row in box_views.boxes([box], None)[0]["stored"]}


async def test_a_users_own_file_stays_and_is_pointed_out(cluster, models):
    await load_once(cluster, "mine", "own.gguf")
    for order in ({"model": "own.gguf"}, {"model": "mine"}, {"source": "own.gguf"}):
        with pytest.raises(BadRequestError, match=f"left {models / 'own.gguf'} alone"):
            await cluster.order("remove", **order)
    assert await rows(cluster) == {"mine": False}
    (models / "own.gguf").unlink()
    assert await rows(cluster) == {}


@pytest.mark.slow
async def test_a_users_files_and_links_in_a_downloads_folder_stay(cluster, models):
    await load_once(cluster, "m", SOURCE)
    folder = models / "org" / "repo" / "default"
    write_gguf(folder / "a-faulty-Q4_K_M.gguf")
    write_gguf(folder / "tuned" / "x.gguf")
    (folder / "link").symlink_to(models / "own.gguf")
    await load_once(cluster, "m", SOURCE)  # the download serves, not the file that sorts first
    assert await rows(cluster) == {"m": True}

    said = await cluster.order("remove", model="m")
    assert "frees 3 MB" in said
    assert said.endswith("a-faulty-Q4_K_M.gguf, link, tuned.")
    with pytest.raises(BadRequestError, match="Nothing was deleted"):
        await cluster.order("remove", model=SOURCE)
    assert names_in(folder) == {RECORD_FILE, "a-faulty-Q4_K_M.gguf", "link", "tuned"}
    assert (folder / "tuned" / "x.gguf").exists()
    assert await rows(cluster) == {}


@pytest.mark.parametrize("replace", [shutil.copy, os.symlink])
async def test_a_download_that_the_user_replaced_stays(cluster, models, replace):
    await load_once(cluster, "m", SOURCE)
    (weights := models / "org" / "repo" / "default" / "m-Q4_K_M.gguf").unlink()
    replace(models / "own.gguf", weights)
    await load_once(cluster, "m", SOURCE)
    with pytest.raises(BadRequestError, match=r"Nothing was deleted.*m-Q4_K_M\.gguf"):
        await cluster.order("remove", model="m")
    assert weights.exists()


async def test_bytes_that_a_hard_link_keeps_are_not_called_freed(cluster, models):
    await load_once(cluster, "m", SOURCE)
    (models / "kept.gguf").hardlink_to(models / "org" / "repo" / "default" / "m-Q4_K_M.gguf")
    said = await cluster.order("remove", model="org/repo/default/m-Q4_K_M.gguf")
    assert "frees 0 MB. Hard links elsewhere still hold 3 MB" in said
    assert [path.name for path in sorted(models.rglob("*.gguf"))] == ["kept.gguf", "own.gguf"]


@pytest.mark.slow
async def test_the_confirmed_source_goes_and_an_ambiguous_word_is_refused(cluster, models):
    await load_once(cluster, "a", SOURCE)
    await load_once(cluster, SOURCE, f"{SOURCE}:Q8_0")
    with pytest.raises(BadRequestError, match=f"--source {SOURCE}:Q8_0 or --source {SOURCE}"):
        await cluster.order("remove", model=SOURCE)
    # A box of the first release would delete the wrong one, so the console leaves it out.
    assert await rows(cluster) == {"a": False, SOURCE: True}
    await cluster.order("remove", model=SOURCE, source=SOURCE)
    assert [path.name for path in (models / "org").rglob("*.gguf")] == ["m-Q8_0.gguf"]


async def test_a_model_named_like_a_users_file_is_not_removed_in_its_place(cluster, models):
    await load_once(cluster, "own.gguf", SOURCE)
    with pytest.raises(BadRequestError, match="several"):
        await cluster.order("remove", model="own.gguf")
    with pytest.raises(BadRequestError, match="alone"):
        await cluster.order("remove", model="own.gguf", source="own.gguf")
    assert len(list(models.rglob("*.gguf"))) == 2


async def add_later(path):
    """Writes a model that the file system's coarse clock shows as newer than its neighbours."""
    newest = max(other.lstat().st_ctime_ns for other in path.parent.iterdir())
    await until(lambda: write_gguf(path).stat().st_ctime_ns > newest)


async def test_a_download_of_the_first_release_is_removed_without_its_neighbours(cluster, models):
    folder = models / "org" / "old" / "q8_0"
    for name in ("mmproj-F16.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"):
        write_gguf(folder / name)
    await load_once(cluster, "old", "hf:org/old:Q8_0")  # which leaves no record in the folder
    (folder / ".m-Q8_0.gguf.0123456789ab.part").touch()
    for name in ("mine.gguf", "mmproj-mine.gguf"):
        await add_later(folder / name)
    with pytest.raises(BadRequestError, match="remove hf:org/old:q8_0"):
        await cluster.order("remove", model="org/old/q8_0/m-Q8_0-00001-of-00002.gguf")
    await cluster.order("remove", model="hf:org/old:Q8_0")
    with pytest.raises(BadRequestError, match="Nothing was deleted"):
        await cluster.order("remove", model="hf:org/old:Q8_0")
    assert names_in(folder) == {RECORD_FILE, "mine.gguf", "mmproj-mine.gguf"}


async def test_a_users_file_in_a_folder_named_like_a_download_stays(cluster, models):
    mine = write_gguf(models / "org" / "mine" / "q4_k_m" / "m-Q4_K_M.gguf")
    with pytest.raises(BadRequestError, match=r"Nothing was deleted.*m-Q4_K_M\.gguf"):
        await cluster.order("remove", model="hf:org/mine:Q4_K_M")
    assert names_in(mine.parent) == {mine.name}


@pytest.mark.parametrize("first", ["m.gguf", "m-Q4_K_M.gguf"])
async def test_without_a_record_nothing_doubtful_is_deleted(cluster, models, first):
    folder = write_gguf(models / "org" / "old" / "default" / first).parent
    await load_once(cluster, "old", "hf:org/old")
    await add_later(folder / "mine-Q4_K_M.gguf")
    with pytest.raises(BadRequestError, match="Nothing was deleted"):
        await cluster.order("remove", model="hf:org/old")
    assert names_in(folder) == {first, "mine-Q4_K_M.gguf"}


@pytest.mark.slow
async def test_a_damaged_record_stops_a_removal_but_not_a_load(cluster, models):
    await load_once(cluster, "m", SOURCE)
    (record := models / "org" / "repo" / "default" / RECORD_FILE).write_bytes(bytes(64))
    await load_once(cluster, "m", SOURCE)
    with pytest.raises(BadRequestError, match=r"zero bytes\. Delete it"):
        await cluster.order("remove", model="m")
    record.unlink()
    assert "frees 3 MB" in await cluster.order("remove", model="m")
