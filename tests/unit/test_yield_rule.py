"""When a card is yielded and when it returns, on scripted readings of one second each."""

import itertools
import random

import pytest

from tokenroom_boxagent.hardware.other_use import UNKNOWN_PID, OtherUse, Program
from tokenroom_boxagent.rest.yield_rule import YieldState, decide
from tokenroom_protocol.limits import MIB, Limits

LIMITS = Limits()


def use(load=0, mib=0, free_mib=8000, pid=7, name="game.exe", draws=False):
    return OtherUse((Program(pid, name, load, mib * MIB, draws),), free_mib * MIB)


def card(load=0, mib=0, **more):
    return use(load, mib, pid=UNKNOWN_PID, name="", **more)


QUIET, GAME, FAILED = OtherUse((), 8000 * MIB), use(90, 1000), None


def states(script, pins_mib=0):
    state = YieldState()
    for seconds, reading in script:
        for _ in range(seconds):
            state = decide(state, reading, 1, pins_mib * MIB, LIMITS)
            yield state


def changes(script, pins_mib=0):
    """The seconds at which it yields, returns, yields and so on."""
    is_away = [False, *(state.reason is not None for state in states(script, pins_mib))]
    return [n for n, (a, b) in enumerate(itertools.pairwise(is_away), 1) if a != b]


CASES = {
    "a game": ([(10, QUIET), (60, GAME), (300, QUIET)], [15, 194]),
    "a short burst": ([(4, GAME), (60, QUIET)] * 9, []),
    "a light program": ([(600, use(15, 200))], []),
    "a game with gaps in its samples": ([(3, GAME), (1, QUIET)] * 9, [7]),
    "a game that gets the last memory": ([(10, QUIET), (9, use(2, 700, free_mib=100))], [12]),
    "a program that finds room": ([(10, QUIET), (600, use(2, 700))], []),
    "an old idle program on a full card": (
        [(10, QUIET), (300, use(0, 4000)), (600, use(0, 4000, free_mib=100))],
        [],
    ),
    "a game in the background at the start": ([(600, use(0, 5000, draws=True))], [5]),
    "alt-tab for hours": ([(10, GAME), (9000, use(0, 1000))], [5]),
    "a light menu": ([(10, GAME), (600, use(15, 200))], [5]),
    "a loading screen": ([(10, GAME), (100, use()), (10, GAME), (100, use())], [5]),
    "a bystander's memory": ([(10, GAME), (200, use(0, 4000, pid=8))], [5, 134]),
    "bursts during the wait": ([(10, GAME), *[(59, QUIET), (1, use(90, pid=8))] * 4], [5, 136]),
    "failing readings while serving": ([(600, FAILED)], []),
    "failing readings while yielded": ([(10, GAME), (600, FAILED), (200, QUIET)], [5, 734]),
    "a whole card with a desktop": ([(10, card(90)), (200, card(15))], [5, 134]),
    "memory without an owner": ([(10, card(90, 4000)), (3000, card(0, 4000))], [5, 1929]),
    "a whole card that is full": ([(10, card()), (60, card(0, 4000, free_mib=0))], []),
}


@pytest.mark.parametrize(("script", "expected"), CASES.values(), ids=CASES)
def test_it_yields_and_returns_at_these_seconds(script, expected):
    assert changes(script) == expected


def test_a_program_that_comes_and_goes_meets_longer_waits_until_it_stays_away():
    waits, script = [], []
    for pause_s in (130, 250, 490, 970, 1810, 3700, 130):
        script += [(5, GAME), (pause_s, QUIET)]
        left, returned = changes(script)[-2:]
        waits.append(returned - left - 4)
    assert waits == [120, 240, 480, 960, 1800, 1800, 120]


def test_it_stays_away_while_the_pins_would_not_fit_and_always_says_why():
    script = [(10, GAME), (10, use(0, 1000)), (600, OtherUse((), 3000 * MIB)), (1, QUIET)]
    assert changes(script, pins_mib=5000) == [5, 621]
    reasons = [why for why, _ in itertools.groupby(s.reason for s in states(script, 5000))]
    assert reasons[1:-1] == [
        "game.exe is using it",
        "game.exe still holds its memory",
        "it returns after 120 s of quiet",
        "other programs leave too little memory for its pins",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_readings_make_it_flap(seed):
    dice, script = random.Random(seed), []
    for _ in range(150):
        load, mib = dice.choice([0, 12, 24, 26, 100]), dice.choice([0, 380, 390, 2000])
        some = use(load, mib, dice.choice([0, 8000]), dice.randrange(4), draws=dice.random() < 0.2)
        script.append((dice.choice([1, 2, 6, 30, 200]), dice.choice([some, some, QUIET, FAILED])))
    times = changes([*script, (2000, QUIET)])
    assert times and len(times) % 2 == 0  # it always comes back in the end
    least_s, last_return = 0, -LIMITS.yield_longest_s
    for left, returned in zip(times[::2], times[1::2], strict=True):
        is_soon = left - last_return < LIMITS.yield_longest_s
        least_s = min(2 * least_s, LIMITS.yield_longest_s) if is_soon else LIMITS.yield_quiet_s
        assert returned - left >= least_s
        assert left - last_return > 1  # one reading never decides
        last_return = returned
