"""Operator commands on managed cards, with a scripted llama-server and a stand-in for NVML."""

import asyncio
import json
import time
import tomllib
from pathlib import Path

import pytest

from tests.support import llama_server, nvml
from tests.support.gguf import write_download, write_gguf
from tests.support.hub import ScriptedHub
from tests.support.nvml import GB, gpu
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ForbiddenError, ModelError, RequestCancelledError, SetupError
from tokenroom_boxagent.cards.pins import PinStore
from tokenroom_boxagent.cards.speed_monitor import SpeedMonitor
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.commands import CommandType, Order


@pytest.fixture
async def yard(cluster, tmp_path):
    """Settings for a box whose model folder has a.gguf, b.gguf and faulty.gguf."""
    await cluster.start(boxes=0)
    for name in ("a", "b", "faulty"):
        write_gguf(tmp_path / "models" / f"{name}.gguf", block_count=2000)
    return {"model_dir": tmp_path / "models", "llama_server": llama_server.install(tmp_path)}


async def launch_of(cluster, model):
    return json.loads((await cluster.ask.chat("launch", model=model)).content)


def state_of(tmp_path):
    files = [path for path in tmp_path.rglob("*") if path.suffix in (".gguf", ".toml")]
    return {path: path.read_bytes() for path in files}


async def test_pins_name_cards_by_uuid_and_follow_them_when_the_numbers_change(
    cluster, yard, monkeypatch
):
    cards = [gpu("GPU-big"), gpu("GPU-small", "NVIDIA T400", 4 * GB)]
    nvml.install(monkeypatch, cards)
    llama_server.install(yard["llama_server"].parent, nvml.listing(cards))
    box = await cluster.own_box(**yard)
    await cluster.order(
        "load", model="a", source="a.gguf", gpu="1", ctx=1024, slots=2, draft="b.gguf"
    )
    launch = await launch_of(cluster, "a")
    flags = dict(zip(launch["flags"], [*launch["flags"][1:], None], strict=True))
    assert launch["visible"] == "GPU-small"
    assert [flags[f] for f in ("--device", "--ctx-size", "--parallel")] == ["CUDA0", "1024", "2"]
    assert flags["--model-draft"].endswith("b.gguf")
    saved = tomllib.loads((cluster.home / "boxes" / "b" / "pins.toml").read_text())
    assert (saved["version"], saved["pin"][0]["devices"]) == (3, ["GPU-small"])

    await stop(box.task)
    await cluster.serving(0, "a")
    cards.reverse()
    box = await cluster.own_box(**yard)
    await cluster.serving(1, "a")
    assert (await launch_of(cluster, "a"))["visible"] == "GPU-small"
    assert (box.box.cards[0].gpu, box.box.cards[0].engine_model.ctx) == ("0", 1024)

    await stop(box.task)
    del cards[0]
    box = await cluster.own_box(**yard)
    await until(lambda: "no card 'GPU-small'" in box.box.cards[0].fault)
    await cluster.order("unload", model="a")
    assert PinStore(cluster.home / "boxes" / "b" / "pins.toml").pins == []


@pytest.mark.parametrize("source", ["b.gguf", "faulty.gguf"])
async def test_running_requests_finish_first_and_new_ones_wait_out_the_swap(cluster, yard, source):
    box = await cluster.own_box(**yard)
    await cluster.order("load", model="m", source="a.gguf", ctx=256)
    running = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    await until(Path("paused").exists)
    swapping = asyncio.create_task(cluster.order("load", model="m", source=source, ctx=512))
    await cluster.serving(0)
    waiting = asyncio.create_task(launch_of(cluster, "m"))
    with pytest.raises(BadRequestError, match="Another command"):
        await cluster.order("unload", model="m")
    Path("go").touch()
    assert ((await running).content, (await running).attempts) == ("done", 1)
    if source == "faulty.gguf":
        with pytest.raises(ModelError, match=r"in a muddle\. 'm' is back"):
            await swapping
    else:
        await swapping
    assert Path((await waiting)["flags"][1]).name == source.replace("faulty", "a")
    assert [card.state for card in box.box.cards] == ["ready"]


async def test_a_request_that_outlasts_the_drain_goes_elsewhere(cluster, yard):
    cluster.limit(drain_s=0.1)
    await cluster.own_box(**yard)
    await cluster.order("load", model="m", source="a.gguf")
    running = asyncio.create_task(cluster.ask.chat("PAUSE done"))
    await until(Path("paused").exists)
    (await cluster.box("other")).engine.go.set()
    await cluster.serving(2)
    await cluster.order("unload", model="m")
    assert ((await running).node, (await running).attempts) == ("other", 2)


async def test_a_flag_that_the_operator_overruled_stays_overruled(cluster, yard, tmp_path):
    flag = {"models": [f"a={tmp_path / 'models' / 'a.gguf'}"]}
    box = await cluster.own_box(**yard, **flag)
    await cluster.serving(1, "a")
    await cluster.order("load", model="b", source="b.gguf")
    await stop(box.task)
    box = await cluster.own_box(**yard, **flag)
    assert [card.model for card in box.box.cards] == ["b"]
    await stop(box.task)
    box = await cluster.own_box(**yard, models=[flag["models"][0].replace("a=", "new=")])
    assert [card.model for card in box.box.cards] == ["new"]
    assert "taken by 'new'" in box.box.notices[0].message


async def test_an_unload_can_be_told_to_only_stop_a_download_or_to_also_unload(
    cluster, yard, tmp_path, monkeypatch
):
    weights = (tmp_path / "models" / "a.gguf").read_bytes() + bytes(3_000_000)
    hub = await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": weights})
    hub.stand_in(monkeypatch)
    hub.pause_at = 2_000_000
    box = await cluster.own_box(**yard)
    await cluster.order("load", model="m", source="a.gguf")
    with pytest.raises(BadRequestError, match="nothing was stopped"):
        await cluster.order("unload", model="m", stop_load="only")
    seen, order = [], {"model": "m", "source": "hf:org/repo"}
    loading = asyncio.create_task(cluster.order("load", on_progress=seen.append, **order))
    await until(lambda: seen and seen[-1].stoppable)
    message = await cluster.order("unload", model="m", stop_load="also")
    assert ("is unloaded" in message, "was stopped" in message, box.box.cards) == (True, True, [])
    with pytest.raises(RequestCancelledError):
        await loading


async def test_a_download_shows_progress_can_be_stopped_and_removed(
    cluster, yard, tmp_path, monkeypatch
):
    weights = (tmp_path / "models" / "a.gguf").read_bytes() + bytes(3_000_000)
    hub = await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": weights})
    hub.stand_in(monkeypatch)
    hub.pause_at = 2_000_000
    await cluster.own_box(**yard)
    seen, order = [], {"model": "m", "source": "hf:org/repo"}
    loading = asyncio.create_task(cluster.order("load", on_progress=seen.append, **order))
    await until(lambda: [step for step in seen if 0 < step.done < step.total == len(weights)])
    with pytest.raises(BadRequestError, match="pinned"):
        await cluster.order("remove", model="hf:org/repo")
    assert "was stopped" in await cluster.order("unload", model="m")
    with pytest.raises(RequestCancelledError):
        await loading
    hub.go.set()
    await cluster.order("load", **order)
    await cluster.order("unload", model="m")
    await cluster.order("remove", model="m")
    assert not (tmp_path / "models" / "org" / "repo" / "default").exists()


async def test_files_in_use_by_any_name_or_any_box_are_not_removed(cluster, yard, tmp_path):
    await cluster.own_box(**yard)
    await cluster.own_box("neighbour", **yard)
    write_download(tmp_path / "models" / "org" / "a" / "default" / "a.gguf")
    await cluster.order("load", model="m", source="hf:org/a", draft="b.gguf")
    before = set(tmp_path.rglob("*.gguf"))
    (tmp_path / "models" / "notes.txt").touch()
    for node, name, words in [
        ("b", "m", "pinned"),
        ("b", "x/../b.gguf", "pinned"),
        ("neighbour", "hf:org/a", "is using"),
        ("b", "notes.txt", "no model"),
    ]:
        with pytest.raises(BadRequestError, match=words):
            await cluster.order("remove", node, model=name)
    assert set(tmp_path.rglob("*.gguf")) == before
    assert (tmp_path / "models" / "notes.txt").exists()


async def test_a_path_outside_the_model_folder_is_refused_and_nothing_changes(
    cluster, yard, tmp_path
):
    outside = write_gguf(tmp_path / "models-private" / "x.gguf")
    (tmp_path / "models" / "link.gguf").symlink_to(outside)
    (tmp_path / "models" / "door").symlink_to(outside.parent)
    box = await cluster.own_box(**yard)
    before = state_of(tmp_path)
    for source in [
        str(outside),
        "../models-private/x.gguf",
        "link.gguf",
        "door/x.gguf",
        "hf:door/x",
    ]:
        for kind, fields in [
            ("load", {"model": "m", "source": source}),
            ("load", {"model": "m", "source": "a.gguf", "draft": source}),
            ("remove", {"model": source}),
        ]:
            with pytest.raises(ForbiddenError, match="outside the box's model folder"):
                await cluster.order(kind, **fields)
    assert (box.box.cards, state_of(tmp_path)) == ([], before)


@pytest.mark.parametrize("plain", [False, True], ids=["our relay", "plain relay"])
async def test_only_a_fresh_command_signed_for_this_box_is_obeyed(
    cluster, tmp_path, monkeypatch, plain
):
    cluster.limit(command_age_s=100)
    await cluster.start(boxes=0, plain=plain)
    settings = {"model_dir": tmp_path / "models"}
    download = tmp_path / "models" / "org" / "a" / "default" / "a.gguf"
    box = await cluster.own_box(**settings)
    await cluster.own_box("other", **settings)
    (room, remote), program = await cluster.operator(), await cluster.program()

    def signed(nonce, model="hf:org/a"):
        command = room.sign(remote, CommandType.REMOVE, Order(model=model), nonce)
        return command.signed.fields | {"targetInstance": command.target}

    async def send(payload, kind="llm_remove_model"):
        return await program.ask(kind, "llm_response", payload)

    first = signed("first")
    write_download(download)
    assert (await send(first))["ok"]
    await until(lambda: not download.parent.exists())
    write_download(download)
    before = state_of(tmp_path)

    harmless = signed("1", "hf:org/z")
    forged = signed("2")
    forged["signature"] = OperatorKey.make().sign(
        b"tokenroom command 1\n" + forged["command"].encode()
    )
    with monkeypatch.context() as clock:
        earlier = time.time_ns() - 101 * 10**9
        clock.setattr(time, "time_ns", lambda: earlier)
        stale = signed("3")
    for payload, words in [
        ({"targetInstance": "llm@b", "model": "hf:org/a"}, "not signed"),
        (signed("4") | {"signature": None}, "not signed"),
        (signed("5") | {"signature": "!"}, "altered"),
        (harmless | {"command": harmless["command"].replace("org/z", "org/a")}, "altered"),
        (forged, "another operator"),
        (first, "replayed"),
        (stale, "command_age_s"),
        (signed("6") | {"targetInstance": "llm@other"}, "another box"),
    ]:
        refusal = await send(payload)
        assert (refusal["errorCode"], words in refusal["error"]) == ("forbidden", True)
    assert "purpose" in (await send(signed("7"), "llm_unload_model"))["error"]
    await stop(box.task)
    await cluster.own_box(**settings)
    _, restarted = await cluster.operator()
    refusal = await program.ask("llm_remove_model", "llm_response", first, to=restarted.address)
    assert "another box, run" in refusal["error"]
    assert state_of(tmp_path) == before


@pytest.mark.parametrize("trust_room", [False, True])
async def test_a_box_without_the_key_obeys_only_if_it_trusts_the_room(cluster, yard, trust_room):
    await cluster.own_box(**yard, trust_room=trust_room)
    (cluster.home / "operator.toml").unlink()
    if trust_room:
        assert "is ready" in await cluster.order("load", model="a", source="a.gguf")
    else:
        with pytest.raises(ForbiddenError, match="--trust-room"):
            await cluster.order("load", model="a", source="a.gguf")


@pytest.mark.parametrize(
    "text", ["version = 4", "[[pin]]\nmodel = 'm'", "[[pin", "[[pin]]\nmodel = 'm'\nsource = 's'"]
)
def test_a_pins_file_that_cannot_be_read_is_reported_and_left_alone(tmp_path, text):
    (tmp_path / "pins.toml").write_text(text)
    with pytest.raises(SetupError, match=r"pins\.toml"):
        PinStore(tmp_path / "pins.toml")
    assert (tmp_path / "pins.toml").read_text() == text


async def test_a_slow_card_is_reported_once_and_its_request_runs_on(cluster, monkeypatch):
    monitors, add = set(), SpeedMonitor.add
    monkeypatch.setattr(SpeedMonitor, "add", lambda self, *a: monitors.add(self) or add(self, *a))
    cluster.limit(slow_after_s=0.2, slow_tokens_per_s=10)
    await cluster.start(models=["m", "n"])
    engine, box = cluster.boxes[0].engine, cluster.boxes[0].box
    await cluster.serving(1, "n")
    reading = asyncio.create_task(cluster.ask.chat("PAUSE read", model="n"))
    await until(lambda: engine.paused)
    async with cluster.ask.stream("one PAUSE two", model="m") as stream:
        await until(lambda: box.notices)
        (judged,) = monitors
        judged.tokens_per_s = None
        await until(lambda: judged.tokens_per_s is not None)  # a second verdict has passed
        (notice,) = box.notices
        assert (notice.kind, notice.model) == ("degraded", "m")
        assert "m on llamacpp, n on llamacpp" in notice.message
        slow, fine = await cluster.ask.models()
        assert (slow.available, slow.cards[0].degraded, fine.cards[0].degraded) == (1, True, None)
        engine.go.set()
        assert (await stream.result()).content == "one two"
    await reading


@pytest.mark.slow
async def test_a_name_stands_only_for_the_files_that_last_served_under_it(cluster, yard, tmp_path):
    await cluster.own_box(**yard)
    kept, last = (write_gguf(tmp_path / f"models/org/{n}/default/{n}.gguf") for n in "ab")
    for source in ("hf:org/a", "hf:org/b"):
        await cluster.order("load", model="m", source=source)
    with pytest.raises(ModelError):
        await cluster.order("load", model="m", source="faulty.gguf")
    await cluster.order("unload", model="m")
    await cluster.order("remove", model="m")
    assert (kept.exists(), last.exists()) == (True, False)


async def test_a_pin_on_a_cpu_card_that_flags_implied_comes_back(cluster, yard):
    flags = {"models": ["a=a.gguf", "b=b.gguf"]}
    box = await cluster.own_box(**yard, **flags)
    await cluster.order("load", model="c", source="a.gguf", gpu="cpu1")
    await stop(box.task)
    await cluster.serving(0, "c")
    await cluster.own_box(**yard, **flags)
    await cluster.serving(1, "c")


async def test_a_mistyped_source_is_not_listed_as_on_disk(cluster, yard, monkeypatch):
    (await cluster.engine(ScriptedHub, files={"m-Q4_K_M.gguf": b""})).stand_in(monkeypatch)
    await cluster.own_box(**yard)
    for source in ("hf:org/repo:Q9", "hf:org/rep"):
        with pytest.raises(BadRequestError):
            await cluster.order("load", model="m", source=source)
        _, box = await cluster.operator()
        assert box.status.detail.stored == []
