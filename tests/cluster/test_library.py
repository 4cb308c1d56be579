"""The library on real sockets, with a scripted llama.cpp and a stand-in for NVML.

The scripted estimate is 600 MiB and 1 MiB for every 8 tokens of context, and 1,024 MiB stay free.
"""

import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path

import ollama
import pytest

from tests.support.gguf import write_gguf
from tests.support.home import ONE_MODEL, TWO_MODELS, Home
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, ForbiddenError, ModelError, ModelUnavailableError
from tokenroom_boxagent.library.sizing import Sizer
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol import messages
from tokenroom_protocol.commands import Order, Receipt
from tokenroom_protocol.library import Step


@pytest.fixture
async def home(cluster, tmp_path, monkeypatch):
    await cluster.start(boxes=0)
    return Home(cluster, tmp_path, monkeypatch)


def models_on(box):
    return sorted(card.model for card in box.box.cards)


async def test_a_name_loads_once_in_every_dialect_and_gives_way_to_the_next(cluster, home):
    box = await home.box()
    await home.add("a", "b")
    http = await cluster.gateway()
    for path, headers, key in (
        ("/v1/models", {}, "data"),
        ("/v1/models", {"anthropic-version": "2023-06-01"}, "data"),
        ("/api/tags", {}, "models"),
    ):
        entries = (await (await http.get(path, headers=headers)).json())[key]
        assert [entry["state"] for entry in entries] == ["unloaded"] * 2
    assert (await cluster.ask.count_tokens("Hello", model="a")).estimated
    with pytest.raises(BadRequestError, match="cannot rerank"):
        await cluster.ask.rerank("query", ["text"], model="a")
    with pytest.raises(ModelUnavailableError):
        await cluster.ask.chat("Hello", model="c.gguf")
    assert models_on(box) == []

    launches = await asyncio.gather(*(home.launch_of("a") for _ in range(6)))
    assert len({launch["pid"] for launch in launches}) == 1
    assert (await cluster.ask.chat("Hello", model="b")).content == "Hello"
    assert models_on(box) == ["b"]
    assert "took the place of 'a'" in (await home.listed())["b"].cards[0].reason


@pytest.mark.slow
async def test_a_running_answer_outlasts_any_limit_while_a_stream_waits_with_keepalives(
    cluster, home
):
    cluster.limit(drain_s=0.01, http_quiet_s=0.05, library_turn_s=0.01)
    box = await home.box()
    await home.add("a", "b")
    running = cluster.run(cluster.ask.chat("one PAUSE two", model="a"))
    await until(Path("paused").exists)
    body = {"model": "b", "messages": [{"role": "user", "content": "Hi"}]}
    async with (await cluster.gateway()).post("/api/chat", json=body) as waiting:
        for _ in range(5):
            assert json.loads(await waiting.content.readline())["message"]["content"] == ""
        assert "waits for 'a'" in (await home.listed())["b"].reason
        Path("go").touch()
        assert '"content":"Hi' in await waiting.text()
    assert ((await running).content, (await running).attempts) == ("one two", 1)
    assert models_on(box) == ["b"]


@pytest.mark.slow
async def test_a_chat_model_leaves_room_for_the_small_ones(cluster, home):
    box = await home.box("b", 5200)
    write_gguf(home.folder / "b" / "models" / "long.gguf", context_length=131072)
    await home.add("e", "long", ctx=None)
    await cluster.ask.embed(["Hello"], model="e")
    await cluster.order("unload", model="e")
    await cluster.ask.chat("Hello", model="long")
    assert (await cluster.ask.embed(["Hello"], model="e")).vectors
    assert models_on(box) == ["e", "long"]
    assert 16000 < (await home.listed())["long"].ctx < 22000


@pytest.mark.slow
async def test_ollamas_clients_load_list_and_stop_models_but_no_pin(cluster, home):
    box = await home.box("b", ONE_MODEL, ONE_MODEL)
    await cluster.order("load", model="pinned", source="c.gguf", gpu="1")
    await home.add("a", "faulty")
    await cluster.gateway()
    client = ollama.AsyncClient(cluster.gateway_url)
    cluster.exits.push_async_callback(client.close)

    async def running():
        return {model.model: model.expires_at for model in (await client.ps()).models}

    assert (await client.generate("a:latest", keep_alive="1h30m")).done_reason == "load"
    assert 5300 < ((await running())["a"] - datetime.now(UTC)).total_seconds() <= 5400
    for model in ("a", "pinned"):
        assert (await client.generate(model, keep_alive=0)).done_reason == "unload"
    await until(lambda: models_on(box) == ["pinned"])
    assert (await client.generate("a", "Hello", keep_alive="0s")).response == "Hello"
    await until(lambda: models_on(box) == ["pinned"])
    assert list(await running()) == ["pinned"]
    with pytest.raises(ollama.ResponseError, match="the tensors are in a muddle"):
        await client.generate("faulty")


@pytest.mark.slow
async def test_failures_reach_the_caller_and_leave_nothing_behind(cluster, home):
    box = await home.box()
    await home.add("faulty", "a")
    await home.add("big", source="b.gguf", ctx=8192)
    with pytest.raises(ModelError, match=r"failed on 'b': .*the tensors are in a muddle"):
        await cluster.ask.chat("Hello", model="faulty")
    await cluster.ask.chat("Hello", model="a")
    with pytest.raises(ModelUnavailableError, match="fits no card"):
        await cluster.ask.chat("Hello", model="big")
    assert models_on(box) == ["a"]
    with pytest.raises(BadRequestError, match="There is no file"):
        await home.add("missing")
    with pytest.raises(ForbiddenError, match="outside the box's model folder"):
        await home.add("outside", source="../llama-server")
    with pytest.raises(BadRequestError, match="It has: a, big, faulty"):
        await (await home.editor()).drop("nothing")


@pytest.mark.slow
async def test_a_pin_takes_its_card_from_the_library_and_a_change_reloads_only_if_it_must(
    cluster, home
):
    box = await home.box("b", TWO_MODELS)
    await home.add("a", "b")
    first = await home.launch_of("a")
    await (await home.editor()).change("a", copies=1)
    assert await home.launch_of("a") == first
    await home.add("a", ctx=2048)
    await until(lambda: [c.engine_model.ctx for c in box.box.cards] in ([], [2048]))
    assert "2048" in (await home.launch_of("a"))["flags"]

    assert "context of 4096" in await cluster.order("load", model="b")
    assert models_on(box) == ["b"]
    with pytest.raises(ModelUnavailableError, match="Each has a pin"):
        await cluster.ask.chat("Hello", model="a")
    await (await home.editor()).drop("b")
    await home.kill(box)
    await home.box("b", TWO_MODELS)
    await cluster.serving(1, "b")


async def test_the_library_outlives_the_bridge_and_returns_to_a_reinstalled_box(cluster, home):
    first = await home.box("one")
    await home.add("a")
    await home.box("two")
    stored = cluster.home / "boxes" / "two" / "library.toml"
    await until(stored.exists)
    await home.kill(first)
    await stop(cluster.bridge_task)
    await cluster.bridge()
    assert (await cluster.ask.chat("Hello", model="a")).node == "two"

    damaged = cluster.home / "boxes" / "one" / "library.toml"
    damaged.write_bytes(bytes(100))
    back = await home.box("one")
    await until(lambda: damaged.read_bytes() == stored.read_bytes())
    assert damaged.with_name("library.old.toml").read_bytes() == bytes(100)
    assert "only zero bytes" in back.box.notices[0].message


async def test_an_emptied_file_is_reported(cluster, home):
    (folder := cluster.home / "boxes" / "b").mkdir(parents=True)
    (folder / "library.toml").touch()
    notice = (await home.box()).box.notices[0].message
    assert notice.endswith("is empty. If no other box has it, add the models again.")


async def test_changes_at_the_same_moment_are_all_kept(home):
    await home.box("one"), await home.box("two")
    await home.add("a")
    editor = await home.editor()
    entry = (await editor.read()).by_name["a"]
    await asyncio.gather(
        *(editor.put(entry.model_copy(update={"model": name})) for name in "wxyz"), editor.drop("a")
    )
    assert (list((await editor.read()).by_name), editor.warnings) == (list("wxyz"), [])


async def test_an_entry_that_could_never_load_is_refused(home):
    await home.box()
    (home.folder / "b" / "models" / "text.gguf").write_text("This is no model.")
    editor = await home.editor()
    for name, fields, refusal in (
        ("a", {"options": {"experts_in_ram": "all"}}, "has no experts"),
        ("a", {"draft": "text.gguf"}, "text.gguf is not a GGUF"),
        ("a\n", {}, "control character"),
    ):
        with pytest.raises(BadRequestError, match=refusal):
            await editor.add(name, Order(source="a.gguf", **fields), lambda _: None)
    assert (await editor.read()).entries == []


@pytest.mark.slow
async def test_a_command_waits_for_the_library_and_a_dropped_model_takes_no_more_requests(
    cluster, home
):
    box = await home.box("b", TWO_MODELS)
    await home.add("a", "b")
    await cluster.ask.chat("Hello", model="b")
    running = cluster.run(cluster.ask.chat("one PAUSE two", model="a"))
    await until(Path("paused").exists)
    with pytest.raises(BadRequestError, match="loaded as 'a', from the library"):
        await cluster.order("remove", model="a")
    editor = await home.editor()
    await editor.drop("a")  # the library now holds the card until that answer ends
    await editor.drop("b")
    assert [card.state for card in box.box.cards] == ["unloading"] * 2

    pinning = cluster.run(cluster.order("load", model="c", source="c.gguf", ctx=4096))

    async def is_waiting():
        operations = (await cluster.operator())[1].status.detail.operations
        return any("Waiting for a library model" in operation.task for operation in operations)

    await until(is_waiting)
    Path("go").touch()
    assert "is ready" in await pinning
    assert ((await running).content, models_on(box)) == ("one two", ["c"])


async def test_a_missing_file_is_used_as_soon_as_it_is_back(cluster, home):
    cluster.limit(search_s=0.05, load_retry_s=1000)
    box = await home.box()
    await home.add("a")
    # While the box still measures the model, the missing file would give another error.
    await until(lambda: box.role.service._controller.residents.sizer._sizings)
    file = home.folder / "b" / "models" / "a.gguf"
    away = file.rename(home.folder / "away")
    with pytest.raises(ModelError, match=r"Cannot get a\.gguf"):
        await cluster.ask.chat("Hello", model="a")
    away.rename(file.with_name("renamed.gguf"))
    await home.state_is("a", "unloaded")
    assert (await cluster.ask.chat("Hello", model="a")).content == "Hello"


async def test_a_request_waits_for_a_box_that_restarts_but_not_for_a_drained_one(cluster, home):
    box = await home.box()
    await home.add("a")
    await cluster.order("unload", drain=True)
    with pytest.raises(ModelUnavailableError, match="drained"):
        await cluster.ask.chat("Hello", model="a")
    await box.role.service.finish()
    await home.state_is("a", "unloaded")
    asked = cluster.run(cluster.ask.chat("Hello", model="a"))
    await home.kill(box)
    await home.box()
    assert (await asked).content == "Hello"


async def test_an_estimate_that_a_load_has_disturbed_is_not_remembered(cluster, home, monkeypatch):
    await home.box("b", TWO_MODELS)
    await home.add("a")
    began, has_loaded, launch = asyncio.Event(), asyncio.Event(), Sizer._launch

    async def misread_once(sizer, entry, *rest):
        if entry.model != "b" or began.is_set():
            return await launch(sizer, entry, *rest)
        began.set()
        await has_loaded.wait()
        return None, True

    monkeypatch.setattr(Sizer, "_launch", misread_once)
    await home.add("b")
    await began.wait()
    await cluster.ask.chat("Hello", model="a")
    has_loaded.set()
    await cluster.ask.chat("Hello", model="a")
    assert (await cluster.ask.chat("Hello", model="b")).content == "Hello"


async def test_a_box_takes_no_forged_or_replayed_library_and_no_step_outside_it(cluster, home):
    box = await home.box("b", ONE_MODEL, ONE_MODEL)
    await cluster.order("load", model="pinned", source="c.gguf", gpu="1")
    await home.add("a")
    editor = await home.editor()
    room, address = editor.operator, editor.boxes[0].address
    old = (await room.exchange(messages.AskLibrary(to=address))).library
    await home.add("b")
    await (await home.editor()).drop("a")
    current = (await room.exchange(messages.AskLibrary(to=address))).library

    altered = old.model_copy(
        update={"document": old.document.replace('"version":1', '"version":9')}
    )
    stranger = OperatorKey.make().sign(altered.signed_bytes)
    for library, refusal in (
        (old, "has a newer library"),
        (altered, "was altered"),
        (altered.model_copy(update={"signature": stranger}), "another operator"),
        (altered.model_copy(update={"signature": None}), "not signed"),
    ):
        reply = await room.exchange(messages.LibraryCopy(to=address, library=library))
        assert refusal in reply.outcome.read(Receipt).message

    for number, (action, model, gpu) in enumerate(
        [("load", "a", "0"), ("load", "b", "1"), ("unload", "pinned", "1"), ("load", "b", "9")]
    ):
        step = Step(
            id=f"s{number}",
            term=1,
            digest=current.digest,
            action=action,
            model=model,
            gpu=gpu,
            evict=["pinned"],
        )
        await room.exchange(messages.LibraryStep(to=address, step=step), 0.001)
    reply = await room.exchange(messages.ListCards(to=address))
    assert reply.report.fields["library"]["lastStep"] == "s3"
    assert [(card.model, card.state) for card in box.box.cards] == [("pinned", "ready")]


async def test_a_killed_boxs_answer_continues_on_a_box_that_loads_the_model(cluster, home):
    boxes = {node: await home.box(node) for node in ("one", "two")}
    await home.add("a")
    async with cluster.ask.stream("one two PAUSE three", model="a") as stream:
        first = await anext(aiter(stream))
        await until(Path("paused").exists)
        await home.kill(boxes.pop(first.node))
        Path("go").touch()
        assert first.content + "".join([delta.content async for delta in stream]) == "one two three"
    assert [(await stream.result()).node] == list(boxes)


@pytest.mark.slow
async def test_pins_share_a_card_if_all_fit_and_start_again_in_order(cluster, home):
    box = await home.box("b", TWO_MODELS)
    await cluster.order("load", model="a", source="a.gguf", ctx=4096)
    await cluster.order("load", model="e", source="e.gguf", beside=True)
    with pytest.raises(BadRequestError, match=r"will not fit.*shares the card with 'a'"):
        await cluster.order("load", model="b", source="b.gguf", ctx=4096, beside=True)
    with pytest.raises(BadRequestError, match="shared by 'a' and 'e'"):
        await cluster.order("load", model="b", source="b.gguf")
    await cluster.order("load", model="a", source="a.gguf", ctx=2048)
    room, remote = await cluster.operator()
    assert [log.model for log in await room.logs(remote, "0")] == [None, "e"]

    await home.kill(box)
    box = await home.box("b", TWO_MODELS)
    await until(lambda: [card.state for card in box.box.cards] == ["ready"] * 2)
    assert "2048" in (await home.launch_of("a"))["flags"]
    await cluster.order("unload", model="a")
    assert (await cluster.ask.embed(["Hello"], model="e")).gpu == "0"
