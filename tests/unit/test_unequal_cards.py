"""A request goes only to a card that can serve it, and waits for such a card."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_protocol.frames import Frame, Type

LONG = {"messages": user("word " * 8000)}  # 10,000 tokens
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PICTURE = {"messages": [{"role": "user", "content": [IMAGE]}]}
TOOLS = {"tools": [{"function": {"name": "f"}}]}
EMBED = {"messages": None, "embed": ["hi"]}
COUNT = {"messages": None, "count": {"messages": user("hi")}}


def room(policy="least-in-flight", **contexts):
    rig = Rig(policy=policy)
    for name, ctx in contexts.items():
        rig.box(name, ctx=ctx, slots=2, continues=["text"])
    return rig


def overview(rig):
    asking = Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "o", "detail": True}, sender="c")
    return rig.feed(asking)[0].payload["overview"]


def too_long(rig, dispatch, tokens, ctx):
    return rig.answer(dispatch, errorCode="context_exceeded", promptTokens=tokens, ctx=ctx)


@pytest.mark.parametrize("policy", ["least-in-flight", "earliest-finish"])
@pytest.mark.parametrize("work", [LONG, EMBED | {"embed": ["hi", "word " * 8000]}])
def test_a_long_prompt_goes_where_it_fits_and_the_listed_context_stays_the_smallest(policy, work):
    rig = room(policy, small=4096, large=32768)
    for number in range(20):
        (dispatch,) = rig.ask(str(number), **work)
        assert dispatch.to == "large"
        rig.answer(dispatch, embeddings=[""])
    assert rig.models()[0]["ctx"] == 4096


def test_long_prompts_wait_for_their_card_and_a_short_one_passes_them():
    rig = room(small=4096, large=32768)
    places = [[frame.to for frame in rig.ask(str(number), **LONG)] for number in range(100)]
    assert places == [["large"], ["large"]] + [[]] * 98
    assert [frame.to for frame in rig.ask("short")] == ["small"]


def test_a_prompt_that_was_underestimated_moves_to_the_larger_card_at_no_cost():
    rig = room(small=4096, large=32768)
    (first,) = rig.ask("r")
    (second,) = too_long(rig, first, 5000, 4096)
    assert (first.to, second.to) == ("small", "large")
    rig.answer(second)
    assert (rig.response("r")["attempts"], overview(rig)["failovers"]) == (1, 0)


def test_a_prompt_that_fits_nowhere_gets_the_largest_cards_refusal():
    rig = room(small=4096, large=8192)
    (dispatch,) = rig.ask("r", **LONG)
    too_long(rig, dispatch, 10_000, 8192)
    assert (dispatch.to, rig.response("r")["ctx"]) == ("large", 8192)


def test_refusals_without_figures_cannot_go_round_for_ever():
    rig = room(a=100, b=200, c=0)
    rig.ask("r")
    for _ in range(3):
        too_long(rig, rig.dispatches("r")[-1], 0, 0)
    assert rig.response("r")["errorCode"] == "context_exceeded"


def test_long_streams_of_a_dead_box_all_move_to_the_other_large_card():
    rig = room(first=32768, small=4096, second=32768)
    streams = {name: rig.ask(name, stream=True, **LONG)[0] for name in "1234"}
    for dispatch in streams.values():
        rig.chunk(dispatch, 0)
    rig.kill("first")
    for name in sorted(streams, key=lambda name: streams[name].to != "second"):
        assert rig.dispatches(name)[-1].to == "second"
        rig.answer(rig.dispatches(name)[-1])
    assert [rig.response(name)["ok"] for name in streams] == [True] * 4


def test_losing_the_only_large_card_is_not_the_prompts_fault():
    rig = room(small=4096, large=32768)
    rig.ask("r", **LONG)
    rig.kill("large")
    rig.wait(9)
    assert len(rig.dispatches("r")) == 1
    rig.wait(2)
    too_long(rig, rig.dispatches("r")[1], 10_000, 4096)  # the estimate might have been too high
    assert rig.response("r")["errorCode"] == "box_offline"


@pytest.mark.parametrize(("capability", "work"), [("vision", PICTURE), ("tools", TOOLS)])
@pytest.mark.parametrize("asked", ["before", "during"])
def test_a_request_waits_for_the_only_capable_card_while_its_box_restarts(capability, work, asked):
    rig = Rig()
    rig.box("text", capabilities=[])
    rig.box("able", capabilities=[capability])
    if asked == "before":
        rig.ask("r", **work)
    rig.kill("able")
    if asked == "during":
        rig.ask("r", **work)
    rig.wait(5)
    rig.box("again", node="able", state="loading")
    rig.wait(60)
    rig.box("again", node="able", capabilities=[capability])
    assert rig.dispatches("r")[-1].to == "again"
    assert "text" not in {frame.to for frame in rig.dispatches("r")}


def test_a_card_that_does_not_say_comes_before_one_that_is_known_to_lack_the_capability():
    rig = Rig()
    rig.box("text", capabilities=[])
    rig.box("unknown", state="loading")
    assert rig.ask("r", **PICTURE) == []
    assert rig.box("unknown", capabilities=[])[0].to in ("text", "unknown")  # for the refusal
    rig.box("unknown")
    assert {rig.ask(str(number), **PICTURE)[0].to for number in range(3)} == {"unknown"}


def test_a_stream_that_outgrows_its_card_is_continued_on_a_larger_one():
    rig = room(small=4096, large=32768)
    (first,) = rig.ask("r", stream=True)
    rig.chunk(first, 0, "It")
    rig.box("large", ctx=32768, state="restarting", continues=["text"])
    too_long(rig, first, 0, 4096)
    rig.ask("r", stream=True, resumeFrom=1)
    (second,) = rig.box("large", ctx=32768, continues=["text"])
    assert second.payload["job"]["continues"]["content"] == "It"


def test_a_capable_card_that_stays_away_is_an_outage_and_not_a_bad_request():
    rig = Rig()
    rig.box("text", capabilities=[])
    rig.box("able", capabilities=["vision"])
    rig.ask("running", **PICTURE)
    rig.kill("able")
    rig.ask("waiting", **PICTURE)
    rig.wait(11)
    assert {rig.response(name)["errorCode"] for name in ("running", "waiting")} == {"box_offline"}
    assert rig.ask("later", **PICTURE)[0].to == "text"  # whose box says that it reads no images


@pytest.mark.parametrize("code", ["overloaded", "model_not_loaded", "no_model_loaded"])
def test_refusals_are_no_failovers(code):
    rig = room(a=100)
    rig.ask("r")
    for _ in range(3):
        rig.answer(rig.dispatches("r")[-1], errorCode=code)
        rig.wait(1)
    assert (len(rig.dispatches("r")), overview(rig)["failovers"]) == (4, 0)
    rig.answer(rig.dispatches("r")[-1], errorCode="box_offline")
    assert overview(rig)["failovers"] == 1


@pytest.mark.parametrize(("work", "meant"), [({}, "chat"), (COUNT, "chat"), (EMBED, "embedder")])
def test_an_unnamed_request_means_the_only_model_that_can_do_its_kind_of_work(work, meant):
    rig = Rig()
    rig.box("chat", ["chat"], capabilities=["tools"])
    rig.box("embedder", ["embedder"], capabilities=["embedding"])
    assert rig.ask("r", **work)[0].payload["model"] == meant
    rig.kill(meant)
    assert rig.ask("while it is away", **work) == []


def test_an_unnamed_chat_is_still_refused_if_two_models_can_chat():
    rig = Rig()
    rig.box("a", ["one", "two"], capabilities=[])
    rig.box("b", ["embedder"], capabilities=["embedding"])
    assert rig.ask("r")[0].payload["error"].endswith("name one in `model`: one, two.")


@pytest.mark.parametrize("wanted", [True, False])
def test_progress_renews_the_deadline_and_reaches_only_a_client_that_asked_for_it(wanted):
    rig = Rig(deadline_s=10)
    rig.box("a")
    (dispatch,) = rig.ask("r", stream=True, progress=wanted)
    progress = Frame(
        Type.CHUNK, {"requestId": dispatch.request_id, "progress": True}, "bridge", "a"
    )
    for _ in range(3):
        rig.wait(9)
        passed = [frame.payload for frame in rig.feed(progress)]
        assert passed == [{"requestId": "r", "progress": True}] * wanted
    rig.wait(10)
    assert rig.response("r")["errorCode"] == "timeout"


def test_text_that_is_already_written_counts_once_against_a_context():
    rig = room(large=32768)
    rig.bridge.roster.model("m").stats.output = 3000
    (dispatch,) = rig.ask("r", messages=user("word" * 4000), max_tokens=3000, stream=True)
    for seq in range(1000):
        rig.chunk(dispatch, seq)
    rig.box("small", ctx=8192, continues=["text"])
    rig.kill("large")
    assert rig.dispatches("r")[-1].to == "small"
