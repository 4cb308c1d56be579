"""The chaos run covers the faults that it claims to, and its checks can fail."""

import itertools
import random

import pytest

from benchmarks.chaos import faults, report
from benchmarks.scripted_engine import prompt_of


def first(count):
    return list(itertools.islice(faults.mixed_faults(random.Random(1)), count))


def test_a_short_run_kills_a_box_with_the_bridge_and_disturbs_every_part():
    plan = first(9)
    assert plan[0] == faults.parse("box:kill+bridge:kill")
    assert {turn[0].part for turn in plan if len(turn) == 1} == set(faults.WAYS)


def test_the_default_run_has_every_single_fault_and_every_pair_of_parts():
    plan = first(60)
    singles = {(part, how) for part, ways in faults.WAYS.items() for how in ways}
    assert {turn[0] for turn in plan if len(turn) == 1} == singles
    pairs = {frozenset(fault.part for fault in turn) for turn in plan}
    assert pairs >= set(map(frozenset, itertools.combinations(faults.WAYS, 2)))


@pytest.mark.parametrize("text", ["box", "line:kill", "relay:kill+relay:freeze"])
def test_a_fault_that_is_unknown_or_leaves_no_spare_is_refused(text):
    with pytest.raises(ValueError, match=text.partition(":")[0]):
        faults.parse(text)


@pytest.mark.parametrize(
    ("fault", "streamed", "whole", "verdict"),
    [
        ("box:freeze", 0.9, 2, "met"),
        ("box:freeze", 1.1, 0, "**missed**"),
        ("box:kill", 0.1, 0.6, "**missed**"),
        ("nats:restart", 2.6, 0, "**missed**"),
        ("box:kill+relay:kill", 9, 9, ""),
    ],
)
def test_only_single_faults_have_targets(fault, streamed, whole, verdict):
    table = report.pause_table([(faults.parse(fault), streamed, whole)], on_lan=True)
    assert table.endswith(f"| {verdict} |\n")


def test_the_answer_depends_on_earlier_turns():
    def prompt(earlier):
        turns = [("user", earlier), ("assistant", "Yes"), ("user", "r1 16\nSome text")]
        return prompt_of([{"role": role, "content": content} for role, content in turns])

    assert prompt("one") == prompt("one") != prompt("two")
