"""Several bridges in one room."""

import pytest

from tests.support.peers import user
from tests.support.rig import STEP_S, Rig
from tokenroom._pending_request import PendingRequest
from tokenroom_bridge.events import Tick
from tokenroom_protocol.codec import to_message
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.chat import ChatRequest


class Pair:
    def __init__(self):
        self.rigs = [Rig(settle=False, address=name) for name in ("p", "q")]
        self.passed = [0, 0]
        for rig in self.rigs:
            rig.box("a")
        self.wait(5)

    def wait(self, seconds, joined=True):
        for _ in range(round(seconds / STEP_S)):
            for number, rig in enumerate(self.rigs):
                rig.wait(STEP_S)
                frames, self.passed[number] = rig.sent[self.passed[number] :], len(rig.sent)
                for frame in frames:
                    if joined and frame.to == "bridges":
                        self.rigs[1 - number].feed(
                            Frame(frame.type, frame.payload, frame.to, "pq"[number])
                        )

    def active(self):
        return [rig.bridge.election.active for rig in self.rigs]


def test_one_is_active_the_other_takes_over_in_time_and_the_old_one_yields():
    pair = Pair()
    assert pair.active() == [True, False]
    pair.wait(0.75, joined=False)
    assert pair.active() == [True, False]
    pair.wait(0.75, joined=False)
    assert pair.active() == [True, True]
    pair.wait(2)
    assert pair.active() == [False, True]


def test_a_standby_gives_an_older_bridge_the_whole_time():
    standby = Pair().rigs[1]
    status = {"models": [], "bridge": {"active": True, "term": 1}}
    standby.feed(Frame(Type.CLUSTER_MODELS, status, "bridges", "p"))
    standby.wait(2.75)
    assert not standby.bridge.election.active
    standby.wait(0.25)
    assert standby.bridge.election.active


def test_a_standby_that_hears_nobody_at_all_blames_its_own_relay():
    pair = Pair()
    standby = pair.rigs[1]
    standby.freeze("a")
    standby.wait(10)
    standby.box("a")
    assert not standby.bridge.election.active
    pair.wait(2)
    assert (pair.active(), standby.bridge.election.term) == ([True, False], 1)


def test_heartbeats_that_keep_coming_late_make_a_standby_more_patient_for_a_while():
    pair = Pair()
    for late_s in [1] * 3 + [1.5] * 3:
        pair.wait(late_s, joined=False)
        pair.wait(1)
    assert pair.active() == [True, False]
    pair.wait(45)
    pair.wait(1.5, joined=False)
    assert pair.active() == [True, True]


def test_a_new_bridge_waits_longer_for_an_active_one_if_the_boxes_know_of_one():
    first, later = Rig(settle=False), Rig(settle=False)
    first.box("a")
    later.box("a", agent={"term": 1})
    for seconds, active in [(1.25, [True, False]), (0.25, [True, True])]:
        first.wait(seconds)
        later.wait(seconds)
        assert [rig.bridge.election.active for rig in (first, later)] == active


def test_a_large_request_is_not_copied_again_while_it_may_be_on_its_way():
    pair = Pair()
    active = pair.rigs[0]
    active.ask("r", messages=user("x" * 300_000))
    pair.wait(8)
    assert len(active.of(Type.CLUSTER_REQUEST)) == 1
    pair.wait(4)
    assert len(active.of(Type.CLUSTER_REQUEST)) == 2


def test_a_standby_says_nothing_and_forgets_what_was_answered():
    pair = Pair()
    active, standby = pair.rigs
    for rig in pair.rigs:
        rig.ask("answered", None)
        rig.ask("refused", None, model=5)
        rig.ask("cancelled")
    active.answer(active.dispatches("answered")[0])
    standby.ask("never reached the active one")
    pair.wait(4)
    standby.cancel("cancelled")
    assert standby.of(Type.CLUSTER_RESPONSE) == standby.of(Type.REQUEST) == []
    standby.kill("p")
    standby.wait(1)
    assert [(f.request_id, f.payload["errorCode"]) for f in standby.of(Type.CLUSTER_RESPONSE)] == [
        ("cancelled", "cancelled")
    ]
    assert standby.of(Type.REQUEST) == []


def test_a_bridge_that_was_frozen_or_sees_a_later_term_dispatches_nothing():
    frozen, outdated = Pair().rigs[0], Pair().rigs[0]
    frozen.now += 10
    outdated.box("a", agent={"term": 7})
    for rig in (frozen, outdated):
        rig.ask("r")
        rig.feed(Tick())
        assert rig.dispatches("r") == []


async def test_a_reader_follows_one_run_when_two_bridges_stream_at_once():
    runs = []
    for words in (["It", " is", " so"], ["No", " it", " is not"]):
        rig = Rig()
        rig.box("a")
        (dispatch,) = rig.ask("r", stream=True)
        runs.append([rig.chunk(dispatch, seq, word)[0] for seq, word in enumerate(words)])
    seen = []
    chat = ChatRequest(messages=user("hi"), stream=True)
    request = PendingRequest("r", chat, lambda delta: seen.append(delta.content), Limits())
    for run, seq in [(0, 0), (1, 0), (1, 1), (0, 1), (1, 2), (0, 2)]:
        request.take_chunk(*to_message(runs[run][seq]).chunks)
    assert seen == ["It", " is", " so"]


def test_a_new_active_bridge_expires_nothing_that_a_quiet_box_may_hold():
    pair = Pair()
    standby = pair.rigs[1]
    for rig in pair.rigs:
        rig.ask("r", stream=True)
    standby.bridge.jobs.all()[0].deadline = standby.now
    standby.freeze("a")
    standby.kill("p")
    standby.wait(3.75)
    assert standby.of(Type.CLUSTER_RESPONSE) == []


def test_a_standby_is_ready_only_once_it_has_every_request():
    pair = Pair()
    assert pair.rigs[0].bridge.election.has_ready_standby
    pair.rigs[0].ask("unheard by the standby")
    pair.wait(1.25)
    assert not pair.rigs[0].bridge.election.has_ready_standby


def test_an_inherited_stream_starts_only_once_its_reader_says_that_it_has_nothing():
    pair = Pair()
    standby = pair.rigs[1]
    for name in ("begun", "fresh"):
        standby.ask(name, stream=True)
    standby.kill("p")
    assert standby.of(Type.REQUEST) == []
    standby.ask("begun", stream=True, resumeFrom=3)
    standby.ask("fresh", stream=True, resumeFrom=0)
    assert (len(standby.dispatches("begun")), len(standby.dispatches("fresh"))) == (0, 1)


def test_a_takeover_waits_a_heartbeat_for_a_box_that_has_only_just_disconnected():
    standby = Pair().rigs[1]
    standby.box("b")
    standby.ask("r")
    standby.kill("a")
    standby.kill("p")
    standby.wait(0.75)
    assert standby.of(Type.REQUEST) == []
    standby.wait(0.25)
    assert standby.dispatches("r")[0].to == "b"


def test_a_takeover_does_not_wait_for_a_box_that_is_silent_already():
    pair = Pair()
    standby = pair.rigs[1]
    standby.box("b")
    standby.freeze("a")
    pair.wait(2)
    standby.ask("r")
    standby.kill("p")
    assert [frame.to for frame in standby.dispatches("r")] == ["b"]


def test_a_box_that_has_listed_its_jobs_once_holds_nothing_up_when_it_reconnects():
    rig = Rig()
    rig.box("a")
    rig.freeze("a")
    report = {"instanceId": "llm@a", "node": "a", "models": [], "agent": {"connection": 2}}
    rig.box("b")
    rig.feed(Frame(Type.MODELS, report, "bridges", "a"))
    assert [frame.to for frame in rig.ask("r")] == ["b"]


def held_job(attempt, **job):
    times = {"deadlineMs": 60_000, "chunkDeadlineMs": 60_000}
    job |= {"replyTo": "client", "requestId": "r", "attempt": attempt, **times}
    request = {"model": "m", "messages": user("hi"), "stream": True}
    return {f"p-1-{attempt}": {"request": request, "gpu": "0", "job": job}}


@pytest.mark.parametrize(("stale", "live"), ["ab", "ba"])
def test_a_takeover_keeps_the_newer_of_two_attempts_whichever_box_reports_first(stale, live):
    standby = Pair().rigs[1]
    standby.box("b")
    standby.ask("r", stream=True)
    standby.held = {stale: held_job(1), live: held_job(2, firstSeq=1, continues={"content": "It"})}
    standby.kill("p")
    assert standby.cancels() == ["p-1-1"]
    assert list(standby.bridge.jobs.running) == ["p-1-2"]
    loads = {box.address: box.cards["0", "m"].load for box in standby.bridge.roster.boxes.values()}
    assert loads == {stale: 0, live: 1}


def test_a_client_that_resumes_an_adopted_job_gets_batches_again():
    standby = Pair().rigs[1]
    standby.held = {"a": held_job(1)}
    standby.kill("p")
    standby.ask("r", stream=True, resumeFrom=0, batches=True)
    batch = [{"requestId": "p-1-1", "seq": seq, "content": "x"} for seq in range(2)]
    (frame,) = standby.feed(Frame(Type.CHUNK, {"batch": batch}, "q", "a"))
    assert len(frame.payload["batch"]) == 2


def test_an_adopted_job_keeps_its_requester():
    standby = Pair().rigs[1]
    standby.held = {"a": held_job(1, requester="alice")}
    standby.kill("p")
    assert standby.dispatches("r")[0].payload["job"]["requester"] == "alice"


@pytest.mark.parametrize(("characters", "at_once"), [(10, False), (1000, True)])
def test_the_next_dispatch_acknowledges_only_a_response_that_it_cannot_overtake(
    characters, at_once
):
    rig = Rig()
    rig.box("a")
    (dispatch,) = rig.ask("r", batches=True)
    rig.answer(dispatch, content="x" * characters)
    assert [frame.follows for frame in rig.of(Type.RESPONSE)] == ["r"] * at_once
