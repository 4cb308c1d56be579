"""How the bridge places requests that need a feature."""

import pytest

from tests.support.rig import Rig
from tokenroom_protocol.frames import Type

COMPLETION = {"messages": None, "complete": "a"}
NEW_REQUESTS = [
    COMPLETION,
    {"messages": None, "rerank": ["a"], "query": "q"},
    {"messages": None, "tokenize": "a"},
    {"logprobs": True},
    {"grammar": "root ::= x"},
    {"logit_bias": {"1": 5}},
    {"engine_options": {"xtc_probability": 0.5}},
]


@pytest.mark.parametrize("fields", NEW_REQUESTS)
@pytest.mark.parametrize("state", ["ready", "loading"])
def test_an_older_box_is_never_sent_what_it_does_not_know(fields, state):
    rig = Rig()
    rig.box("old", agent={"version": 2}, state=state)
    rig.ask("r", model="m", **fields)
    assert not rig.of(Type.REQUEST)
    assert rig.response("r")["errorCode"] == "bad_request"
    assert "Upgrade tokenroom there" in rig.response("r")["error"]


def test_it_waits_for_the_one_card_with_its_feature_and_holds_nobody_up():
    rig = Rig()
    rig.box("old", agent={"version": 2}, slots=1)
    rig.box("new", features=[], state="loading", slots=1)
    for name in ("first", "second"):
        rig.ask(name, **COMPLETION)
    rig.ask("chat")
    assert [frame.to for frame in rig.of(Type.REQUEST)] == ["old"]
    (first,) = rig.box("new", features=["completion"], slots=1)
    rig.answer(rig.dispatches("chat")[0], content="x")
    assert not rig.dispatches("second")
    rig.answer(first, content="x")
    assert [frame.to for frame in rig.dispatches("second")] == ["new"]


def test_losing_the_only_card_with_its_feature_is_an_outage_and_no_mistake():
    rig = Rig()
    rig.box("plain", features=["chat"])
    rig.box("able", features=["chat", "grammar"])
    rig.ask("r", grammar="root ::= x")
    rig.kill("able")
    rig.wait(11)
    assert [frame.to for frame in rig.dispatches("r")] == ["able"]
    assert rig.response("r")["errorCode"] == "box_offline"


def test_a_request_without_a_model_goes_to_the_one_that_can_serve_it():
    rig = Rig()
    rig.box("a", ["chatty"], features=["completion"])
    rig.box("b", ["coder"], features=["completion", "infill"])
    (dispatch,) = rig.ask("r", suffix="", **COMPLETION)
    assert dispatch.payload["model"] == "coder"
