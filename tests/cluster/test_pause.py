"""A paused box hands its answers over, frees its memory, and comes back on `resume`."""

import asyncio

import psutil
import pytest

from tests.support.commands import is_alive
from tests.support.home import Home
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, BoxOfflineError, ModelUnavailableError
from tokenroom_boxagent.rest import pause_files
from tokenroom_cli.actions.pause import set_paused
from tokenroom_cli.home.box_folder import state_folder

STORY = "one two PAUSE three four"


@pytest.fixture
async def home(cluster, tmp_path, monkeypatch):
    await cluster.start(boxes=0)
    return Home(cluster, tmp_path, monkeypatch)


async def as_owner(cluster, node, *, paused):
    """Run the command on the box's machine, with neither a room nor a key."""
    settings = cluster.settings(rvs_url=["ws://127.0.0.1:1"], rvs_token=[])
    await asyncio.to_thread(set_paused, settings, node, paused=paused)


async def whole(stream):
    async with stream as deltas:
        text = "".join([delta.content async for delta in deltas])
        return text, await deltas.result()


async def test_answers_move_mid_sentence_without_a_failover_or_a_lost_attempt(cluster, capsys):
    cluster.limit(pause_grace_s=900, attempts=1)
    await cluster.start(boxes=1, continues=("content",))
    (first,) = cluster.boxes
    streams = [cluster.run(whole(cluster.ask.stream(STORY))) for _ in range(3)]
    unstreamed = cluster.run(cluster.ask.chat(STORY))
    await until(lambda: first.engine.paused == 4)
    second = await cluster.box("b1", continues=("content",))
    second.engine.go.set()
    await cluster.serving(2)

    await as_owner(cluster, "b0", paused=True)
    assert "'b0' is paused" in capsys.readouterr().out
    for text, result in await asyncio.gather(*streams):
        assert (text, result.node) == ("one two three four", "b1")
    assert (await unstreamed).content == "one two three four"
    await until(lambda: first.engine.aborted == 4)
    assert (await cluster.ask._room().overview()).failovers == 0
    (listed,) = await cluster.ask.models()
    assert {card.node: card.state for card in listed.cards} == {"b0": "paused", "b1": "ready"}


@pytest.mark.parametrize("finishes", [True, False])
async def test_an_answer_that_cannot_move_gets_a_stated_time(cluster, capsys, finishes):
    cluster.limit(pause_grace_s=900 if finishes else 0.3)
    await cluster.start(boxes=1)
    (box,) = cluster.boxes
    answer = asyncio.create_task(whole(cluster.ask.stream(STORY)))
    await until(lambda: box.engine.paused)
    pausing = cluster.run(as_owner(cluster, None, paused=True))
    await until(lambda: box.box.is_paused)
    with pytest.raises(ModelUnavailableError, match=r"'b0' is paused.*tokenroom resume") as refusal:
        await cluster.serving(0)
        await cluster.ask.chat("Hello", model="m")
    assert refusal.value.paused_boxes == ["b0"]
    if finishes:
        await until(lambda: "gets 900 s" in capsys.readouterr().err)
        box.engine.go.set()
        assert (await answer)[0] == "one two three four"
    else:
        with pytest.raises(BoxOfflineError, match=r"broke off.*'b0' is paused"):
            await answer
    await pausing
    http = await cluster.http(box.url)
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    assert "is paused" in await (await http.post("/v1/chat/completions", json=body)).text()


async def test_engines_stop_stay_stopped_across_a_restart_and_come_back(cluster, home):
    box = await home.box()
    await cluster.order("load", model="a", source="a.gguf", ctx=4096)
    engine = psutil.Process((await cluster.launch_of("a"))["pid"])
    assert "has freed its memory" in await cluster.order("load", pause=True)
    assert not is_alive(engine)
    with pytest.raises(BadRequestError, match="is paused"):
        await cluster.order("load", model="b", source="b.gguf")

    await home.kill(box)
    box = await home.box()
    (card,) = box.box.report().models
    assert (card.model, card.state, card.rest) == ("a", "draining", "paused")
    assert not any(engine.is_running for engine in box.role.service._controller._engines.all)
    assert await cluster.order("load", pause=False) == "'b' takes requests again."
    assert box.box.cards[0].state == "ready"
    assert (await cluster.launch_of("a"))["pid"] != engine.pid


async def test_the_library_moves_a_model_off_a_paused_card(cluster, home):
    cluster.limit(pause_grace_s=900)
    boxes = {node: await home.box(node) for node in ("b", "c")}
    await home.add("a")
    answer = cluster.run(cluster.ask.chat("PAUSE", model="a"))

    def writers():
        return [node for node, box in boxes.items() if any(c.in_flight for c in box.box.cards)]

    (first,) = await until(writers)
    await cluster.order("load", node=first, pause=True)
    await until(lambda: not boxes[first].box.cards and set(writers()) == boxes.keys() - {first})
    assert not answer.done()


async def test_a_stopped_box_starts_paused_and_a_damaged_file_is_named(cluster, capsys):
    await cluster.start(boxes=1)
    await cluster.boxes[0].kill()
    await as_owner(cluster, None, paused=True)
    assert "It will start paused" in capsys.readouterr().out
    box = await cluster.box("b0")
    await until(lambda: box.box.is_paused)
    await stop(box.task)

    (state_folder(cluster.settings(node="b0")) / pause_files.WISH_FILE).write_text("paused = 7")
    box = await cluster.box("b0")
    await until(lambda: any("pause.toml is damaged" in n.message for n in box.box.notices))
    await cluster.serving(1)


async def test_a_repeated_pause_gets_the_only_receipt(cluster, monkeypatch):
    cluster.limit(pause_grace_s=900)
    await cluster.start(boxes=1)
    (box,), folder, receipts = cluster.boxes, state_folder(cluster.settings(node="b0")), []
    monkeypatch.setattr(pause_files, "write_receipt", lambda _, receipt: receipts.append(receipt))
    cluster.run(cluster.ask.chat(STORY))
    await until(lambda: box.engine.paused)
    for _ in range(2):
        wish = pause_files.write_wish(folder, paused=True)
        await until(lambda wish=wish: wish.id in [receipt.id for receipt in receipts])
    box.engine.go.set()
    await until(lambda: any(r.is_final and r.id == wish.id for r in receipts))
    assert [r.id for r in receipts if r.is_final and "is paused" in r.message] == [wish.id]
