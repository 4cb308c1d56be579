"""One member sends far more requests than the bridge can hold, and only that member suffers."""

import sys

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_protocol.frames import Type

# Who floods, and who else asks: another member, or another caller of the same gateway.
FLOODS = {
    "a member": (lambda _: {"sender": "flooder"}, {"sender": "other"}),
    "a member that invents callers": (
        lambda n: {"sender": "flooder", "requester": f"c{n}"},
        {"sender": "other"},
    ),
    "a gateway's caller": (lambda _: {"requester": "flooder"}, {"requester": "other"}),
}


def answer_next(rig):
    """Ends the one running request, and returns its id."""
    dispatch = rig.of(Type.REQUEST)[-1]
    rig.answer(dispatch)
    return dispatch.payload["job"]["requestId"]


@pytest.mark.parametrize("limit", [{"waiting_per_model": 200}, {"waiting_bytes": 400_000}])
@pytest.mark.parametrize("who", FLOODS)
def test_a_flood_leaves_room_and_turns_for_others(who, limit):
    flooder, other = FLOODS[who]
    rig = Rig(**limit)
    rig.box("a", slots=1)
    for n in range(400):
        rig.ask(f"f{n}", **flooder(n))
    assert rig.response("f399")["errorCode"] == "overloaded"
    for n in range(3):
        rig.ask(f"mine{n}", messages=user("x" * 3000), **other)
    for n in range(400, 450):
        rig.ask(f"f{n}", **flooder(n))
    assert not any(rig.responses(f"mine{n}") for n in range(3))
    assert "mine0" in [answer_next(rig) for _ in range(67)]


def test_each_of_a_gateways_many_callers_gets_its_turn():
    rig = Rig()
    rig.box("a", slots=1)
    rig.ask("first")
    asked = [(f"{turn}-{n}", f"c{n}") for turn in range(2) for n in range(100)]
    for request_id, caller in sorted(asked, key=lambda pair: int(pair[1][1:])):
        rig.ask(request_id, requester=caller)
    served = [answer_next(rig) for _ in range(201)]
    assert served[1:] == [request_id for request_id, _ in asked]
    assert not rig.bridge.jobs.waiting


def test_one_pass_reaches_callers_beyond_those_that_take_turns():
    rig = Rig()
    rig.box("a", state="loading")
    for n in range(100):
        rig.ask(f"r{n}", model="m", requester=f"c{n}")
    assert len(rig.box("a", slots=0)) == 100


def lines_run(action):
    """Counts the lines of Python that an action runs, which no other program's load can change."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("cards", ["busy", "loading", "busy beside an unsuitable one"])
@pytest.mark.parametrize("who", ["a member", "a member that invents callers"])
def test_a_request_costs_the_same_however_long_the_queue_is(who, cards):
    flooder, _ = FLOODS[who]
    rig = Rig()
    state = "loading" if cards == "loading" else "ready"
    rig.box("a", slots=1, state=state, capabilities=["chat", "tools"])
    if "unsuitable" in cards:
        rig.box("b", slots=1, capabilities=["chat"])

    def ask():
        n = len(rig.bridge.jobs.by_key)
        rig.ask(f"f{n}", model="m", tools=[{"function": {"name": "f"}}], **flooder(n))

    costs = []
    for length in (100, 300):
        while len(rig.bridge.jobs.by_key) < length:
            ask()
        costs.append(lines_run(ask))
    assert costs[1] < 1.1 * costs[0]


def test_a_request_deep_in_a_long_queue_still_finds_the_card_that_suits_it():
    rig = Rig()
    rig.box("a", slots=1, capabilities=["chat", "tools"])
    rig.box("b", slots=1, capabilities=["chat"])
    for n in range(200):
        rig.ask(f"f{n}", tools=[{"function": {"name": "f"}}])
    for n in range(4):
        rig.ask(f"plain{n}")
    assert answer_next(rig) == "plain0"
    assert [dispatch.to for dispatch in rig.dispatches("plain1")] == ["b"]
    rig.box("c", slots=1, capabilities=["chat"])
    rig.wait(0.25)
    assert rig.of(Type.REQUEST)[-1].to == "c"


def test_a_flooding_caller_makes_room_even_while_it_waits_for_a_turn():
    rig = Rig(waiting_per_model=200)
    rig.box("a", slots=1)
    for n in range(70):
        rig.ask(f"early{n}", requester=f"early{n}")
    for n in range(200):
        rig.ask(f"f{n}", requester="flooder")
    for n in range(3):
        rig.ask(f"late{n}", requester=f"late{n}")
    assert not any(rig.responses(f"late{n}") for n in range(3))
