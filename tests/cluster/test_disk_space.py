"""A box knows of a full disk before a copy starts, and clears only its own unused downloads."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from tests.support import llama_server
from tests.support.stores import holder, quiet, write_model
from tests.support.waiting import stop, until
from tokenroom_boxagent.files.download_folder import SPARE_BYTES
from tokenroom_boxagent.system import locks
from tokenroom_protocol.errors import SetupError

SIZE = 300_000


@pytest.fixture
async def disk(cluster, tmp_path, monkeypatch):
    """Box `b` has room for three models. Box `a` has `m0` to `m4`, and `big`, as large as two."""
    cluster.limit(weights_hold_s=0.001, search_s=0.05)
    await cluster.start(boxes=0)
    a = await holder(cluster, "a")
    b = await holder(cluster, "b", llama_server=llama_server.install(tmp_path))
    sizes = {f"m{n}": SIZE for n in range(5)} | {"big": 2 * SIZE}
    names = [write_model(a.models / f"{n}.gguf", size, n).name for n, size in sizes.items()]
    library = dict(zip(sizes, await a.share(*names), strict=True))
    b.store.offer(list(library.values()))

    def disk_usage(_):
        used = sum(path.stat().st_size for path in b.models.rglob("*") if path.is_file())
        return SimpleNamespace(free=SPARE_BYTES + 3.1 * SIZE - used)

    async def get(*names):
        return [await b.store.obtain(library[name], quiet) for name in names]

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return SimpleNamespace(a=a, b=b, library=library, get=get)


def held(disk):
    return [name.removesuffix(".gguf") for name in disk.b.whole_files]


async def test_dropped_entries_go_first_and_then_the_least_recently_used(disk):
    await disk.get("m0", "m1", "m2", "m0")
    disk.b.store.offer([weights for name, weights in disk.library.items() if name != "m2"])
    await disk.get("m3")
    assert held(disk) == ["m0", "m1", "m3"]
    await disk.get("m4")
    assert held(disk) == ["m0", "m3", "m4"]
    await until(lambda: not disk.b.store.has(disk.library["m1"]))


@pytest.mark.parametrize("use", ["pin", "stopped box's pin", "kept", "locked", "changed"])
async def test_what_is_in_use_or_no_longer_ours_stays(cluster, disk, tmp_path, use):
    source, *_ = await disk.get("m0", "m1", "m2")
    path = (await disk.b.files(source)).parts[0].resolve()
    with contextlib.ExitStack() as stack:
        if use == "pin":
            await cluster.order("load", model="m", source=source)
        elif use == "stopped box's pin":
            program = llama_server.install(tmp_path)
            other = await holder(cluster, "c", model_dir=disk.b.models, llama_server=program)
            await cluster.order("load", node="c", model="m", source=str(path))
            await stop(other.running.task)
        elif use == "kept":
            disk.b.store.keep([disk.library["m0"]])
        elif use == "locked":
            assert locks.try_lock(path, stack, shared=True)
        else:
            write_model(path, SIZE - 1)
        await disk.get("m3")
    assert held(disk) == ["m0", "m2", "m3"]


async def test_nothing_is_cleared_or_sent_unless_that_makes_room(disk):
    write_model(disk.b.models / "own.gguf", 2 * SIZE, seed="own")
    await disk.get("m0")
    with pytest.raises(SetupError, match=r"'big.gguf' needs 68 MB, but .* TOKENROOM_MODEL_DIR"):
        await disk.get("big")
    assert (held(disk), disk.b.partial_bytes) == (["m0", "own"], 0)


async def test_nothing_is_cleared_for_weights_that_nobody_has(disk):
    await disk.get("m0", "m1", "m2")
    disk.a.store.offer([])
    with pytest.raises(SetupError, match="No other box"):
        await disk.get("m3")
    assert held(disk) == ["m0", "m1", "m2"]


async def test_two_copies_do_not_count_on_the_same_room(cluster, disk):
    write_model(disk.b.models / "own.gguf", 2 * SIZE, seed="own")
    disk.a.running.line.bytes_per_s = 500_000
    first = asyncio.create_task(disk.get("m0"))
    await until(lambda: disk.b.partial_bytes)
    with pytest.raises(SetupError, match="Make room"):
        await disk.get("m1")
    await first


async def test_what_was_just_obtained_is_kept_for_its_load(cluster, disk):
    await stop(disk.b.running.task)
    cluster.limit(weights_hold_s=60)
    b = await holder(cluster, "b")
    for name in ("m0", "m1", "m2"):
        await b.store.obtain(disk.library[name], quiet)
    with pytest.raises(SetupError, match="Make room"):
        await b.store.obtain(disk.library["m3"], quiet)
