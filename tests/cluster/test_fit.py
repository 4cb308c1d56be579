"""Fit, spill and tuning, with a scripted llama.cpp and a stand-in for NVML.

The scripted estimate is 600 MiB and 1 MiB for every 8 tokens of context.
"""

import pytest

from tests.support import llama_server, nvml
from tests.support.gguf import write_gguf
from tests.support.hub import ScriptedHub
from tests.support.nvml import gpu
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ForbiddenError, SetupError
from tokenroom_boxagent.files import retry
from tokenroom_cli import model_options

MIB = 1 << 20


@pytest.fixture
async def box_with(cluster, tmp_path, monkeypatch):
    """Starts a box with cards of these sizes in MiB. It has a.gguf and moe.gguf."""
    await cluster.start(boxes=0)
    write_gguf(tmp_path / "models" / "a.gguf")
    write_gguf(tmp_path / "models" / "moe.gguf", expert_count=8)

    async def start(*sizes, **settings):
        cards = [gpu(f"GPU-{n}", total=mib * MIB) for n, mib in enumerate(sizes)]
        nvml.install(monkeypatch, cards)
        settings.setdefault("llama_server", llama_server.install(tmp_path, nvml.listing(cards)))
        return await cluster.own_box(model_dir=tmp_path / "models", **settings)

    return start


@pytest.fixture
async def hub(cluster, tmp_path, monkeypatch):
    """org/repo has a model of 20 MB as Q4_K_M, and one that the engine does not know as Q8_0."""
    files = {}
    for quant, architecture in (("Q4_K_M", "llama"), ("Q8_0", "novel")):
        header = write_gguf(tmp_path / "published.gguf", architecture).read_bytes()
        files[f"m-{quant}.gguf"] = header + bytes(20_000_000)
    hub = await cluster.engine(ScriptedHub, files=files)
    hub.stand_in(monkeypatch)
    return hub


def flag(launch, name):
    return launch["flags"][launch["flags"].index(name) + 1]


@pytest.mark.slow
async def test_what_does_not_fit_is_refused_with_a_context_that_does(cluster, box_with):
    box = await box_with(2048, 4096)
    with pytest.raises(BadRequestError, match=r"pass --ctx 3328\. --allow-spill"):
        await cluster.order("load", model="a", source="a.gguf", gpu="0", ctx=8192)
    assert box.box.cards == []
    await cluster.order("load", model="a", source="a.gguf", gpu="0", ctx=3328)
    assert (await cluster.launch_of("a"))["variables"]["LLAMA_ARG_N_GPU_LAYERS"] == "999"
    await cluster.order("unload", model="a")
    await cluster.order("load", model="a", source="a.gguf", gpu="0, 1", ctx=8192)
    assert (await cluster.launch_of("a"))["visible"] == "GPU-0,GPU-1"
    with pytest.raises(BadRequestError, match="overlaps card 0,1"):
        await cluster.order("load", model="b", source="a.gguf", gpu="1", ctx=256)


async def test_without_a_context_a_model_gets_the_largest_that_fits(cluster, box_with):
    await box_with(2400)
    assert "a context of 6144" in await cluster.order("load", model="a", source="a.gguf")


@pytest.mark.slow
async def test_a_spill_that_was_asked_for_is_told_with_its_share_and_outlasts_a_restart(
    cluster, box_with
):
    box = await box_with(2048)
    await cluster.order("load", model="a", source="a.gguf", ctx=8192, allow_spill=True)
    for _ in range(2):
        assert "LLAMA_ARG_N_GPU_LAYERS" not in (await cluster.launch_of("a"))["variables"]
        (notice,) = box.box.notices
        assert (notice.kind, notice.message[:32]) == ("spill", "About 37% of it runs on the CPU.")
        await stop(box.task)
        await cluster.serving(0, "a")
        box = await box_with(2048)


async def test_a_saved_pin_does_not_spill_when_its_card_has_filled_up(cluster, box_with):
    box = await box_with(4096)
    await cluster.order("load", model="a", source="a.gguf", ctx=8192)
    await stop(box.task)
    box = await box_with(2048)
    await until(lambda: "will not fit" in box.box.cards[0].fault)


async def test_a_pin_of_a_release_that_recorded_no_consent_still_serves(cluster, box_with):
    (folder := cluster.home / "boxes" / "b").mkdir(parents=True)
    pin = "model = 'a'\nsource = 'a.gguf'\ndevices = ['GPU-0']\nctx = 8192"
    (folder / "pins.toml").write_text(f"version = 1\n[[pin]]\n{pin}")
    box = await box_with(2048)
    await cluster.serving(1, "a")
    assert [notice.kind for notice in box.box.notices] == ["spill"]


async def test_a_model_flag_spills_only_with_the_setting(cluster, box_with):
    attached = [(await cluster.engine()).url]  # without it, the box would end with the error
    box = await box_with(2048, models=["a=a.gguf"], ctx=8192, engines=attached)
    await until(lambda: "--allow-spill" in box.box.cards[0].fault)
    await stop(box.task)
    await box_with(2048, models=["a=a.gguf"], ctx=8192, allow_spill=True)
    await cluster.serving(1, "a")


async def test_a_gpu_without_a_memory_figure_never_blocks_a_load(cluster, box_with):
    await box_with(0)
    assert (await cluster.fit(source="a.gguf"))["0"].fits is None
    assert "is ready" in await cluster.order("load", model="a", source="a.gguf", ctx=10**6)


async def test_a_build_that_cannot_estimate_still_keeps_every_layer_on_the_card(
    cluster, box_with, tmp_path
):
    await box_with(2048)
    (tmp_path / "llama-fit-params").unlink()
    assert "engine update" in (await cluster.fit(source="a.gguf"))["0"].reason
    await cluster.order("load", model="a", source="a.gguf")
    assert (await cluster.launch_of("a"))["variables"]["LLAMA_ARG_N_GPU_LAYERS"] == "999"


async def test_the_users_own_build_that_cannot_use_the_gpu_is_refused(cluster, box_with, tmp_path):
    program = llama_server.install(tmp_path / "own", "  BLAS: MKL (0 MiB, 0 MiB free)\n")
    box = await box_with(4096, llama_server=program)
    assert "cannot use NVIDIA GeForce RTX 3090" in box.box.notices[0].message
    with pytest.raises(BadRequestError, match="would run on the CPU"):
        await cluster.order("load", model="a", source="a.gguf")
    assert "on card cpu" in await cluster.order("load", model="a", source="a.gguf", gpu="cpu")
    llama_server.install(program.parent, nvml.listing([gpu("GPU-0")]))  # the user rebuilds it
    assert "on card 0" in await cluster.order("load", model="b", source="a.gguf")


async def test_fit_judges_every_card_from_a_remote_header(cluster, box_with, hub, tmp_path):
    await box_with(1536, 2400, 8192)
    fits = await cluster.fit(source="hf:org/repo")
    verdicts = {gpu: (fit.fits, fit.ctx, fit.largest_ctx) for gpu, fit in fits.items()}
    assert verdicts == {"0": (False, 4096, 0), "1": (True, 6144, 6144), "2": (True, 8192, 8192)}
    (wanted,) = (await cluster.fit(source="hf:org/repo", gpu="1", ctx=1024)).values()
    assert (wanted.ctx, wanted.largest_ctx, wanted.needed_bytes) == (1024, 6144, 728 * MIB)
    assert hub.sent < 1_000_000
    assert not (tmp_path / "models" / "org").exists()
    with pytest.raises(ForbiddenError, match="outside the box's model folder"):
        await cluster.fit(source="../published.gguf")


@pytest.mark.parametrize(
    ("source", "words"),
    [("hf:org/repo", "will not fit"), ("hf:org/repo:Q8_0", "run `tokenroom engine update`")],
)
async def test_a_model_that_cannot_run_is_refused_before_its_download(
    cluster, box_with, hub, source, words
):
    await box_with(1536)
    with pytest.raises(BadRequestError, match=words):
        await cluster.order("load", model="m", source=source)
    assert 0 < hub.sent < 1_000_000
    assert (await cluster.operator())[1].status.detail.stored == []


async def test_experts_can_stay_in_ram(cluster, box_with):
    await box_with(1536)
    with pytest.raises(BadRequestError, match="--experts-in-ram all"):
        await cluster.order("load", model="m", source="moe.gguf", ctx=1024)
    options = {"experts_in_ram": "all"}
    with pytest.raises(BadRequestError, match="has no experts"):
        await cluster.order("load", model="m", source="a.gguf", ctx=1024, options=options)
    await cluster.order("load", model="m", source="moe.gguf", ctx=1024, options=options)
    assert "--cpu-moe" in (await cluster.launch_of("m"))["flags"]


@pytest.mark.slow
async def test_tuning_options_become_flags_reload_the_engine_and_are_saved(cluster, box_with):
    box = await box_with(threads=3)
    await cluster.order("load", model="a", source="a.gguf")
    plain = await cluster.launch_of("a")
    assert (flag(plain, "--threads"), plain["variables"]["LLAMA_ARG_SPEC_TYPE"]) == (
        "3",
        "ngram-simple",
    )
    options = model_options.from_flags(
        threads=2,
        ubatch_size=4096,
        ngram="off",
        draft_tokens=5,
        flash_attention="on",
        cache_type="q8_0",
    )
    await cluster.order("load", model="a", source="a.gguf", draft="moe.gguf", options=options)
    await stop(box.task)
    await cluster.serving(0, "a")
    await box_with()
    tuned = await cluster.launch_of("a")
    names = "threads batch-size ubatch-size spec-draft-n-max flash-attn cache-type-k cache-type-v"
    values = [flag(tuned, f"--{name}") for name in names.split()]
    assert values == ["2", "4096", "4096", "5", "on", "q8_0", "q8_0"]
    assert tuned["variables"]["LLAMA_ARG_SPEC_TYPE"] == "draft-simple"
    await cluster.order("load", model="a", source="a.gguf", draft="moe.gguf")
    assert (await cluster.launch_of("a"))["pid"] != tuned["pid"]


async def test_the_users_own_engine_variables_win_over_the_defaults(cluster, box_with, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "none")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "7168")
    monkeypatch.setenv("LLAMA_ARG_FIT_TARGET", "256")
    await box_with(2048)
    assert "a context of 7168" in await cluster.order("load", model="a", source="a.gguf")
    assert (await cluster.launch_of("a"))["variables"]["LLAMA_ARG_SPEC_TYPE"] == "none"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"threads": 0}, "--threads: should be greater than 0"),
        ({"ngram": "--rpc x"}, "--ngram: should be on or off"),
        ({"cache_type": "q8_0 --rpc x"}, "--cache-type"),
        ({"experts_in_ram": "some"}, "--experts-in-ram: should be all, or a number of layers"),
    ],
)
def test_a_tuning_option_takes_only_its_own_values(flags, words):
    with pytest.raises(SetupError, match=words):
        model_options.from_flags(**flags)


async def test_a_load_waits_out_a_rate_limit_while_it_reads_the_header(
    cluster, box_with, hub, monkeypatch
):
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.01)
    hub.refusals = [(429, {"Retry-After": "0.05"})]
    await box_with()
    assert "is ready" in await cluster.order("load", model="m", source="hf:org/repo")
    assert hub.refusals == []


async def test_a_model_that_is_killed_while_read_into_ram_is_mapped(cluster, box_with, tmp_path):
    write_gguf(tmp_path / "models" / "heavy.gguf")
    await box_with()
    for source, mode in (("a.gguf", "none"), ("heavy.gguf", None)):
        await cluster.order("load", model="m", source=source)
        launch = await cluster.launch_of("m")
        assert launch["variables"].get("LLAMA_ARG_LOAD_MODE") == mode
        assert ("--no-warmup" in launch["flags"]) == (mode == "none")


async def test_fit_fetches_no_engine_for_a_box_that_only_shares_one(cluster, box_with):
    await box_with(llama_server=None, engines=[(await cluster.engine()).url])
    with pytest.raises(BadRequestError, match="no llama-server to ask"):
        await cluster.fit(source="a.gguf")
