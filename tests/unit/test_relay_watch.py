"""When a link pings its relay and when it gives up on it, with default limits."""

import pytest

from tokenroom_common.delays import Delays
from tokenroom_common.relay_watch import RelayWatch
from tokenroom_protocol.limits import Limits

VERDICTS = ("is_late", "is_suspect", "is_overdue", "is_dead")


class Watched:
    def __init__(self, quick=True, round_trip_s=0):
        self.now = self.received_at = 0.0
        self.round_trip_s, self.pings = round_trip_s, 0
        self.watch = RelayWatch(Limits(), Delays(), self.now, quick=quick)

    def silence(self, seconds, sending=True, uploading=False):
        """Return after how long each verdict was first given. Then the relay answers."""
        watch, since, first = self.watch, self.now, {}
        while self.now < since + seconds:
            self.now += watch.step_s
            state = self.now, self.received_at
            self.pings += watch.step(*state, self.round_trip_s, is_uploading=uploading)
            self.pings += sending and watch.ping_is_due(*state)
            first = {v: self.now - since for v in VERDICTS if getattr(watch, v)} | first
        self.received_at = self.now
        return first


def test_a_frozen_relay_is_suspected_within_a_second_and_given_up_late():
    link = Watched()
    first = link.silence(20)
    assert first == {"is_late": 0.625, "is_suspect": 1, "is_overdue": 9.25, "is_dead": 15}
    assert link.pings == 1


def test_patience_follows_the_round_trip_and_delays_that_recur():
    assert Watched(round_trip_s=0.5).silence(2)["is_suspect"] == 1.5
    link = Watched()
    assert ["is_suspect" in link.silence(1.5) for _ in range(4)] == [True] * 3 + [False]


def test_a_line_that_has_stalled_is_dialled_again_later():
    link = Watched()
    link.silence(8)
    assert link.silence(20)["is_overdue"] == 12.25


def test_neither_an_upload_nor_a_pause_of_our_own_counts_as_silence():
    link = Watched()
    assert link.silence(60, uploading=True) == {}
    link.silence(0.25)
    link.received_at, link.now = link.received_at - 0.25, link.now + 60
    assert link.silence(0.125) == {}


@pytest.mark.parametrize(
    ("sending", "quiet_s", "pings"), [(False, 9, 0), (True, 1, 0), (True, 2, 1)]
)
def test_a_link_without_a_spare_relay_seldom_pings(sending, quiet_s, pings):
    link = Watched(quick=False)
    link.silence(quiet_s, sending)
    assert link.pings == pings
