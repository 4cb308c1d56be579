"""A box lists the models of Ollama, LM Studio and others, and uses them in place."""

import fcntl
import hashlib
import json
import shutil

import pytest

from tests.support import llama_server
from tests.support.cluster import TOKEN
from tests.support.hub import ScriptedHub
from tests.support.stores import holder, quiet, write_model
from tests.support.waiting import until
from tokenroom import BadRequestError, ForbiddenError
from tokenroom_boxagent.files import model_folders
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_cli.settings import Settings


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A user's home folder, with nothing of the real one."""
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(model_folders, "OLLAMA_SERVICE_FOLDERS", [tmp_path / "user" / "service"])
    return tmp_path / "user"


@pytest.fixture
async def start(cluster, user, tmp_path):
    await cluster.start(boxes=0)
    program = llama_server.install(tmp_path)
    usual = {"find_models": True, "model_paths": [user / "nas"], "llama_server": program}
    return lambda **changes: holder(cluster, "b", **usual | changes)


def write_blob(folder, prefix, seed):
    new = write_model(folder / "new", seed=seed)
    return new.rename(folder / (prefix + hashlib.sha256(new.read_bytes()).hexdigest()))


def pull_with_ollama(folder, manifest, *kinds):
    blobs = [write_blob(folder / "blobs", "sha256-", manifest + kind) for kind in kinds]
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob.name.replace("-", ":")}
        for kind, blob in zip(kinds, blobs, strict=True)
    ]
    path = folder / "manifests" / manifest
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"layers": layers}))
    return blobs


def cache_from_hub(user, name):
    repo = user / ".cache/huggingface/hub/models--org--repo"
    link = repo / "snapshots" / ("0" * 40) / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../blobs/{write_blob(repo / 'blobs', '', name).name}")
    return link


def picture_of(folder):
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


async def found(cluster):
    _, box = await cluster.operator()
    return {model.source: (model.owner, model.size) for model in box.status.detail.found}


async def test_each_programs_models_are_listed_loaded_and_left_alone(cluster, user, start):
    ollama = user / ".ollama/models"
    pull_with_ollama(ollama, "registry.ollama.ai/library/qwen3/8b", "template", "model")
    pull_with_ollama(user / "service", "hf.co/org/Repo/Q8_0", "model", "projector")
    studio = write_model(user / "elsewhere/org/repo/s.gguf")
    write_model(studio.with_name("mmproj-F16.gguf"))
    (user / ".lmstudio").mkdir()
    settings = json.dumps({"downloadsFolder": str(user / "elsewhere")})
    (user / ".lmstudio/settings.json").write_text(settings)
    parts = [write_model(user / f"nas/big-0000{n}-of-00002.gguf") for n in (1, 2)]
    expected = {
        "ollama:qwen3:8b": ("Ollama", 300_000),
        "ollama:hf.co/org/Repo:Q8_0": ("Ollama", 600_000),
        str(studio): ("LM Studio", 600_000),
        str(cache_from_hub(user, "h.gguf")): ("Hugging Face", 300_000),
        str(write_model(user / ".cache/llama.cpp/l.gguf")): ("llama.cpp", 300_000),
        str(parts[0]): (str(user / "nas"), 600_000),
    }
    before, box = picture_of(user), await start()
    assert await until(lambda: found(cluster)) == expected

    for source, (_, size) in expected.items():
        weights = await box.store.describe(source, quiet)
        files = await box.files(await box.store.obtain(weights, quiet))
        assert weights.size == size
        assert all(path.resolve().is_relative_to(user) for path in files.paths)
        with pytest.raises(BadRequestError, match="deletes only what it downloaded"):
            await cluster.order("remove", source=source)
    assert await cluster.fit(source="ollama:QWEN3:8b")
    await cluster.order("load", model="m", source="ollama:hf.co/org/Repo:Q8_0")
    assert "--mmproj" in str(await cluster.launch_of("m"))
    assert (picture_of(user), list(box.models.iterdir())) == (before, [])


async def test_the_variables_of_those_programs_move_their_folders(
    cluster, user, start, monkeypatch
):
    pull_with_ollama(user / "o", "registry.ollama.ai/me/tuned/latest", "model")
    cached = write_model(user / "h/hub/models--a--b/snapshots/1/c.gguf")
    monkeypatch.setenv("OLLAMA_MODELS", "~/o")
    monkeypatch.setenv("HF_HOME", str(user / "h"))
    box = await start()
    assert list(await until(lambda: found(cluster))) == ["ollama:me/tuned:latest", str(cached)]
    weights = await box.store.describe("ollama:me/tuned", quiet)
    assert weights.parts[0].name == "me-tuned.gguf"


async def test_finding_can_be_turned_off_and_the_list_is_bounded(cluster, user, start):
    cluster.limit(found_models=2, search_entries=4)
    pull_with_ollama(user / ".ollama/models", "registry.ollama.ai/library/a/b", "model")
    paths = [write_model(user / f"nas/{n}.gguf", seed=n) for n in range(4)]
    box = await start(find_models=False)
    assert list(await until(lambda: found(cluster))) == list(map(str, paths[:2]))
    assert box.store._holdings.listing() == {300_000: paths[:3]}
    with pytest.raises(BadRequestError, match="finds no GGUF model 'a:b' in Ollama's folders"):
        await cluster.order("load", model="m", source="ollama:a:b")


async def test_nothing_else_is_listed_or_reached(cluster, user, start):
    secret, ollama = write_model(user / "private/secret.gguf"), user / ".ollama/models"
    good = write_model(user / "nas/good.gguf", seed=1)
    (user / "nas/link.gguf").symlink_to(secret)
    (user / "nas/folder").symlink_to(secret.parent)
    write_model(user / "nas/half-00001-of-00002.gguf")
    write_model(user / "nas/pytorch_model.bin")
    write_model(user / "nas/odd.gguf").rename(user / "nas/odd-\udcff.gguf")
    (blob,) = pull_with_ollama(ollama, "registry.ollama.ai/library/linked/latest", "model")
    blob.unlink()
    blob.symlink_to(secret)
    pull_with_ollama(ollama, "registry.ollama.ai/library/unfinished/latest", "model")[0].unlink()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"../{secret}"}
    for tag, text in enumerate(["{", "[]", '{"layers": [1]}', json.dumps({"layers": [layer]})]):
        (ollama / f"manifests/registry.ollama.ai/library/linked/{tag}").write_text(text)
    await start()
    assert list(await until(lambda: found(cluster))) == [str(good)]

    outside = ["private/secret.gguf", "nas/link.gguf", "nas/folder/secret.gguf", "nas/../x.gguf"]
    for source in ["ollama:linked", *(f"{user}/{path}" for path in outside)]:
        with pytest.raises(ForbiddenError, match="TOKENROOM_MODEL_PATHS"):
            await cluster.order("load", model="m", source=source)
    for source in ("ollama:linked:3", "ollama:../../../private/secret.gguf", "ollama:"):
        with pytest.raises(BadRequestError, match="finds no GGUF model"):
            await cluster.order("load", model="m", source=source)


async def test_a_blob_counts_as_the_librarys_file_only_if_its_content_is(cluster, user, start):
    cluster.limit(search_s=0.05)
    (blob,) = pull_with_ollama(user / "service", "registry.ollama.ai/library/a/b", "model")
    other = await holder(cluster, "other")
    data = shutil.copy(blob, other.models / "m.gguf").read_bytes()
    weights = await other.store.describe("m.gguf", quiet)
    blob.write_bytes(data[::-1])
    box = await start()
    box.store.offer([weights])
    await until(lambda: blob in box.store._holdings._index)
    assert not box.store.has(weights)
    blob.write_bytes(data)
    await until(lambda: box.store.has(weights))


async def test_what_the_hubs_cache_holds_is_not_downloaded_again(cluster, user, start, monkeypatch):
    cached = cache_from_hub(user, "m-Q4_K_M.gguf")
    projector = write_model(user / "p").read_bytes()
    files = {cached.name: cached.read_bytes(), "mmproj-F16.gguf": projector}
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    before, box = picture_of(user), await start()

    model = await box.files("hf:org/repo")
    assert (model.parts[0].resolve(), hub.sent) == (cached.resolve(), len(projector))
    assert model.projector.read_bytes() == projector
    with cached.open() as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        assert "frees 0 MB" in await cluster.order("remove", source="hf:org/repo")
    assert (box.whole_files, picture_of(user)) == ([], before)

    await box.files("hf:org/repo")
    cached.resolve().unlink()
    assert (await box.files("hf:org/repo")).parts[0].read_bytes() == files[cached.name]


async def test_the_hubs_cache_serves_while_the_hub_does_not(cluster, user, start, monkeypatch):
    cached = cache_from_hub(user, "m-Q8_0.gguf")
    hub = await cluster.engine(ScriptedHub, files={})
    hub.stand_in(monkeypatch)
    hub.listing_refusals = [(503, {})] * 20
    await start()
    await cluster.order("load", model="m", source="hf:org/repo:q8_0")
    assert str(cached) in str(await cluster.launch_of("m"))
    with pytest.raises(BadRequestError, match="Could not download"):
        await cluster.order("load", model="m", source="hf:org/repo:Q4_0")


@pytest.mark.slow
async def test_status_points_to_the_list(cluster, user, start, commands):
    path = write_model(user / "nas/m.gguf")
    await start()
    await until(lambda: found(cluster))
    commands.environment = {"RVS_URL": cluster.url, "RVS_TOKEN": TOKEN}
    assert "can use 1 model of other" in (await run_in_thread(commands.run, "status")).stdout
    listed = (await run_in_thread(commands.run, "status", "--found")).stdout.splitlines()[1]
    assert (listed.split()[0], listed.split()[-1]) == ("b", str(path))


@pytest.mark.parametrize("value", ["/a b,/c:d", "/a b:/c:d", " /a b , /c:d:"])
def test_folders_are_separated_by_commas_or_colons(monkeypatch, value):
    monkeypatch.setenv("TOKENROOM_MODEL_PATHS", value)
    assert list(map(str, Settings.load().model_paths)) == ["/a b", "/c:d"]
