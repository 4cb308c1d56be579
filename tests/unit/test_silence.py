"""How the bridge tells a slow box from a dead one, on a made-up clock with default limits."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_bridge.events import LogEntry, Tick
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import LinkDown, LinkUp

TICK_S = 0.125


class Homes(Rig):
    """Boxes that beat once a second and answer probes. A stalled one's frames wait on its line."""

    def __init__(self, *names, **limits):
        self.log, self.stalled, self.round_trip_s = [], set(), 0
        self.reports, self.on_the_way = {}, []
        super().__init__(**limits)
        handle = self.bridge.handle

        def handle_and_log(event, now):
            actions = handle(event, now)
            self.log += [action.event for action in actions if isinstance(action, LogEntry)]
            return actions

        self.bridge.handle = handle_and_log
        for name in names:
            self.join(name)

    def join(self, address, **more):
        refusals = self.box(address, continues=["text"], ctx=10**7, **more)
        self.reports[address] = self.beating.pop(address)
        return refusals

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            asked = [f.to for f in self.feed(Tick()) if f.request_id == "probe"]
            self.on_the_way += [(self.now + self.round_trip_s, name) for name in asked]
            self.on_the_way += [(self.now, name) for name in self.reports if self.now % 1 == 0]
            for item in [i for i in self.on_the_way if i[0] <= self.now]:
                if item[1] not in self.stalled:
                    self.on_the_way.remove(item)
                    self.feed(self.reports[item[1]])

    def stall(self, names, seconds, then_s=0):
        self.stalled = set(names)
        self.run(seconds)
        self.stalled = set()
        self.run(then_s)

    def stream(self, request_id="r"):
        (dispatch,) = self.ask(request_id, stream=True)
        self.chunk(dispatch, 0)

    def path(self, request_id="r"):
        return "".join(f.to for f in self.dispatches(request_id) if "resumeFrom" not in f.payload)


@pytest.mark.parametrize("phase_s", [0, 0.25, 0.5, 0.875])
def test_a_stream_leaves_a_frozen_box_well_within_a_second(phase_s):
    homes = Homes("a", "b")
    homes.stream()
    homes.run(3 + phase_s)
    assert homes.path() == "a"
    homes.stall("a", 0.625)
    assert homes.path() == "ab"
    assert homes.dispatches("r")[1].payload["job"]["continues"]["content"] == "x"
    assert homes.cancels() == [homes.dispatches("r")[0].request_id]
    assert "box_offline" not in homes.log


def test_a_box_is_probed_only_while_it_is_quiet_and_has_a_stream_that_could_move():
    def probes(homes):
        return [f for f in homes.sent if f.request_id == "probe"]

    alone, homes = Homes("a"), Homes("a", "b")
    alone.stream()
    alone.run(5)
    homes.ask("whole")
    homes.run(5)
    homes.stream()
    for seq in range(1, 40):
        homes.chunk(homes.dispatches("r")[0], seq)
        homes.run(TICK_S)
    assert probes(alone) == probes(homes) == []


def test_a_silent_box_gets_new_work_again_once_it_is_heard():
    homes = Homes("a", "b")
    homes.stalled = {"a"}
    homes.run(2)
    assert [homes.ask(name)[0].to for name in "123"] == ["b"] * 3
    homes.stall("", 0, then_s=TICK_S)
    assert homes.ask("4")[0].to == "a"


def test_patience_grows_with_the_delays_of_a_line():
    homes = Homes("a", "b")
    homes.round_trip_s = 0.625
    homes.stream("first")
    homes.run(15)
    homes.stream()
    homes.run(60)
    assert len(homes.path()) == 1


@pytest.mark.parametrize("stalling", ["a", "ab"])
def test_ten_minutes_of_stalls_lose_no_box_and_move_a_job_at_most_twice(stalling):
    homes = Homes("a", "b", deadline_s=1000)
    homes.stream()
    for turn in range(43):
        homes.stall(stalling if stalling == "ab" else "ab"[turn % 2], 9.5, then_s=4.5)
    assert homes.path() == ("a" if stalling == "ab" else "aba")
    assert homes.log == ["box_online"] * 2
    assert homes.responses("r") == []


def test_needless_moves_leave_all_attempts_for_real_faults():
    homes = Homes("a", "b", "c")
    homes.stream()
    for _ in range(2):
        homes.stall(homes.path()[-1], 1, then_s=1)
    for _ in range(2):
        homes.answer(homes.dispatches("r")[-1], errorCode="box_offline")
        homes.run(1)
    homes.answer(homes.dispatches("r")[-1], content="x")
    assert homes.response("r")["attempts"] == 5


@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("dies", [False, True], ids=["freezes", "dies"])
def test_a_request_that_takes_down_its_boxes_is_stopped_by_attempts(attempts, dies):
    homes = Homes(*"abcde", attempts=attempts)
    homes.stream()
    for _ in range(20):
        homes.stalled.add(homes.path()[-1])
        if dies:
            homes.kill(homes.path()[-1])
        homes.run(1)
    assert len(homes.path()) == attempts
    assert f"attempts: {attempts}" in homes.response("r")["error"]


def test_work_that_would_start_over_waits_in_proportion_to_its_age():
    homes = Homes("a", "b")
    homes.ask("r")
    homes.run(12)
    homes.stall("a", 5, then_s=1)
    assert homes.path() == "a"
    homes.stall("a", 10)
    assert homes.path() == "ab"


@pytest.mark.parametrize(("rate", "path"), [(200_000, "a"), (100_000_000, "ab")])
def test_a_request_that_may_still_be_on_its_way_stays(rate, path):
    homes = Homes()
    for name in "ab":
        homes.join(name, agent={"line": {"receiveBytesPerS": rate}})
    homes.ask("r", stream=True, messages=user("x" * 1_000_000))
    homes.stall("a", 4)
    assert homes.path() == path


def test_a_silent_box_is_lost_late_and_its_job_waits_out_the_grace_time():
    homes = Homes("a")
    homes.stream()
    homes.stall("a", 12 - TICK_S)
    assert homes.models()[0]["available"] == 1
    homes.stall("a", 2)
    assert (homes.models(), homes.log[-1], homes.responses("r")) == ([], "box_offline", [])
    homes.stall("a", TICK_S)
    assert homes.response("r")["errorCode"] == "box_offline"


def test_a_box_that_has_stalled_before_gets_longer():
    homes = Homes("a")
    homes.stall("a", 6, then_s=60)
    homes.stall("a", 17, then_s=700)
    assert "box_offline" not in homes.log
    homes.stall("a", 13)
    assert "box_offline" in homes.log


def test_the_relay_vouches_for_a_box_whose_heartbeats_are_held_up():
    homes = Homes("a", "b")
    homes.stream()
    for _ in range(120):
        homes.stall("a", 0.25)
        homes.feed(Frame(Type.PEER_HEARD, {"address": "a"}, "bridges"))
    assert (homes.path(), homes.log) == ("a", ["box_online"] * 2)


def test_a_box_is_declared_offline_only_if_it_does_not_redial():
    homes = Homes("a")
    homes.kill("a")
    homes.stall("a", 3)
    homes.join("a", agent={"connection": 2})
    homes.run(20)
    assert "box_offline" not in homes.log
    homes.kill("a")
    homes.stall("a", 4)
    assert homes.log[-2:] == ["box_disconnected", "box_offline"]


def test_after_the_bridge_reconnects_the_first_box_to_answer_takes_no_jobs():
    homes = Homes("a", "b")
    homes.stream()
    homes.stall("ab", 2)
    homes.feed(LinkDown("frozen"))
    homes.feed(LinkUp(extensions=True))
    homes.stall("a", 0.25, then_s=3)
    assert homes.path() == "a"


def test_a_rebooted_box_gets_its_name_back_before_its_former_self_is_lost():
    homes = Homes("a")
    homes.stall("a", 3)
    assert "already called" in homes.join("again", node="a")[0].payload["refusal"]
    homes.stall("a", 1.25)
    assert homes.bridge.roster.live_box("llm@a").address == "again"


def test_a_box_that_has_restarted_is_not_declared_offline_after_its_return():
    homes = Homes("a")
    homes.kill("a")
    del homes.reports["a"]
    homes.join("again", node="a")
    homes.run(20)
    assert homes.log[-2:] == ["box_disconnected", "box_online"]
