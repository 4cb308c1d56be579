"""A box's own whisper-server, which is scripted here: loading, restarting, and fetching it."""

import json
import os
import platform
import signal

import numpy as np
import pytest

from tests.support import llama_server, nvml, whisper, whisper_model
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.nvml import gpu
from tests.support.releases import Releases
from tests.support.waiting import stop, until
from tests.support.whisper import recording
from tokenroom import BadRequestError
from tokenroom_boxagent.builds import conda
from tokenroom_boxagent.builds.whisper import TAG
from tokenroom_common.audio import Decoder

SHORT = recording("one two")
ASSET = "whisper-bin-ubuntu-x64.tar.gz"
CUDA_LOG = "ggml_cuda_init: found 2 CUDA devices:\n" + "".join(
    f"  Device {n}: NVIDIA GeForce RTX 3090, compute capability 8.6\n" for n in range(2)
)


def model(encoder_layers=1, decoder_layers=1):
    """A whole file for whisper.cpp, whose tensors hold one number each."""
    sizes = [2, 1500, 384, 6, encoder_layers, 448, 384, 6, decoder_layers, 80]
    tensors = 11 + 15 * encoder_layers + 24 * decoder_layers
    start = whisper_model.header(sizes, np.zeros((80, 2)), [b"a", b"b"])
    return start + whisper_model.tensor("t", np.zeros(1)) * tensors


@pytest.fixture
async def start(cluster, tmp_path, monkeypatch):
    """Starts a box that has w.bin. It has no llama-server, and conda-forge has nothing."""

    async def unreachable(*_):
        raise OSError("no route")

    monkeypatch.setattr(conda, "_install", unreachable)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    nvml.install(monkeypatch, None)
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "w.bin").write_bytes(model())
    await cluster.start(boxes=0)

    async def start_box(log="", **settings):
        program = whisper.install(tmp_path / "own" / "whisper-server", log)
        settings = {"whisper_server": program, "model_dir": tmp_path / "models"} | settings
        return await cluster.own_box(**settings)

    return start_box


@pytest.fixture
def releases():
    with Releases() as releases:
        yield releases


@pytest.fixture
def publish(releases, tmp_path):
    def add(script=None, name=ASSET):
        script = script or whisper.install(tmp_path / "published").read_text()
        releases.add(TAG, {name: llama_server.archive({"whisper-server": script})})

    return add


async def load(cluster, source="w.bin", **fields):
    return await cluster.order("load", model="w", source=source, **fields)


async def launch_of(cluster):
    await cluster.serving(1, "w")
    return json.loads((await cluster.ask.transcribe(SHORT, model="w", prompt="launch")).text)


def flag(launch, name):
    return launch["flags"][launch["flags"].index(name) + 1]


async def test_load_knows_a_speech_model_by_its_content_and_needs_no_llama_server(
    cluster, start, releases, tmp_path
):
    (tmp_path / "models" / "w.bin").rename(tmp_path / "models" / "misnamed.gguf")
    box = await start(llama_releases=releases.url)
    said = await load(cluster, "misnamed.gguf", options={"threads": 3, "flash_attention": False})
    assert said == "'w' is ready on card cpu, to transcribe."
    launch = await launch_of(cluster)
    assert (flag(launch, "--threads"), flag(launch, "--host")) == ("3", "127.0.0.1")
    assert {"--no-gpu", "--no-flash-attn"} <= {*launch["flags"]}
    assert len(flag(launch, "--request-path")) > 32
    (listed,) = await cluster.ask.models()
    assert (listed.capabilities, listed.size) == (["transcription"], len(model()))
    assert listed.can("translation")
    assert (releases.requests, list(box.box.notices)) == ([], [])


@pytest.mark.slow
async def test_it_returns_after_a_crash_and_a_restart_and_ends_with_unload(cluster, start):
    box = await start()
    await load(cluster)
    first = await launch_of(cluster)
    os.kill(first["pid"], signal.SIGKILL)
    second = await launch_of(cluster)
    assert second["pid"] != first["pid"]
    assert flag(second, "--request-path") != flag(first, "--request-path")
    await stop(box.task)
    await cluster.serving(0, "w")
    await start()
    third = await launch_of(cluster)
    await cluster.order("unload", model="w")
    for launch in (second, third):
        with pytest.raises(ProcessLookupError):
            os.kill(launch["pid"], 0)


async def test_a_transcription_outlasts_an_engine_that_exits_between_its_calls(
    cluster, start, monkeypatch, caplog
):
    await start()
    await load(cluster)
    pids, read = [(await launch_of(cluster))["pid"]], Decoder.read

    async def read_once_the_engine_is_gone(decoder, size):
        if pids:
            os.kill(pids.pop(), signal.SIGKILL)
            await until(lambda: "engine_down" in caplog.text)
        return await read(decoder, size)

    monkeypatch.setattr(Decoder, "read", read_once_the_engine_is_gone)
    result = await cluster.ask.transcribe(SHORT)
    assert (result.text, result.attempts) == ("one two", 2)


@pytest.mark.slow
async def test_what_it_cannot_take_is_refused_and_the_old_model_serves_on(cluster, start, tmp_path):
    await start()
    await load(cluster)
    pid = (await launch_of(cluster))["pid"]
    for fields, flags in [
        ({"ctx": 512, "slots": 2}, "--ctx, --slots"),
        ({"draft": "w.bin"}, "--draft"),
        ({"options": {"embedding": True}}, "--embedding"),
        ({"options": {"ngram": True, "threads": 1}}, "--ngram"),
    ]:
        with pytest.raises(BadRequestError, match=f"a speech model.* Drop {flags}\\.$"):
            await load(cluster, **fields)
    whole = model()
    for content in (whole[:-1], whole[: len(whole) // 2], whole[:48], whole[:48] + b"\xff" * 999):
        (tmp_path / "models" / "cut.bin").write_bytes(content)
        with pytest.raises(BadRequestError, match=r"cut\.bin is cut short or damaged"):
            await load(cluster, "cut.bin")
    assert (await launch_of(cluster))["pid"] == pid


async def test_a_model_with_a_short_decoder_is_not_asked_to_translate(cluster, start, tmp_path):
    (tmp_path / "models" / "turbo.bin").write_bytes(model(encoder_layers=2))
    await start()
    await load(cluster, "turbo.bin")
    await cluster.serving(1, "w")
    with pytest.raises(BadRequestError, match="cannot translate speech"):
        await cluster.ask.transcribe(SHORT, translate=True)


@pytest.mark.slow
async def test_a_chat_model_and_a_speech_model_take_each_others_card(cluster, start, tmp_path):
    write_gguf(tmp_path / "models" / "a.gguf")
    await start(llama_server=llama_server.install(tmp_path))
    for _ in range(2):
        await cluster.order("load", model="a", source="a.gguf")
        assert "--request-path" not in (await cluster.launch_of("a"))["flags"]
        await load(cluster)
        await cluster.serving(1, "w")
        assert (await cluster.ask.transcribe(SHORT)).text == "one two"


async def test_a_download_is_named_fetched_and_removed(cluster, start, tmp_path, monkeypatch):
    files = {"ggml-tiny.bin": model(), "ggml-tiny.en.bin": model(2, 2), "ggml-vad.bin": bytes(99)}
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    await start()
    with pytest.raises(BadRequestError, match=r"hf:org/repo:NAME\. It has tiny, tiny\.en, vad"):
        await load(cluster, "hf:org/repo")
    with pytest.raises(BadRequestError, match=r"neither a GGUF model nor one for whisper\.cpp"):
        await load(cluster, "hf:org/repo:vad")
    assert (await cluster.fit(source="hf:org/repo:tiny.en"))["cpu"].fits
    assert list((tmp_path / "models").glob("org/**/*.bin")) == []
    await load(cluster, "hf:org/repo:tiny.en")
    (path,) = (tmp_path / "models").glob("org/**/*.bin")
    assert flag(await launch_of(cluster), "--model") == str(path)
    assert path.read_bytes() == files["ggml-tiny.en.bin"]
    await cluster.order("unload", model="w")
    await cluster.order("remove", model="w")
    assert not path.exists()


async def test_on_a_gpu_it_must_fit_and_sees_only_its_card(cluster, start, monkeypatch):
    nvml.install(monkeypatch, [gpu("GPU-0", total=300 << 20), gpu("GPU-1")])
    await start(CUDA_LOG)
    fits = await cluster.fit(source="w.bin")
    assert (fits["0"].fits, fits["1"].fits) == (False, True)
    with pytest.raises(BadRequestError, match="will not fit on card 0"):
        await load(cluster, gpu="0")
    with pytest.raises(BadRequestError, match="takes one card"):
        await load(cluster, gpu="0,1")
    await load(cluster, gpu="1")
    launch = await launch_of(cluster)
    assert launch["CUDA_VISIBLE_DEVICES"] == "GPU-1"
    assert not {"--no-gpu", "--device"} & {*launch["flags"]}


@pytest.mark.slow
async def test_a_build_without_a_gpu_serves_on_the_cpu_beside_the_gpus_model(
    cluster, start, monkeypatch, tmp_path
):
    nvml.install(monkeypatch, cards := [gpu("GPU-0")])
    write_gguf(tmp_path / "models" / "a.gguf")
    program = llama_server.install(tmp_path, nvml.listing(cards))
    box = await start(llama_server=program)
    await cluster.order("load", model="a", source="a.gguf")
    with pytest.raises(BadRequestError, match=r"cannot use NVIDIA.*--gpu cpu"):
        await load(cluster, gpu="0")
    assert "on card cpu" in await load(cluster)
    assert "already ready on card cpu" in await load(cluster, gpu="cpu")
    await stop(box.task)
    await cluster.serving(0, "w")
    await start(llama_server=program)
    assert "--no-gpu" in (await launch_of(cluster))["flags"]
    assert (await cluster.launch_of("a"))["visible"] == "GPU-0"
    assert "from card cpu" in await cluster.order("unload", gpu="cpu")


async def test_the_release_is_fetched_once(cluster, start, releases, publish):
    publish()
    settings = {"whisper_server": None, "whisper_releases": releases.url}
    box = await start(**settings)
    await load(cluster)
    assert ([d.name for d in releases.downloads], list(box.box.notices)) == ([ASSET], [])
    await stop(box.task)
    await cluster.serving(0, "w")
    releases.requests.clear()
    await start(**settings)
    await launch_of(cluster)
    assert releases.requests == []


async def test_without_any_build_the_error_says_why_and_conda_forges_is_the_last_resort(
    cluster, start, releases, publish, monkeypatch
):
    box = await start(whisper_server=None, whisper_releases=releases.url)

    async def fails(reason):
        advice = "conda-forge's build: .*no route.*TOKENROOM_WHISPER_SERVER"
        with pytest.raises(
            BadRequestError, match=f"no whisper-server to start.*{reason}.*{advice}"
        ):
            await load(cluster)
        assert list(cluster.home.glob("cache/engines/[!.]*")) == []

    releases.rate_limited = True
    await fails("rate limit")
    releases.rate_limited = False
    await fails(f"has no release {TAG}")
    publish(name="whisper-bin-x64.zip")
    await fails("no build for this machine")
    publish("#!/bin/sh\necho \"version 'GLIBC_2.38' not found\" >&2; exit 1")
    await fails("does not start here.*GLIBC_2.38")
    publish()
    releases.wrong_digest = True
    await fails("SHA-256")

    async def install_conda(prefix, *_):
        whisper.install(prefix / "bin" / "whisper-server")

    monkeypatch.setattr(conda, "_install", install_conda)
    await load(cluster)
    (notice,) = await until(lambda: box.box.notices)
    assert "conda-forge's whisper.cpp, which is very slow" in notice.message
    assert "SHA-256" in notice.message


async def test_a_setting_that_names_no_program_is_not_passed_over(cluster, start, tmp_path):
    await start(whisper_server=tmp_path / "typo")
    with pytest.raises(BadRequestError, match=r"TOKENROOM_WHISPER_SERVER is .*typo"):
        await load(cluster)
