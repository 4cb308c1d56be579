"""Fetching, falling back, updating and rolling back, with a stand-in for the release list.

Every build here is scripted. conda-forge is a stand-in too, which leaves a scripted build.
"""

import asyncio
import platform
import tarfile
from pathlib import Path

import pytest

from tests.support import llama_server, nvml
from tests.support.gguf import write_gguf
from tests.support.home import Home
from tests.support.llama_server import archive, programs
from tests.support.nvml import gpu
from tests.support.ports import free_port
from tests.support.releases import Releases, asset_name
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ForbiddenError, ModelError
from tokenroom_boxagent.builds import conda
from tokenroom_boxagent.builds.build import TESTED_TAG
from tokenroom_protocol.commands import Order
from tokenroom_protocol.frames import Type

CARDS = [gpu("GPU-0")]
CUDA, VULKAN = nvml.listing(CARDS), "  Vulkan0: NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)"
NO_START = {"llama-server": "#!/bin/sh\necho \"version 'GLIBC_2.38' not found\" >&2; exit 1"}


class Site:
    """A box, the release list that it reads, and what it last told the operator."""

    def __init__(self, cluster, releases, folder):
        self.cluster, self.releases = cluster, releases
        self.cache, self._models = cluster.home / "cache", folder / "models"
        self.box = None

    def publish(self, files, variant="ubuntu-x64", tag=TESTED_TAG):
        name = asset_name(tag, variant)
        self.releases.add(tag, {name: files if isinstance(files, bytes) else archive(files)})
        if "cuda" in variant:
            self.releases.add(tag, {f"cudart-{name}": archive({"libcudart.so": ""})})

    def publish_for_nvidia(self, cuda, vulkan, tag=TESTED_TAG):
        self.publish(cuda, "ubuntu-cuda-12.8-x64", tag)
        self.publish(vulkan, "ubuntu-vulkan-x64", tag)
        self.publish(programs(), tag=tag)

    async def start(self, *models, **settings):
        """Starts the box, or restarts it. Each model comes as a --model flag."""
        if self.box:
            await stop(self.box.task)
            await self.cluster.serving(0, "a")
        settings = {"llama_releases": self.releases.url, "model_dir": self._models} | settings
        self.box = await self.cluster.own_box(models=[f"{m}={m}.gguf" for m in models], **settings)

    async def build_of(self, model="a"):
        """The name of the folder in the cache from which the model's engine runs."""
        program = Path((await self.cluster.launch_of(model))["program"])
        return program.relative_to(self.cache).parts[:2][program.parent.name != "bin"]

    async def engine(self, action, tag=None):
        return await self.cluster.order("engine", engine={"action": action, "tag": tag})

    async def detail(self):
        return (await self.cluster.operator())[1].status.detail.build

    @property
    def told(self):
        return [notice.message for notice in self.box.box.notices if notice.kind == "engine"]

    @property
    def fetched(self):
        return sorted(path.name for path in self.cache.glob("engines/[!.]*"))


@pytest.fixture
async def site(cluster, tmp_path, monkeypatch):
    async def install_conda(prefix, *_):
        llama_server.install_as_conda(prefix)

    monkeypatch.setattr(conda, "_install", install_conda)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    nvml.install(monkeypatch, None)
    for name in ("a", "b", "faulty"):
        write_gguf(tmp_path / "models" / f"{name}.gguf")
    await cluster.start(boxes=0)
    with Releases() as releases:
        yield Site(cluster, releases, tmp_path)


@pytest.fixture
def with_gpu(site, monkeypatch):
    nvml.install(monkeypatch, CARDS)


async def test_the_tested_release_is_fetched_once_and_needs_no_network_after(site):
    site.publish(programs())
    site.publish(programs(), tag="b99999")
    await site.start("a")
    assert (await site.build_of(), site.told) == (f"{TESTED_TAG}-cpu", [])
    site.releases.requests.clear()
    await site.start("a")
    assert (await site.build_of(), site.releases.requests) == (f"{TESTED_TAG}-cpu", [])


async def test_a_box_without_models_fetches_nothing(site):
    await site.start()
    for order, words in [({"source": "no.gguf"}, "no file"), ({"gpu": "olama"}, "no card")]:
        with pytest.raises(BadRequestError, match=words):
            await site.cluster.order("load", **{"model": "a", "source": "a.gguf"} | order)
    assert (await site.detail(), site.releases.requests) == (None, [])


async def test_a_llama_server_on_the_path_is_used_and_never_updated(site, tmp_path, monkeypatch):
    program = llama_server.install(tmp_path / "own", number=9000)
    monkeypatch.setenv("PATH", str(program.parent))
    await site.start("a")
    assert (await site.cluster.launch_of("a"))["program"] == str(program)
    with pytest.raises(BadRequestError, match="did not install"):
        await site.engine("update")
    assert ((await site.detail()).tag, site.releases.requests) == ("b9000", [])


async def test_a_cut_download_goes_on_where_it_stopped(site):
    site.publish(programs())
    site.releases.cut_after(200)
    await site.start("a")
    assert await site.build_of() == f"{TESTED_TAG}-cpu"
    assert [download.start for download in site.releases.downloads] == [0, 200]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong_digest", "does not have the SHA-256"),
        ("no_digest", "gives no SHA-256"),
        ("rate_limited", "rate limit is used up"),
        ("silent", "timed out"),
        ("cut", "keeps breaking off"),
        ("closed", "connection refused"),
        ("no_start", "GLIBC_2.38"),
        ("crash", "failed its first tokens"),
    ],
)
async def test_conda_forge_serves_if_the_release_cannot_be_had(site, fault, words):
    site.cluster.limit(release_list_s=0.2 if fault == "silent" else 30)
    site.publish({"no_start": NO_START, "crash": programs(fault="crash")}.get(fault, programs()))
    if hasattr(site.releases, fault):
        setattr(site.releases, fault, True)
    site.releases.cut_after(0 if fault == "cut" else None, always=True)
    settings = {"llama_releases": f"http://127.0.0.1:{free_port()}"} if fault == "closed" else {}
    await site.start("a", **settings)
    assert await site.build_of() == "llama.cpp"
    why, advice = site.told
    assert words in why
    assert "half as fast as llama.cpp's own. To get the faster one, run `tokenroom" in advice
    assert site.fetched == ([f"{TESTED_TAG}-cpu"] if fault == "crash" else [])

    site.releases.requests.clear()
    await site.start("a", **settings)
    assert (await site.build_of(), site.told, site.releases.requests) == ("llama.cpp", [advice], [])
    assert words in (await site.detail()).remarks[0]


def entry(name, kind=tarfile.SYMTYPE, link=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, link
    return member


@pytest.mark.parametrize(
    ("files", "members"),
    [
        ({"../../../../escaped": ""}, []),
        ({"{outside}/escaped": ""}, []),
        ({"door/escaped": ""}, [entry("llama-b/door", link="../../../..")]),
        ({}, [entry("llama-b/door", link="../../../.."), entry("llama-b/door/escaped", link="x")]),
        ({}, [entry("llama-b/secret", link="/etc/passwd")]),
        ({}, [entry("llama-b/secret", tarfile.LNKTYPE, "/etc/passwd")]),
        ({}, [entry("llama-b/pipe", tarfile.FIFOTYPE)]),
    ],
)
async def test_an_archive_that_reaches_outside_its_folder_is_refused(
    site, tmp_path, files, members
):
    files = {name.format(outside=tmp_path): text for name, text in files.items()}
    site.publish(archive(programs() | files, *members))
    await site.start("a")
    assert (await site.build_of(), site.fetched) == ("llama.cpp", [])
    assert any(words in site.told[0] for words in ("outside its folder", "not a whole archive"))
    assert not list(tmp_path.rglob("escaped"))


async def test_with_neither_source_the_error_names_both_and_the_way_out(site, monkeypatch):
    async def offline(*_):
        raise OSError("no route")

    monkeypatch.setattr(conda, "_install", offline)
    await site.start()
    with pytest.raises(BadRequestError, match=r"has no release b.*no route.*put llama-server on"):
        await site.cluster.order("load", model="a", source="a.gguf")


async def test_cuda_comes_with_its_runtime(site, with_gpu):
    site.publish_for_nvidia(programs(CUDA), programs(VULKAN))
    await site.start("a")
    assert (await site.build_of(), site.box.box.cards[0].gpu) == (f"{TESTED_TAG}-cuda-12", "0")
    assert (site.cache / "engines" / f"{TESTED_TAG}-cuda-12" / "libcudart.so").exists()


async def test_an_old_driver_gets_vulkan_without_a_cuda_download(site, monkeypatch):
    nvml.install(monkeypatch, CARDS, driver="535.216.01")
    site.publish_for_nvidia(programs(CUDA, "crash"), programs(VULKAN))
    await site.start("a")
    assert [await site.build_of()] == site.fetched == [f"{TESTED_TAG}-vulkan"]
    assert "driver 535 is too old" in (await site.detail()).remarks[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cuda", "words"),
    [
        (programs(CUDA, "crash"), "CUDA error: device kernel image is invalid"),
        (programs(), "lists no device"),
    ],
    ids=["first tokens", "no device"],
)
async def test_a_box_falls_back_to_vulkan_and_says_so_once(
    site, with_gpu, monkeypatch, cuda, words
):
    site.publish_for_nvidia(cuda, programs(VULKAN))
    await site.start()
    await site.cluster.order("load", model="a", source="a.gguf", gpu="0")
    (told,) = site.told
    assert (await site.build_of(), words in told) == (f"{TESTED_TAG}-vulkan", True)
    await site.start()
    assert (await site.build_of(), site.told) == (f"{TESTED_TAG}-vulkan", [])
    assert words in (await site.detail()).remarks[0]

    llama_server.install(site.cache / "engines" / f"{TESTED_TAG}-cuda-12", CUDA)
    nvml.install(monkeypatch, CARDS, driver="575.64")
    await site.start()
    assert await site.build_of() == f"{TESTED_TAG}-cuda-12"


@pytest.mark.slow
@pytest.mark.parametrize("by_flag", [True, False], ids=["--model", "load"])
async def test_the_last_fallback_is_the_cpu(site, with_gpu, by_flag):
    site.publish_for_nvidia(programs(CUDA, "crash"), programs(VULKAN, "crash"))
    await site.start(*"a" * by_flag)
    if not by_flag:
        assert "on card cpu" in await site.cluster.order("load", model="a", source="a.gguf")
    assert (await site.build_of(), site.box.box.cards[0].gpu) == (f"{TESTED_TAG}-cpu", "cpu")
    assert ["cuda-12:" in told for told in site.told] == [True, False]


async def test_a_cuda_build_that_does_not_start_gives_way_before_its_runtime_is_fetched(
    site, with_gpu, monkeypatch
):
    async def install_conda(prefix, _packages, _spec, variant, _report):
        llama_server.install_as_conda(prefix, CUDA, flavour=f"{variant.replace('-', '')}9")

    monkeypatch.setattr(conda, "_install", install_conda)
    site.publish_for_nvidia(NO_START, programs(VULKAN))
    await site.start("a")
    assert (await site.build_of(), (await site.detail()).variant) == ("llama.cpp", "cuda-12")
    assert len(site.releases.downloads) == 1


@pytest.mark.slow
async def test_a_models_own_fault_is_no_reason_to_fall_back(site, with_gpu):
    site.publish_for_nvidia(programs(CUDA, "b.gguf"), programs(VULKAN))
    await site.start()
    with pytest.raises(ModelError, match="in a muddle"):
        await site.cluster.order("load", model="m", source="faulty.gguf")
    await site.cluster.order("load", model="a", source="a.gguf")
    with pytest.raises(ModelError, match=r"CUDA error.*'a' is back"):
        await site.cluster.order("load", model="b", source="b.gguf")
    assert (site.fetched, site.told) == ([f"{TESTED_TAG}-cuda-12"], [])


@pytest.mark.slow
async def test_a_model_that_crashes_every_build_leaves_the_box_on_its_best(site, monkeypatch):
    async def install_conda(prefix, *_):
        llama_server.install_as_conda(prefix, fault="b.gguf")

    monkeypatch.setattr(conda, "_install", install_conda)
    site.publish(programs(fault="b.gguf"))
    await site.start()
    with pytest.raises(ModelError, match="did not load"):
        await site.cluster.order("load", model="b", source="b.gguf")
    await site.cluster.order("load", model="a", source="a.gguf")
    assert await site.build_of() == f"{TESTED_TAG}-cpu"


@pytest.mark.slow
async def test_a_radeon_that_no_tool_knows_is_found_by_the_first_start(site, tmp_path):
    (device := tmp_path / "drm" / "renderD128" / "device").mkdir(parents=True)
    (device / "vendor").write_text("0x1002\n")
    radeon = "  Vulkan0: Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)"
    site.publish(programs(radeon), "ubuntu-vulkan-x64")
    for _ in range(2):
        await site.start("a", "b")
        await site.cluster.serving(1, "b")
        await site.cluster.serving(1, "a")
        assert {card.gpu for card in site.box.box.cards} == {"0", "cpu"}
    assert (await site.cluster.operator())[1].status.detail.devices[0].name == "Radeon RX 7900 XTX"


@pytest.mark.slow
async def test_a_home_with_conda_forges_build_keeps_it_until_it_updates(site):
    llama_server.install_as_conda(site.cache / "llama.cpp")
    site.publish(programs())
    await site.start("a")
    assert (await site.build_of(), site.releases.requests) == ("llama.cpp", [])
    assert f"tokenroom engine update {TESTED_TAG}" in site.told[0]
    assert "now runs" in await site.engine("update", TESTED_TAG)
    assert await site.build_of() == f"{TESTED_TAG}-cpu"
    await site.engine("rollback")
    await site.start("a")
    assert await site.build_of() == "llama.cpp"


async def test_conda_forges_cuda_13_on_a_p40_gives_way_to_a_build_that_runs(site, monkeypatch):
    nvml.install(monkeypatch, [gpu("GPU-0", capability=(6, 1))], driver="580.95")
    llama_server.install_as_conda(site.cache / "llama.cpp", CUDA, "cuda130", fault="crash")
    site.publish_for_nvidia(programs(CUDA), programs(VULKAN))
    await site.start("a")
    assert await site.build_of() == f"{TESTED_TAG}-cuda-12"


@pytest.mark.slow
async def test_an_update_waits_for_the_library_and_moves_its_models_too(site, tmp_path):
    for tag in (TESTED_TAG, "b20000"):
        site.publish(programs(), tag=tag)
    await site.start()
    home = Home(site.cluster, tmp_path, None)
    home.nodes.add("b")
    await home.add("a", "b", ctx=None)
    before = await home.launch_of("b")
    running = asyncio.create_task(site.cluster.ask.chat("PAUSE done", model="a"))
    await until(Path("paused").exists)
    await (await home.editor()).drop("a")  # the library now holds the card until that answer ends
    tasks = []
    update = {"action": "update", "tag": "b20000"}
    updating = asyncio.create_task(
        site.cluster.order("engine", on_progress=lambda o: tasks.append(o.task), engine=update)
    )
    await until(lambda: any("Waiting for a library model" in task for task in tasks))
    Path("go").touch()
    assert "now runs" in await updating
    assert (await running).attempts == 1
    assert await site.build_of("b") == "b20000-cpu"
    flags = before["flags"], (await home.launch_of("b"))["flags"]
    assert len({given[given.index("--ctx-size") + 1] for given in flags}) == 1


@pytest.mark.slow
async def test_an_update_moves_one_card_at_a_time_and_loses_no_request(site):
    for tag in (TESTED_TAG, "b20000", "b20001"):
        site.publish(programs(), tag=tag)
    site.releases.add("b20002")  # its builds are not uploaded yet
    site.releases.add("v1.0.0", {"nightly-tag.txt": b"b20000"})
    await site.start("a", "b")
    await site.build_of("b")
    running = asyncio.create_task(site.cluster.ask.chat("PAUSE done", model="a"))
    await until(Path("paused").exists)
    updating = asyncio.create_task(site.engine("update"))
    await site.cluster.serving(0, "a")
    waiting = asyncio.create_task(site.cluster.ask.chat("launch", model="a"))
    assert await site.build_of("b") == f"{TESTED_TAG}-cpu"
    with pytest.raises(BadRequestError, match="Another command is changing the engine"):
        await site.engine("rollback")
    Path("go").touch()
    assert ((await running).content, (await running).attempts) == ("done", 1)
    assert "b20001-cpu" in (await waiting).content
    assert "now runs b20001 for cpu" in await updating
    assert await site.build_of("b") == "b20001-cpu"
    assert "already runs" in await site.engine("update")

    await site.start("a", "b")
    assert (await site.build_of(), (await site.detail()).previous) == ("b20001-cpu", TESTED_TAG)
    await site.engine("update", "b20000")
    assert site.fetched == ["b20000-cpu", "b20001-cpu"]
    site.releases.silent = True
    await site.engine("rollback")
    assert [await site.build_of(model) for model in "ab"] == ["b20001-cpu"] * 2


@pytest.mark.parametrize("fault", ["b.gguf", "hang"])
@pytest.mark.slow
async def test_an_update_that_does_not_answer_rolls_back_by_itself(site, fault):
    site.cluster.limit(engine_start_s=8 if fault == "hang" else 600)
    site.publish(programs())
    site.publish(programs(fault=fault), tag="b20000")
    await site.start("a", "b")
    await site.build_of("a"), await site.build_of("b")
    with pytest.raises(ModelError, match=f"was undone.*did not answer.*stays on {TESTED_TAG}"):
        await site.engine("update")
    assert [await site.build_of(model) for model in "ab"] == [f"{TESTED_TAG}-cpu"] * 2
    assert site.fetched == [f"{TESTED_TAG}-cpu"]


async def test_an_update_of_an_empty_box_rolls_back_when_its_first_model_fails(site):
    site.publish(programs())
    site.publish(programs(fault="crash"), tag="b20000")
    await site.start()
    await site.engine("update", TESTED_TAG)
    await site.engine("update")
    await site.start("a")
    assert await site.build_of() == f"{TESTED_TAG}-cpu"
    assert "The update is rolled back" in site.told[0]


async def test_an_update_never_trades_a_gpu_for_the_cpu(site, with_gpu):
    site.publish_for_nvidia(programs(CUDA), programs(VULKAN))
    site.publish_for_nvidia(programs(), programs(VULKAN), tag="b20000")
    await site.start("a")
    before = await site.cluster.launch_of("a")
    with pytest.raises(BadRequestError, match=r"update failed.*lists no device"):
        await site.engine("update")
    assert (await site.cluster.launch_of("a"))["pid"] == before["pid"]


@pytest.mark.slow
async def test_an_update_brings_up_a_pin_that_failed_on_the_old_build(site):
    site.publish(programs(fault="b.gguf"))
    site.publish(programs(), tag="b20000")
    await site.start("a")
    await site.build_of()
    await site.start("a", "b")
    await until(lambda: [card.state for card in site.box.box.cards] == ["ready", "failed"])
    await site.engine("update")
    assert await site.build_of("b") == "b20000-cpu"


@pytest.mark.slow
async def test_an_order_that_cannot_be_carried_out_says_why(site):
    site.publish(programs())
    await site.start("a")
    await site.build_of()
    for order, words in [(("rollback",), "no earlier build"), (("update", "b1"), "no release b1")]:
        with pytest.raises(BadRequestError, match=words):
            await site.engine(*order)
    await site.start("a", llama_releases="off")
    assert await site.build_of() == f"{TESTED_TAG}-cpu"
    with pytest.raises(BadRequestError, match="TOKENROOM_LLAMA_RELEASES is off"):
        await site.engine("update")


@pytest.mark.parametrize("tag", ["http://127.0.0.1/x", "../b1", "b1/../../x", "b1\n", "latest"])
def test_an_order_names_a_tag_and_never_an_address(tag):
    with pytest.raises(BadRequestError, match=r"engine\.tag"):
        Order.from_payload({"engine": {"action": "update", "tag": tag}})


async def test_only_the_operator_changes_the_engine_or_reads_its_log(site):
    site.publish(programs())
    await site.start()
    with pytest.raises(ModelError):
        await site.cluster.order("load", model="m", source="faulty.gguf")
    room, box = await site.cluster.operator()
    (log,) = await room.logs(box, "cpu")
    assert "error loading model: the tensors are in a muddle" in log.lines
    with pytest.raises(BadRequestError, match="It has logs for: cpu"):
        await room.logs(box, "7")
    room.key = None
    for order in (Order(logs=True), Order(engine={"action": "update"}), Order(fit=True)):
        with pytest.raises(ForbiddenError, match="not signed"):
            await room.submit(box, Type.PROVISION_MODEL, order)


@pytest.mark.parametrize(
    "order",
    [Order(logs=True), Order(engine={"action": "rollback"}), Order(options={"threads": 1})],
)
async def test_an_older_box_is_not_sent_an_order_that_it_would_misread(site, order):
    await site.start()
    room, box = await site.cluster.operator()
    agent = box.status.agent.model_copy(update={"version": 2})
    older = type(box)(box.address, box.status.model_copy(update={"agent": agent}))
    with pytest.raises(BadRequestError, match="older tokenroom"):
        await room.submit(older, Type.PROVISION_MODEL, order)


@pytest.mark.slow
async def test_a_damaged_record_costs_only_a_new_choice(site):
    site.publish(programs())
    await site.start("a")
    await site.build_of()
    (record := site.cluster.home / "boxes" / "b" / "build.toml").write_bytes(bytes(200))
    await site.start("a")
    assert await site.build_of() == f"{TESTED_TAG}-cpu"
    assert record.read_text().startswith("version = 1\n")


@pytest.mark.slow
async def test_a_bad_model_on_a_named_gpu_leaves_the_gpu_to_the_next_model(site, with_gpu):
    site.publish_for_nvidia(programs(CUDA, "b.gguf"), programs(VULKAN, "b.gguf"))
    await site.start()
    with pytest.raises(ModelError, match=r"kernel image is invalid.*would run on the CPU"):
        await site.cluster.order("load", model="b", source="b.gguf", gpu="0")
    assert site.told[-1].endswith(f"Back to {TESTED_TAG} for cuda-12.")
    assert "on card 0" in await site.cluster.order("load", model="a", source="a.gguf")
    await site.start()
    assert await site.build_of() == f"{TESTED_TAG}-cuda-12"


@pytest.mark.slow
@pytest.mark.parametrize("is_empty", [True, False])
async def test_a_bad_model_does_not_undo_an_update(site, with_gpu, is_empty):
    for tag in (TESTED_TAG, "b20000"):
        site.publish_for_nvidia(programs(CUDA, "b.gguf"), programs(VULKAN), tag)
    await site.start(cpu_cards=2)
    await site.cluster.order("load", model="a", source="a.gguf", gpu="cpu")
    if is_empty:
        await site.cluster.order("unload", model="a")
    await site.engine("update")
    with pytest.raises(ModelError, match="did not load"):
        await site.cluster.order("load", model="b", source="b.gguf", gpu="cpu1")
    assert ((await site.detail()).tag, (await site.detail()).previous) == ("b20000", TESTED_TAG)


async def test_a_start_without_driver_or_network_does_not_cost_the_release(site, monkeypatch):
    nvml.install(monkeypatch, CARDS)
    site.publish_for_nvidia(programs(CUDA), programs(VULKAN), "b20000")
    await site.start()
    await site.engine("update")
    site.releases.rate_limited = True
    for cards, build in ((None, "llama.cpp"), (CARDS, "b20000-cuda-12")):
        nvml.install(monkeypatch, cards)
        await site.start("a")
        assert await site.build_of() == build


async def test_updates_keep_the_last_build_that_served_and_other_boxes_builds(site):
    for tag in (TESTED_TAG, "b20000", "b20001", "b20002"):
        site.publish(programs(), tag=tag)
    await site.start()
    await site.cluster.order("load", model="a", source="a.gguf")
    await site.cluster.order("unload", model="a")
    await site.cluster.own_box("c", llama_releases=site.releases.url)
    await site.cluster.order("engine", "c", engine={"action": "update", "tag": "b20001"})
    for tag in ("b20000", "b20001", "b20002"):
        await site.engine("update", tag)
    assert site.fetched == [f"{TESTED_TAG}-cpu", "b20001-cpu", "b20002-cpu"]
    assert (await site.detail()).previous == TESTED_TAG


async def test_conda_forges_cuda_is_not_traded_for_the_releases_vulkan(site, monkeypatch):
    nvml.install(monkeypatch, [gpu("GPU-0", capability=(9, 0))], driver="550.163")
    llama_server.install_as_conda(site.cache / "llama.cpp", CUDA, "cuda129")
    site.publish_for_nvidia(programs(CUDA), programs(VULKAN))
    await site.start("a")
    assert (await site.build_of(), site.told) == ("llama.cpp", [])
    with pytest.raises(BadRequestError, match="need a newer NVIDIA driver"):
        await site.engine("update")
