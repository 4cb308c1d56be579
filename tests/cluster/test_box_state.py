"""What a box keeps on disk: across restarts, on a busy disk, and after damage."""

import asyncio
import os
import sys
import threading
import tomllib
from types import SimpleNamespace

import pytest

from tests.support import llama_server
from tests.support.gguf import write_gguf
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, SetupError
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.planner import OwnedModel
from tokenroom_boxagent.cards.pins import PinStore
from tokenroom_boxagent.files.sources import STARTER_NAME, STARTER_REPO
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_cli.roles.box import BoxRole
from tokenroom_common.link import WebSocketLink
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.commands import Order
from tokenroom_protocol.frames import Role, Type

DAMAGE = [bytes(64), b"\xff\xfe\x00", b"\xc3(", b"[sta", b"started = 1\nmodel = 1"]


@pytest.fixture
async def settings(cluster, tmp_path):
    """For a box whose model folder has the starter, a.gguf and b.gguf."""
    await cluster.start(boxes=0)
    OperatorKey.make().save(cluster.home)
    for name in ("a", "b", f"{STARTER_REPO}/default/starter-Q8_0"):
        write_gguf(tmp_path / "models" / f"{name}.gguf")
    return {"model_dir": tmp_path / "models", "llama_server": llama_server.install(tmp_path)}


@pytest.fixture
def up(cluster, settings):
    """Starts, or restarts, the box as `up` does. Returns each ready model's card."""
    tasks = []

    async def start(**changes):
        await stop(*tasks)
        tasks.clear()
        given = cluster.settings(node="b", **settings, **changes)
        role = BoxRole(given, "up")
        service, box = role.service, role.service.box
        tasks.append(cluster.run(role.run(WebSocketLink(given, Role.BOXES))))
        await until(
            lambda: service.has_initial_cards and all(c.state == "ready" for c in box.cards)
        )
        return {card.model: card.gpu for card in box.cards}

    return start


@pytest.mark.slow
async def test_the_starter_outlives_a_restart_beside_a_pin_until_it_is_unloaded(cluster, up):
    assert await up(cpu_cards=2) == {STARTER_NAME: "cpu"}
    await cluster.order("load", model="a", source="a.gguf")
    assert await up(cpu_cards=2) == await up() == {STARTER_NAME: "cpu", "a": "cpu1"}
    assert "`up` brings it back" in await cluster.order("unload", model=STARTER_NAME)
    assert await up() == {"a": "cpu1"}
    await cluster.order("unload", model="a")
    assert await up() == {STARTER_NAME: "cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("card", ["cpu", "cpu1"])
async def test_a_starter_that_was_replaced_or_unloaded_stays_away(cluster, up, card):
    await up(cpu_cards=2)
    if card == "cpu1":
        await cluster.order("unload", model=STARTER_NAME)
    await cluster.order("load", model="a", source="a.gguf", gpu=card)
    assert await up(cpu_cards=2) == {"a": card}


@pytest.fixture
def busy_disk(monkeypatch):
    """Once `free` is cleared, every fsync waits for it."""
    disk, fsync = SimpleNamespace(free=threading.Event(), waiting=0), os.fsync

    def slow_fsync(descriptor):
        if not disk.free.is_set():
            assert threading.current_thread() is not threading.main_thread()
            disk.waiting += 1
            disk.free.wait(60)
        fsync(descriptor)

    disk.free.set()
    monkeypatch.setattr(os, "fsync", slow_fsync)
    yield disk
    disk.free.set()


async def test_a_box_serves_while_its_disk_is_busy_and_then_saves_every_pin(
    cluster, settings, busy_disk
):
    await cluster.own_box(**settings, cpu_cards=2)
    busy_disk.free.clear()
    loads = [
        cluster.run(cluster.order("load", model=model, source=f"{model}.gguf", gpu=card))
        for model, card in (("a", "cpu"), ("b", "cpu1"))
    ]
    for model in "ab":
        await cluster.serving(1, model)
        assert (await cluster.ask.chat("hello", model=model)).content == "hello"
    await until(lambda: busy_disk.waiting >= 2)  # engines.toml and pins.toml
    assert not any(load.done() for load in loads)
    busy_disk.free.set()
    await asyncio.gather(*loads)
    saved = PinStore(cluster.home / "boxes" / "b" / "pins.toml")
    assert {pin.model for pin in saved.pins} == saved.files.keys() == {"a", "b"}


async def test_changes_of_ownership_wait_for_a_busy_disk_in_order(tmp_path, busy_disk):
    ownership = Ownership(tmp_path, "engine")
    busy_disk.free.clear()
    changes = asyncio.gather(
        ownership.claim("a", OwnedModel()),
        ownership.claim("b", OwnedModel(1)),
        ownership.disown("a"),
    )
    await until(lambda: busy_disk.waiting)
    busy_disk.free.set()
    await changes
    assert Ownership(tmp_path, "engine").models == {"b": OwnedModel(1)}


async def test_orders_open_no_key_pin_or_model_folder_on_the_event_loop(cluster, settings):
    await cluster.own_box(**settings)
    on_loop, watching = [], [True]

    def note(event, arguments):
        if watching and event in ("open", "os.scandir", "os.listdir", "os.remove", "os.rename"):
            path, frame = str(arguments[0]), sys._getframe()
            is_ours = path.endswith((".toml", "models", "default")) or ".toml." in path
            if is_ours and threading.current_thread() is threading.main_thread():
                while frame and "tokenroom_boxagent" not in frame.f_code.co_filename:
                    frame = frame.f_back
                on_loop.extend([path] if frame else [])

    sys.addaudithook(note)  # a hook cannot be removed, only switched off
    try:
        await cluster.order("load", model="m", source=f"hf:{STARTER_REPO}", draft="a.gguf")
        await cluster.order("unload", model="m")
        assert "Removed" in await cluster.order("remove", model="m")
    finally:
        watching.clear()
    assert on_loop == []


async def test_a_box_names_the_way_back_when_the_operators_key_is_lost(cluster, settings):
    await cluster.own_box(**settings)
    room, box = await cluster.operator()
    (cluster.home / "operator.toml").write_text("")
    await room.boxes()
    with pytest.raises(BadRequestError, match=r"operator\.toml is empty\. Restore it"):
        await room.submit(box, Type.UNLOAD_MODEL, Order())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_list_of_engines_is_rebuilt(tmp_path, damage):
    (path := tmp_path / "engines.toml").write_bytes(damage)
    PidFile(path).kill_leftovers()
    assert tomllib.loads(path.read_text()) == {"version": 1, "started": {}}


@pytest.mark.parametrize("damage", [*DAMAGE, b"[model.m]\ngot_ctx = 'many'"])
async def test_a_damaged_list_of_loaded_models_is_rebuilt(tmp_path, damage):
    await Ownership(tmp_path, "engine").claim("m", OwnedModel())
    (path,) = tmp_path.glob("loaded-*.toml")
    path.write_bytes(damage)
    assert Ownership(tmp_path, "engine").models == {}
    assert tomllib.loads(path.read_text())["model"] == {}


def test_a_later_releases_list_of_engines_is_not_taken_for_damage(tmp_path):
    (path := tmp_path / "engines.toml").write_text("version = 2")
    with pytest.raises(SetupError, match="Upgrade"):
        PidFile(path).kill_leftovers()
    assert path.read_text() == "version = 2"
