"""What the bridge does when one name stands for two models."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom._name_clashes import clash_warnings
from tokenroom_protocol.cards import BoxReport
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.overview import Overview
from tokenroom_protocol.work.embed import pack_vector

SMALL = {"label": "small.gguf", "sha256": "1" * 64, "dimensions": 4}
LARGE = {"label": "large.gguf", "sha256": "2" * 64, "dimensions": 6}
TWIN_OF_SMALL = {"label": "twin.gguf", "sha256": "3" * 64, "dimensions": 4}
QWEN = {"label": "qwen-q4.gguf", "architecture": "qwen3", "layers": 36, "normDigest": "aa"}
QWEN_ON_OLLAMA = {"label": "qwen3:8b", "layers": 36}
FINE_TUNE = QWEN | {"label": "tuned.gguf", "normDigest": "bb"}


def embedder(rig, address, identity, since=None, **card):
    rig.box(address, identity=identity, since=since, capabilities=["embedding"], **card)


def embed(rig, request_id, **fields):
    return rig.ask(request_id, model="m", messages=None, embed=["text"], **fields)


def vectors(dimensions):
    return [pack_vector([1.0] * dimensions)]


def serving(rig):
    """Returns the boxes that get some of a few embedding requests, and ends those requests."""
    dispatches = [frame for name in "1234" for frame in embed(rig, name)]
    for name in "1234":
        rig.cancel(name)
    return {frame.to for frame in dispatches if frame.type is Type.REQUEST}


def warnings(rig):
    asking = Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "o", "detail": True}, sender="c")
    return clash_warnings([], Overview.from_payload(rig.feed(asking)[0].payload["overview"]))


@pytest.mark.parametrize("other", [LARGE, TWIN_OF_SMALL])
def test_a_second_embedding_model_is_left_out_until_the_first_is_gone(other):
    rig = Rig()
    embedder(rig, "a", SMALL, since=20)
    embedder(rig, "b", other, since=10)
    embedder(rig, "c", SMALL, since=30)
    assert serving(rig) == {"a", "c"}
    (listed,) = rig.models()
    assert listed["available"] == 2
    assert [card["state"] for card in listed["cards"]] == ["ready", "failed", "ready"]
    (line,) = warnings(rig)
    assert line.startswith("Card 0 of 'b' is left out, because 'm' stands for small.gguf")
    assert "`tokenroom unload m --node b --gpu 0`" in line

    rig.box("a", models=[])
    assert serving(rig) == {"c"}
    rig.box("c", models=[])
    assert (serving(rig), warnings(rig)) == ({"b"}, [])


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_new_bridge_gives_the_name_to_the_model_that_has_served_longest(order):
    rig = Rig(settle=False)
    for address in order:
        embedder(rig, address, *{"a": (SMALL, 10), "b": (LARGE, 20)}[address])
    rig.wait(1)
    assert serving(rig) == {"a"}


def test_a_name_waits_for_its_model_while_that_restarts():
    rig = Rig()
    embedder(rig, "a", SMALL, since=10)
    embedder(rig, "b", LARGE, since=20)
    embedder(rig, "a", SMALL, since=10, state="restarting")
    assert serving(rig) == set()
    rig.kill("a")
    assert embed(rig, "r") == []
    rig.box("a2", node="a", state="loading")
    rig.wait(20)
    embedder(rig, "a2", SMALL, since=30, node="a")
    assert [frame.to for frame in rig.dispatches("r")] == ["a2"]


def test_a_box_that_returns_does_not_take_its_old_name_back():
    rig = Rig(box_grace_s=5)
    embedder(rig, "a", SMALL, since=10)
    embedder(rig, "b", LARGE, since=20)
    rig.kill("a")
    rig.wait(5)
    assert serving(rig) == {"b"}
    embedder(rig, "a", SMALL, since=10)
    assert serving(rig) == {"b"}


def test_the_only_card_of_a_name_may_change_its_model():
    rig = Rig()
    embedder(rig, "a", SMALL, since=10)
    embedder(rig, "a", LARGE, since=20)
    assert (serving(rig), warnings(rig)) == ({"a"}, [])


@pytest.mark.parametrize("first", [None, SMALL])
def test_an_older_box_is_left_out_once_its_vectors_have_another_length(first):
    rig = Rig(attempts=1)
    embedder(rig, "a", first)
    embedder(rig, "old", None, agent={"version": 2})
    (to_a,), (to_old,) = embed(rig, "1"), embed(rig, "2")
    rig.answer(to_a, embeddings=vectors(4))
    (again,) = rig.answer(to_old, embeddings=vectors(6))
    rig.answer(again, embeddings=vectors(4))
    assert (rig.response("2")["node"], rig.response("2")["embeddings"]) == ("a", vectors(4))
    assert serving(rig) == {"a"}
    assert "this card has a model (6 dimensions)" in warnings(rig)[0]

    embedder(rig, "old", None, agent={"version": 2}, state="restarting")
    embedder(rig, "old", None, agent={"version": 2})
    rig.wait(1)
    assert serving(rig) == {"a", "old"}


def test_shortened_vectors_say_nothing_about_a_model():
    rig = Rig()
    embedder(rig, "a", LARGE)
    embedder(rig, "old", None)
    for name in "12":
        embed(rig, name, dimensions=2)
    for name in "12":
        rig.answer(rig.dispatches(name)[0], embeddings=vectors(2))
    assert serving(rig) == {"a", "old"}


def test_status_warns_of_mixed_vectors_where_no_bridge_keeps_them_apart():
    boxes = [
        BoxReport.from_payload(
            {"instanceId": node, "node": node, "models": [{"model": "m", "identity": identity}]}
        )
        for node, identity in (("a", SMALL), ("b", LARGE))
    ]
    (line,) = clash_warnings(boxes, None)
    assert all(word in line for word in ("small.gguf", "large.gguf", "bridge"))


def stream_that_lost_its_box(first, second):
    rig = Rig(box_grace_s=5)
    rig.box("a", identity=first, continues=["text"])
    (dispatch,) = rig.ask("r", stream=True)
    rig.box("b", identity=second, continues=["text"])
    rig.chunk(dispatch, 0)
    said = warnings(rig)
    rig.kill("a")
    rig.wait(5)
    return rig, said


@pytest.mark.parametrize(
    ("first", "second"),
    [(QWEN, QWEN | {"label": "q8.gguf"}), (QWEN, QWEN_ON_OLLAMA), (QWEN, None), (None, QWEN)],
)
def test_the_same_or_an_unknown_model_continues_an_answer(first, second):
    rig, said = stream_that_lost_its_box(first, second)
    job = rig.dispatches("r")[1].payload["job"]
    assert (job["continues"]["content"], job["writtenBy"]["layers"], said) == ("x", 36, [])


def test_a_different_model_does_not_continue_an_answer():
    rig, (warning,) = stream_that_lost_its_box(QWEN, FINE_TUNE)
    assert len(rig.dispatches("r")) == 1
    assert rig.response("r")["errorCode"] == "box_offline"
    assert "different model" in rig.response("r")["error"]
    assert warning.startswith("Warning: 'm' stands for different models: qwen-q4.gguf")
    assert "tuned.gguf" in warning


def test_a_different_model_may_start_a_request_afresh():
    rig = Rig()
    rig.box("a", identity=QWEN)
    rig.ask("r", stream=True)
    rig.box("b", identity=FINE_TUNE)
    rig.kill("a")
    assert [frame.to for frame in rig.dispatches("r")] == ["a", "b"]


def test_a_new_bridge_learns_from_the_box_which_model_began_an_answer():
    rig = Rig()
    job = {"replyTo": "client", "requestId": "r", "attempt": 2, "firstSeq": 1, "writtenBy": QWEN}
    job |= {"deadlineMs": 60_000, "chunkDeadlineMs": 60_000, "continues": {"content": "x"}}
    request = {"model": "m", "messages": user("hi"), "stream": True}
    rig.held["unknown"] = {"attempt": {"request": request, "gpu": "0", "job": job}}
    rig.box("unknown", continues=["text"])
    rig.box("tuned", identity=FINE_TUNE, continues=["text"])
    rig.kill("unknown")
    rig.box("same", identity=QWEN, continues=["text"])
    assert [frame.to for frame in rig.dispatches("r")] == ["unknown", "same"]
