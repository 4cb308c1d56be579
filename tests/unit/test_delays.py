"""What is remembered of a line: its delays, and its speed as heartbeats report it."""

from tests.support.rig import Rig
from tokenroom_boxagent.room.line_report import steady_report
from tokenroom_common.delays import Delays
from tokenroom_protocol.cards import LineReport
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import LineSpeed


def test_patience_follows_delays_that_recur_within_its_bounds_and_then_recovers():
    delays = Delays()
    delays.add(9, now=1)
    delays.add(0.8, now=2)
    assert delays.patience_s(3, 0.25, 4) == 0.25
    delays.add(0.7, now=3)
    assert delays.patience_s(4, 0.25, 4) == 1.4
    assert delays.patience_s(23, 0.25, 1) == 1
    assert delays.patience_s(44, 0.25, 4) == 0.25


def test_a_single_stall_is_remembered_for_minutes():
    delays = Delays()
    delays.add(9, now=299)
    delays.add(1, now=400)
    assert [delays.longest_s(now) for now in (598, 601, 901)] == [9, 1, 0]


def test_a_report_of_the_line_changes_only_when_the_line_does():
    first = steady_report(LineReport(), LineSpeed(0.0812, 1_234_567))
    assert first == LineReport(round_trip_ms=81, receive_bytes_per_s=1_200_000)
    assert steady_report(first, LineSpeed(0.1, 900_000)) == first
    assert steady_report(first, LineSpeed()) == first
    assert steady_report(first, LineSpeed(0.02, 900_000)).round_trip_ms == 20


def test_the_bridge_knows_and_shows_the_line_of_each_box():
    rig, line = Rig(), {"roundTripMs": 80, "receiveBytesPerS": 2_000_000}
    rig.box("a", agent={"line": line})
    rig.box("released")
    speeds = [box.line for box in rig.bridge.roster.boxes.values()]
    assert speeds == [LineSpeed(0.08, 2_000_000), LineSpeed()]
    ask = Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "x", "detail": True}, sender="client")
    (answer,) = rig.feed(ask)
    assert [box.get("line") for box in answer.payload["overview"]["boxes"]] == [line, None]
