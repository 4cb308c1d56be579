"""The bridge gives each member one share, and believes no term of a member's box."""

from dataclasses import replace

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_protocol.frames import Frame, Type


def ask(rig, request_id, member, sender, **fields):
    payload = {"requestId": request_id, "messages": user("hi"), **fields}
    rig.feed(Frame(Type.CLUSTER_REQUEST, payload, sender=sender, member=member))


@pytest.mark.parametrize("slots", [1, 4])
def test_more_connections_and_callers_gain_a_member_nothing(slots):
    rig = Rig(waiting_per_model=100)
    rig.box("a", slots=slots)
    for n in range(200):
        ask(rig, f"anna{n}", "anna", f"connection{n % 50}", requester=f"caller{n}")
    for n in range(20):
        ask(rig, f"ben{n}", "ben", "bens")
    for n in range(30):
        rig.answer(rig.of(Type.REQUEST)[n])
    served = [dispatch.payload["job"]["member"] for dispatch in rig.of(Type.REQUEST)[slots:]]
    assert 14 <= served.count("ben") <= 16 and len(served) == 30
    assert all(response["ok"] for n in range(20) for response in rig.responses(f"ben{n}"))


def test_a_members_callers_take_turns_within_its_share():
    rig = Rig()
    rig.box("a", slots=1)
    for caller, count in [("busy", 10), ("other", 1)]:
        for n in range(count):
            ask(rig, f"{caller}{n}", "anna", "gateway", requester=caller)
    for n in range(2):
        rig.answer(rig.of(Type.REQUEST)[n])
    assert rig.dispatches("other0")


def report_term(rig, term, version):
    agent = {"term": term, "version": version}
    report = {"instanceId": "llm@a", "node": "a", "models": [], "agent": agent}
    return rig.feed(replace(Frame(Type.MODELS, report, "bridges", "a"), member="anna"))


@pytest.mark.parametrize(("version", "terms"), [(3, [1, 1, 1]), (2, [51, 51, 51])])
def test_a_members_box_cannot_keep_unseating_the_bridge(version, terms):
    rig, seen = Rig(), []
    for term in (50, 100, 2**52 - 1):
        sent = report_term(rig, term, version)
        rig.wait(2)
        seen.append(rig.bridge.election.term)
    assert seen == terms and rig.bridge.election.active
    assert [frame.payload["resetTerm"] for frame in sent] == [True]


@pytest.mark.parametrize(("term", "next_term"), [(7, 8), (2**52 - 1, 1)])
def test_a_starting_bridge_goes_on_from_a_believable_term(term, next_term):
    rig = Rig(settle=False)
    report_term(rig, term, 3)
    rig.wait(4)
    assert rig.bridge.election.term == next_term
