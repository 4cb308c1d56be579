"""A copy's window fills a line without building a queue on it. The line is simulated."""

import random
from collections import deque

import pytest

from tokenroom_boxagent.weights.window import Window
from tokenroom_protocol.limits import Limits

LIMITS = Limits()


def copy(speed_at, round_trip_s, noise=lambda _: 0, seconds=30):
    """Returns the bytes per second, and the longest wait in the line's queue, of the last third."""
    window, asked = Window(LIMITS, round_trip_s), deque()
    now = free_at = carried = longest_wait_s = 0
    while now < seconds:
        while sum(size for size, _, _ in asked) + window.block_bytes <= window.size:
            wait_s = max(free_at - now, 0)
            free_at = now + wait_s + window.block_bytes / speed_at(now)
            asked.append((window.block_bytes, now, free_at + round_trip_s + noise(now)))
            longest_wait_s = max(longest_wait_s, wait_s) if now > seconds * 2 / 3 else 0
        size, asked_at, arrives_at = asked.popleft()
        now = max(now, arrives_at)
        window.note(size, now - asked_at)
        carried += size if now > seconds * 2 / 3 else 0
        assert window.size <= LIMITS.copy_window_bytes
    return carried / (seconds / 3), longest_wait_s


@pytest.mark.parametrize("round_trip_s", [0.001, 0.03, 0.15])
@pytest.mark.parametrize("speed", [30e3, 125e3, 1e6, 12e6])
def test_it_fills_the_line_and_keeps_the_queue_short(speed, round_trip_s):
    carried, wait_s = copy(lambda _: speed, round_trip_s)
    assert carried > 0.85 * speed
    assert wait_s < 4 * LIMITS.copy_delay_s + 4096 / speed  # it never has less on its way


@pytest.mark.parametrize(("before", "after"), [(10e6, 0.5e6), (0.5e6, 10e6)])
def test_it_follows_a_change_of_speed(before, after):
    carried, wait_s = copy(lambda now: before if now < 5 else after, 0.03)
    assert carried > 0.85 * after
    assert wait_s < 4 * LIMITS.copy_delay_s


def test_delays_that_are_not_its_own_do_not_starve_it():
    chance = random.Random(0)
    busy_processor, _ = copy(lambda _: 5e6, 0.001, lambda _: 0.08 * (chance.random() < 0.05))
    someone_elses_queue, _ = copy(lambda _: 5e6, 0.01, lambda now: 0.2 * (now > 1))
    assert min(busy_processor, someone_elses_queue) > 2.5e6
