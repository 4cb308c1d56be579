"""A model's options: from `load`, in pins.toml and in the settings."""

import dataclasses
import json
import tomllib
from pathlib import Path

import pytest

from tests.support import llama_server
from tests.support.cluster import run_on
from tests.support.gguf import write_gguf
from tests.support.kinds import SCRIPTED
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, SetupError
from tokenroom_boxagent.builds.build import OWN, Build
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files.gguf_header import read_shape
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.embedding import EmbeddingSetup
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_cli import commands
from tokenroom_cli.model_options import from_flags
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.work.embed import EmbedRequest

RELEASED_PINS = """\
version = 1

[[pin]]
model = "qwen"
source = "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M"
devices = [
    "GPU-1",
]
ctx = 8192
slots = 2
draft = "small.gguf"
replaces = "old=old.gguf"

[[pin]]
model = "shared"
source = "qwen3:8b"
engine = "127.0.0.1:11434"

[files]
qwen = [
    "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M",
]
"""


def test_a_released_pins_file_opens_whole_and_is_version_2_only_while_it_has_options(tmp_path):
    (path := tmp_path / "pins.toml").write_text(RELEASED_PINS)
    store = PinStore(path)
    assert [(pin.model, pin.ctx) for pin in store.pins] == [("qwen", 8192), ("shared", None)]
    options = {"thinking": "low", "sampling": {"top_k": 20}, "embedding": False}
    store.change(drop=[], add=(pin := Pin(model="n", source="n", engine="e", options=options)))
    assert (tomllib.loads(path.read_text())["version"], PinStore(path).pins[2]) == (2, pin)
    store.change(drop=[pin])
    assert tomllib.loads(path.read_text()) == tomllib.loads(RELEASED_PINS)
    path.write_text("version = 4")
    with pytest.raises(SetupError, match="Upgrade"):
        PinStore(path)


def test_the_flags_of_load_become_an_orders_options(monkeypatch):
    orders = []
    monkeypatch.setattr(
        "tokenroom_cli.actions.orders.give_order", lambda *args: orders.append(args[-1])
    )
    flags = "--thinking off --sampling top-k=20,top_p=0.8 --sampling min_p=0 --optional-tools"
    for more in ([], [*flags.split(), "--thinking-sampling", "temperature = 0.6"]):
        commands.app(["load", "m", "m.gguf", *more], standalone_mode=False)
    assert "options" not in orders[0].to_payload()
    assert orders[1].to_payload()["options"] == {
        "thinking": "none",
        "sampling": {"top_k": 20, "top_p": 0.8, "min_p": 0},
        "thinking_sampling": {"temperature": 0.6},
        "optional_tools": True,
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"thinking": "hard"}, "Bad --thinking: should be 'none', 'minimal'"),
        ({"pooling": "--lora"}, "Bad --pooling: should be 'mean'"),
        ({"sampling": "hot"}, "--sampling should look like"),
        ({"sampling": "top_p=2"}, "Bad top_p in --sampling: should be less"),
        ({"thinking_sampling": "temp=1"}, "temp in --thinking-sampling: is not one of temperature"),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    with pytest.raises(SetupError, match=words):
        from_flags(**flags)


def test_the_settings_have_a_table_for_each_model(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    config = tmp_path / "home" / "config.toml"
    config.write_text("[model_options.qwen3.5]\nthinking = false\nsampling.top_k = 20\n")
    expected = {"qwen3.5": ModelOptions(thinking="none", sampling={"top_k": 20})}
    assert Settings.load().model_options == expected
    config.write_text("[model_options.m]\nthinks = true\n")
    with pytest.raises(SetupError, match=r"config\.toml: thinks of 'm' is not one of .*embedding"):
        Settings.load()
    monkeypatch.setenv("TOKENROOM_MODEL_OPTIONS", '{"e": {"embedding": true}}')
    assert Settings.load().model_options == {"e": ModelOptions(embedding=True)}


@pytest.mark.parametrize(
    ("architecture", "fields", "options", "flags"),
    [
        ("llama", {}, {}, None),
        ("llama", {"pooling_type": 1}, {"embedding": False}, None),
        ("llama", {"context_length": 32768}, {"embedding": True}, "mean 8192 8192"),
        ("llama", {"context_length": 1000}, {"pooling": "cls"}, "cls 1000 1000"),
        ("nomic-bert", {"context_length": 2048}, {}, "mean 2048 2048"),
        ("new", {"attention__causal": 0, "pooling_type": 2}, {}, "cls 8192 8192"),
        ("qwen3", {"pooling_type": 3}, {}, "last"),
    ],
)
def test_the_header_tells_an_embedding_model_and_how_to_start_it(
    tmp_path, architecture, fields, options, flags
):
    shape = read_shape(write_gguf(tmp_path / "m.gguf", architecture, **fields))
    plan = EmbeddingSetup.plan(Pin(model="m", source="m"), ModelOptions(**options), shape, None)
    assert (plan and pooling_and_batch_sizes(plan)) == flags


def pooling_and_batch_sizes(setup):
    """Return the values of those flags in the command line of an embedding model."""
    build, files = Build(OWN, None, Path("llama-server")), ModelFiles([Path("m.gguf")])
    command = Launch(build, DeviceGroup(()), files, ctx=setup.ctx, embedding=setup).command(8080)
    flags = ("--pooling", "--batch-size", "--ubatch-size")
    return " ".join(command[command.index(flag) + 1] for flag in flags if flag in command)


@pytest.mark.slow
async def test_options_change_without_a_reload_and_outlast_a_restart(cluster, tmp_path):
    async def launch():
        return json.loads((await cluster.ask.chat("launch", model="a")).content)

    await cluster.start(boxes=0)
    write_gguf(tmp_path / "models" / "a.gguf")
    write_gguf(tmp_path / "models" / "e.gguf", "bert", pooling_type=2, context_length=512)
    settings = {"model_dir": tmp_path / "models", "llama_server": llama_server.install(tmp_path)}
    settings["model_options"] = {"a": {"sampling": {"temperature": 0.1, "top_k": 5}}}
    box = await cluster.own_box(**settings)
    await cluster.order("load", model="a", source="a.gguf")
    await cluster.serving(1, "a")
    before = await launch()
    assert (before["temperature"], before["top_k"]) == (0.1, 5)
    said = await cluster.order(
        "load", model="a", source="a.gguf", options={"sampling": {"top_k": 9}}
    )
    assert "without a reload" in said
    assert await launch() == before | {"top_k": 9}
    detail = (await cluster.operator())[1].status.detail
    assert detail.cards[0].options == "sampling temperature=0.1,top_k=9"

    await stop(box.task)
    box = (await cluster.own_box(**settings)).box
    await until(lambda: box.cards and box.cards[0].warm)
    assert box.cards[0].options.sampling.top_k == 9

    assert "context of 512" in await cluster.order("load", model="e", source="e.gguf", ctx=4096)
    assert box.report().models[0].capabilities == ["embedding"]
    assert len((await run_on(box, EmbedRequest(texts=["a"]))).vectors[0]) == 8


async def test_a_pin_on_a_shared_engine_has_options_too_and_an_older_box_is_refused(cluster):
    await cluster.start(boxes=0)
    engine = await cluster.engine(SCRIPTED["lmstudio"])
    await cluster.own_box(engines=[engine.url])
    pin = {"model": "mine", "source": "n", "gpu": "lmstudio"}
    for effort, sent in (("low", "low"), ("max", "high")):
        await cluster.order("load", **pin, options={"thinking": effort})
        await cluster.serving(1, "mine")
        await cluster.ask.chat("x", model="mine")
        assert engine.requests[-1]["reasoning_effort"] == sent
    assert engine.changes == ["+n"]

    room, box = await cluster.operator()
    agent = box.status.agent.model_copy(update={"version": 1})
    older = dataclasses.replace(box, status=box.status.model_copy(update={"agent": agent}))
    order = Order(**pin, options={"thinking": "none"})
    with pytest.raises(BadRequestError, match=r"would ignore the options \(thinking none\)"):
        await room.submit(older, CommandType.LOAD, order)
