"""Which sleeping box the bridge wakes, and when it gives up."""

import pytest

from tests.support.rig import Rig
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import LinkDown, LinkUp


class SleepyRig(Rig):
    """The neighbour `n` keeps some sleeping boxes, each with the model `m`."""

    def keep(self, *nodes, field="cards", **card):
        ids = {node: node.encode().hex().zfill(32) for node in nodes}
        kept = {"requestId": "", "sleep": "kept", "ids": ids}
        self.beating["n"] = Frame(Type.RESPONSE, kept, "bridges", "n")
        for node in nodes:
            described = {"id": ids[node], "node": node, field: [{"model": "m", **card}]}
            self.feed(Frame(Type.RESPONSE, kept | {"described": described}, "bridges", "n"))
        return self

    def ordered(self, action):
        orders = [f for f in self.of(Type.RESPONSE) if f.payload.get("sleep") == action]
        return sorted({bytes.fromhex(f.request_id).lstrip(b"\0").decode() for f in orders})

    def asleep(self):
        asked = {"requestId": "list", "detail": True}
        (answer,) = self.feed(Frame(Type.CLUSTER_MODELS_REQUEST, asked, sender="client"))
        return {box["node"]: box for box in answer.payload["overview"]["asleep"]}


def test_awake_cards_come_first_and_a_lasting_queue_wakes_one_box_at_a_time():
    rig = SleepyRig().keep("x", "y", slots=1)
    rig.box("awake", slots=1)
    for name in "abc":
        rig.ask(name)
    rig.wait(9)
    assert rig.ordered("wake") == []
    rig.wait(20)
    assert rig.ordered("wake") == ["x"]
    assert {node: box["rest"] for node, box in rig.asleep().items()} == {
        "x": "waking",
        "y": "asleep",
    }
    rig.box("x", slots=1)
    rig.wait(9)
    assert rig.dispatches("b") and rig.ordered("wake") == ["x"]
    rig.wait(2)
    assert rig.ordered("wake") == ["x", "y"]


def test_a_request_that_only_a_sleeping_card_suits_wakes_it_at_once():
    rig = SleepyRig().keep("x", ctx=100_000)
    rig.box("awake", ctx=100)
    rig.ask("long", messages=[{"role": "user", "content": "word " * 2000}])
    assert rig.ordered("wake") == ["x"] and not rig.dispatches("long")


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"model": "typo"}, "model_unavailable"), ({"grammar": "x"}, "bad_request")],
)
def test_a_request_that_would_fail_anyway_wakes_nothing(fields, code):
    rig = SleepyRig().keep("x", features=["chat"])
    rig.ask("r", **fields)
    rig.wait(1)
    assert (rig.response("r")["errorCode"], rig.ordered("wake")) == (code, [])


def test_a_box_that_does_not_wake_gives_an_error_and_is_forgotten_in_the_end():
    rig = SleepyRig(wake_s=6, wake_retry_s=10).keep("x")
    for turn in range(3):
        rig.ask(f"waits{turn}")
        rig.wait(5.5)
        assert not rig.responses(f"waits{turn}")
        rig.wait(1.5)
        if turn < 2:
            rig.ask(f"at-once{turn}")
            for name in (f"waits{turn}", f"at-once{turn}"):
                assert "'x' did not wake" in rig.response(name)["error"]
            assert "did not wake" in rig.asleep()["x"]["fault"]
            assert [(m["state"], m.get("asleep")) for m in rig.models()] == [("unavailable", None)]
            assert rig.ordered("forget") == []
            rig.wait(10)
    assert "'x' did not wake" in rig.response("waits2")["error"]
    assert (rig.ordered("forget"), rig.asleep(), rig.models()) == (["x"], {}, [])


@pytest.mark.parametrize(("seconds", "woken"), [(300, ["x"]), (0, [])])
def test_a_wish_to_load_a_model_wakes_its_box(seconds, woken):
    rig, wish = SleepyRig().keep("x"), {"keepLoaded": {"model": "m", "seconds": seconds}}
    rig.feed(Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "w"} | wish, sender="client"))
    assert rig.ordered("wake") == woken


def test_a_paused_model_on_a_sleeping_box_keeps_a_prompt_from_a_vendor():
    rig = SleepyRig().keep("x", field="paused", state="draining", rest="paused")
    rig.box("hub", models=["gpt"], hosted="openai")
    rig.ask("r", model=None)
    rig.wait(1)
    assert not rig.dispatches("r") and "'x' is paused" in rig.response("r")["error"]


def test_a_box_can_be_woken_as_soon_as_its_neighbour_is_back():
    rig = SleepyRig().keep("x")
    del rig.beating["n"]
    rig.wait(10)
    rig.ask("early")
    rig.wait(12)
    assert "no neighbour" in rig.response("early")["error"]
    rig.keep("x").wait(1)
    rig.ask("r")
    assert rig.ordered("wake") == ["x"] and not rig.responses("r")


def test_time_without_a_relay_does_not_count_against_a_waking_box():
    rig = SleepyRig(wake_s=6).keep("x")
    rig.ask("r")
    rig.wait(1)
    rig.feed(LinkDown("cut"))
    rig.wait(10, hearing=False)
    rig.feed(LinkUp(extensions=True))
    rig.wait(3)
    rig.box("x")
    assert rig.dispatches("r") and not rig.responses("r")


def test_another_box_is_woken_if_the_first_is_slow():
    rig = SleepyRig().keep("x", "y")
    rig.ask("r")
    rig.wait(29)
    assert rig.ordered("wake") == ["x"]
    rig.wait(2)
    rig.box("y")
    assert rig.ordered("wake") == ["x", "y"] and rig.dispatches("r")


def test_a_neighbour_that_missed_the_waking_is_told_to_forget():
    rig = SleepyRig().keep("x")
    rig.box("x")
    assert rig.asleep() == {}
    rig.wait(5)
    assert rig.ordered("forget") == ["x"]


def test_a_job_that_crossed_the_boxs_last_report_waits_for_its_waking():
    rig = SleepyRig()
    rig.box("x")
    rig.keep("x")
    rig.ask("r")
    cards = [{"model": "m", "state": "draining", "rest": "asleep"}]
    last = rig.beating.pop("x")
    rig.feed(Frame(Type.MODELS, last.payload | {"models": cards, "rest": "asleep"}, "bridges", "x"))
    rig.wait(20)
    assert rig.ordered("wake") == ["x"] and not rig.responses("r")
    rig.box("x")
    rig.answer(rig.dispatches("r")[1], content="Hello")
    assert rig.response("r")["content"] == "Hello"


def test_a_box_that_sleeps_in_mid_answer_is_woken_to_finish():
    rig = SleepyRig()
    rig.box("x")
    rig.keep("x")
    (dispatch,) = rig.ask("r")
    rig.freeze("x")
    rig.wait(3)
    assert rig.ordered("wake") == ["x"]
    rig.answer(dispatch, content="Hello")
    assert rig.response("r")["content"] == "Hello"
