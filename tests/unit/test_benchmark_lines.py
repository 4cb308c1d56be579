"""The benchmark's line has the shape that it claims, and its report notices a miss."""

import math

import pytest

from benchmarks.lines import report
from benchmarks.lines.engine import answer_to
from benchmarks.lines.shaper import Direction, Line
from benchmarks.lines.site import NGINX, OURS
from benchmarks.lines.texts import picture_question

PACKET = bytes(1250)  # 10 ms at 1 Mbit/s


def arrivals(direction):
    moments = []
    while (moment := direction.next_arrival) < math.inf:
        assert not list(direction.arrived(moment - 1e-6))
        moments += [moment for _ in direction.arrived(moment)]
    return moments


def test_packets_leave_at_the_rate_and_a_full_buffer_drops_the_newest():
    direction = Direction(Line(1, 1, round_trip_s=0.08, buffer_s=0.035), mbit=1)
    for now in (0, 0, 0, 0, 0.015, 0.015, 1):
        direction.send(PACKET, now)
    assert arrivals(direction) == pytest.approx([0.05, 0.06, 0.07, 0.08, 1.05])


def test_a_stall_holds_the_packets_until_it_ends():
    direction = Direction(Line(1, 1, 0, buffer_s=1, stall_s=4, stall_every_s=14), mbit=1)
    direction.stall_at = 7
    for now in (6, 8, 9, 12, 22):
        direction.send(PACKET, now)
    assert arrivals(direction) == pytest.approx([6.01, 11.01, 11.02, 12.01, 25.01])


def test_the_answer_depends_on_the_picture():
    one, other = picture_question(300), picture_question(300)
    assert answer_to([one], 4) == answer_to([one], 4) != answer_to([other], 4)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_met"),
    [
        ([1, 1, 9], [10, 10, 10], True),
        ([3, 3, 1], [10, 10, 10], False),
        ([1, 1, math.inf], [10, 10, 10], False),
        ([1, 1, 1], [10, math.inf, 10], False),
    ],
)
def test_a_slow_or_missing_answer_misses_the_target(ours, theirs, is_met):
    timings = {"dsl": {"follow_up_s": {OURS: ours, NGINX: theirs}}}
    assert report.all_met(timings, {}) is is_met
    assert ("missed" not in report.as_text(timings, {}, 0)) is is_met
