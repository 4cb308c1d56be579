"""One name for two models, on managed cards and on attached engines."""

import asyncio
import shutil

import pytest

from tests.support import llama_server
from tests.support.cluster import run_on
from tests.support.engine import vector_of
from tests.support.gguf import write_gguf
from tests.support.kinds import LMStudio
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, BoxOfflineError
from tokenroom._name_clashes import clash_warnings
from tokenroom_boxagent.cards.card import Card
from tokenroom_cli.actions import status
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.jobs import Continuation, Dispatch, JobInfo
from tokenroom_protocol.work.chat import ChatRequest

TEXTS = [f"text {number}" for number in range(300)]


def longer(text):
    return [*vector_of(text), 1.0, 1.0]


def mirrored(text):
    """Another model with vectors of the same length."""
    return [number * (-1) ** place for place, number in enumerate(vector_of(text))]


def models_in(result):
    """Returns the kinds of vector in a result: their length, and whether they are mirrored."""
    return {(len(vector), vector[1] < 0) for vector in result.vectors}


USUAL, LONGER, MIRRORED = {(8, False)}, {(10, False)}, {(8, True)}


@pytest.fixture
async def managed(cluster, tmp_path):
    """Settings for a box with two embedding models, two chat models and a copy of one of each."""
    await cluster.start(boxes=0)
    folder = tmp_path / "models"
    for name, layers in (("one", 1), ("two", 2)):
        write_gguf(folder / f"embed-{name}.gguf", "bert", block_count=layers, embedding_length=8)
        write_gguf(folder / f"chat-{name}.gguf", block_count=layers)
    for kind in ("embed", "chat"):
        shutil.copy(folder / f"{kind}-one.gguf", folder / f"{kind}-copy.gguf")
    return {"model_dir": folder, "llama_server": llama_server.install(tmp_path)}


async def embedding_engine(cluster, model=vector_of):
    engine = await cluster.engine(embedding=True)
    engine.vector_of = model
    return engine


async def warnings(cluster, node):
    room, _ = await cluster.operator(node)
    boxes, listing = await room.boxes(), await room.bridge_listing()
    return clash_warnings([box.status for box in boxes], listing.overview)


async def printed_status(cluster, capsys):
    await asyncio.to_thread(status.show, cluster.settings(), None, as_json=False)
    return capsys.readouterr().out


async def listed_states(cluster):
    return {card.node: card.state for model in await cluster.ask.models() for card in model.cards}


async def until_states(cluster, **states):
    async def match():
        return await listed_states(cluster) == states

    await until(match)


@pytest.mark.slow
@pytest.mark.parametrize("model", [longer, mirrored])
async def test_of_two_attached_models_the_first_keeps_the_name_also_under_a_new_bridge(
    cluster, model
):
    await cluster.start(boxes=0)
    first = await cluster.box("z-first", await embedding_engine(cluster))
    await cluster.serving(1)
    second = await cluster.box("second", await embedding_engine(cluster, model))
    await until_states(cluster, **{"z-first": "ready", "second": "failed"})
    assert models_in(await cluster.ask.embed(TEXTS)) == USUAL
    (line,) = await warnings(cluster, "second")
    assert line.startswith("Card llamacpp of 'second' is left out")

    await stop(cluster.bridge_task)
    await cluster.bridge()
    await until_states(cluster, **{"z-first": "ready", "second": "failed"})
    assert models_in(await cluster.ask.embed(TEXTS)) == USUAL
    assert second.engine.embedded == []

    await first.kill()
    await until_states(cluster, second="ready")
    assert models_in(await cluster.ask.embed(TEXTS)) == (LONGER if model is longer else MIRRORED)


async def test_the_same_model_on_two_engines_shares_the_work(cluster):
    await cluster.start(boxes=2, embedding=True)
    assert models_in(await cluster.ask.embed(TEXTS)) == USUAL
    assert all(box.engine.embedded for box in cluster.boxes)
    assert await warnings(cluster, "b0") == []


async def test_a_box_with_two_models_under_one_name_serves_one_on_its_own_port(cluster):
    await cluster.start(boxes=0)
    first, second = await embedding_engine(cluster), await embedding_engine(cluster, longer)
    await second.stop()
    box = await cluster.own_box(engines=[second.url, first.url])
    await cluster.serving(1)
    await second.start()
    await until(lambda: [card.warm for card in box.box.cards] == [True, True])
    http = await cluster.http(box.url)

    async def lengths():
        answer = await http.post("/v1/embeddings", json={"model": "m", "input": TEXTS})
        return {len(entry["embedding"]) for entry in (await answer.json())["data"]}

    assert await asyncio.gather(*(lengths() for _ in range(4))) == [{8}] * 4
    assert (models_in(await cluster.ask.embed(TEXTS)), second.embedded) == (USUAL, [])
    _, remote = await cluster.operator()
    assert [card.state for card in remote.status.models] == ["ready", "failed"]
    assert "is left out, because 'm' stands for" in remote.status.detail.cards[1].fault


async def test_a_model_that_is_swapped_between_batches_answers_the_whole_request(cluster):
    await cluster.start(embedding=True, slots=1)
    engine = cluster.boxes[0].engine
    asking = asyncio.create_task(cluster.ask.embed([*TEXTS[:100], "PAUSE", *TEXTS[100:]]))
    await until(lambda: engine.paused)
    engine.vector_of = longer
    engine.go.set()
    result = await asking
    assert (models_in(result), len(result.vectors)) == (LONGER, 301)


async def test_a_box_refuses_to_continue_the_answer_of_another_model(cluster):
    await cluster.start(continues=["content"])
    box = cluster.boxes[0].box
    box.cards[0].file_identity = ModelIdentity(layers=2)
    request = ChatRequest(messages=[{"role": "user", "content": "a b"}])

    def begun_by(identity):
        times = {"deadline_ms": 9000, "chunk_deadline_ms": 9000}
        begun = {"first_seq": 1, "continues": Continuation(content="a"), "written_by": identity}
        return Dispatch(job=JobInfo(request_id="r", attempt=2, **times, **begun))

    assert (await run_on(box, request, begun_by(ModelIdentity(layers=2)))).content == "a b"
    with pytest.raises(BoxOfflineError, match="different model"):
        await run_on(box, request, begun_by(ModelIdentity(layers=3)))


@pytest.mark.slow
async def test_a_second_embedding_model_is_refused_unless_it_replaces_the_only_one(
    cluster, managed
):
    a, b = await cluster.own_box("a", **managed), await cluster.own_box("b", **managed)
    await cluster.order("load", "a", model="e", source="embed-one.gguf")
    with pytest.raises(BadRequestError, match=r"stands for embed-one.gguf .* of 'a'.*another name"):
        await cluster.order("load", "b", model="e", source="embed-two.gguf")
    assert b.box.cards == []

    assert "Warning" not in await cluster.order("load", "b", model="e", source="embed-copy.gguf")
    await cluster.serving(2, "e")
    with pytest.raises(BadRequestError, match="of 'b'"):
        await cluster.order("load", "a", model="e", source="embed-two.gguf")
    assert [card.source for card in a.box.cards] == ["embed-one.gguf"]

    await cluster.order("unload", "b", model="e")
    await cluster.order("load", "a", model="e", source="embed-two.gguf")
    assert (await cluster.ask.embed("text")).identity.label == "embed-two.gguf"


async def test_a_second_embedding_model_is_refused_on_another_card_of_the_box(cluster, managed):
    box = await cluster.own_box(cpu_cards=2, **managed)
    await cluster.order("load", model="e", source="embed-one.gguf", gpu="cpu")
    with pytest.raises(BadRequestError, match="on card cpu of 'b'"):
        await cluster.order("load", model="e", source="embed-two.gguf", gpu="cpu1")
    assert [card.gpu for card in box.box.cards] == ["cpu"]


async def test_a_load_is_checked_against_the_vectors_of_an_older_box(cluster, managed, monkeypatch):
    monkeypatch.setattr(Card, "identity", None)  # as in an older release
    await cluster.box("old", await embedding_engine(cluster, longer))
    await cluster.serving(1)
    await cluster.own_box(**managed)
    assert models_in(await cluster.ask.embed("text")) == LONGER
    with pytest.raises(BadRequestError, match=r"a model \(10 dimensions\) on card llamacpp"):
        await cluster.order("load", model="m", source="embed-one.gguf")


async def test_a_pin_on_a_shared_engine_is_refused_and_undone(cluster):
    await cluster.start(boxes=0)
    await cluster.box("first", await embedding_engine(cluster))
    await cluster.serving(1)
    studio = await cluster.engine(LMStudio)
    studio.embedding, studio.vector_of, studio.models = True, mirrored, []
    box = await cluster.own_box(engines=[studio.url])
    with pytest.raises(BadRequestError, match="different embedding model"):
        await cluster.order("load", model="m", source="n", gpu="lmstudio")
    await until(lambda: not box.box.cards)
    assert studio.changes == ["+n", "-n"]


@pytest.mark.slow
async def test_a_saved_pin_and_a_flag_that_bring_another_model_are_left_out(
    cluster, managed, capsys
):
    saved = await cluster.own_box("saved", **managed)
    await cluster.order("load", "saved", model="e", source="embed-one.gguf")
    await stop(saved.task)
    await cluster.own_box("now", **managed)
    await cluster.order("load", "now", model="e", source="embed-two.gguf")
    await until_states(cluster, now="ready")

    flag = f"e={managed['model_dir'] / 'embed-copy.gguf'}"
    late = [await cluster.own_box("saved", **managed)]
    late.append(await cluster.own_box("flag", models=[flag], **managed))
    await until(lambda: all(box.box.cards[0].warm for box in late))
    await until_states(cluster, now="ready", saved="failed", flag="failed")
    assert (await cluster.ask.embed(TEXTS)).identity.label == "embed-two.gguf"
    printed = await printed_status(cluster, capsys)
    assert "of 'saved' is left out, because 'e' stands for embed-two.gguf" in printed
    assert "`tokenroom unload e --node flag --gpu cpu" in printed


@pytest.mark.slow
async def test_load_and_status_warn_of_two_chat_models_under_one_name(cluster, managed, capsys):
    for node in "ab":
        await cluster.own_box(node, **managed)
    await cluster.order("load", "a", model="m", source="chat-one.gguf")
    assert "Warning" not in await cluster.order("load", "b", model="m", source="chat-copy.gguf")
    assert "Warning" not in await printed_status(cluster, capsys)

    said = await cluster.order("load", "b", model="m", source="chat-two.gguf")
    assert "Warning: 'm' also stands for a different model, chat-one.gguf" in said
    await cluster.serving(2)
    assert "Warning: 'm' stands for different models" in await printed_status(cluster, capsys)
