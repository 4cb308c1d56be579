"""Judges a box's silence: when to ask for a sign of life, to suspect the box, and to give it up.

Suspicion comes early, because a wrong one costs little. Loss comes late, because a home line can
stall for ten seconds. All times are on the clock `Clock.listened`.
"""

from dataclasses import dataclass

from tokenroom_bridge.boxes.card import Box
from tokenroom_bridge.events import Action
from tokenroom_protocol.cards import PROBE_ID
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import ListCards

_HEARTBEAT_SLACK = 1.25  # our clock advances only at ticks
# In units of `box_silence_s`. TCP's backoff turns a stall of one unit into more than two.
_LOST_AFTER, _LOST_AFTER_AT_MOST = 3, 8
_STALLS = 4  # a full router may drop a packet twice, and TCP doubles its wait each time


@dataclass
class Silence:
    _limits: Limits

    def end(self, box: Box, listened: float, *, reconnected: bool = False) -> None:
        """Note a sign of life, and how late it was. A reconnect says nothing about the line."""
        if listened > box.heard_at and not reconnected and (late_s := self._late_s(box, listened)):
            box.delays.add(late_s, listened)
        box.heard_at, box.probed_at = listened, None
        if box.suspected_at is not None:
            box.returns += 1
            box.suspect(None)

    def restart(self, box: Box, listened: float) -> None:
        """Start counting anew after we have reconnected. The box may have to redial too."""
        box.heard_at, box.probed_at = listened, None
        if box.suspected_at is not None:
            box.suspect(listened + self._limits.box_suspect_s)

    def is_quiet(self, box: Box, listened: float) -> bool:
        """Return whether a box that is writing a stream should be asked for a sign of life."""
        return listened - box.heard_at >= self._limits.box_suspect_s / 2

    def probe(self, box: Box, listened: float) -> list[Action]:
        """Ask for a sign of life, unless the last question is still open."""
        if box.probed_at is not None or box.legacy:
            return []
        box.probed_at = listened
        return [ListCards(request_id=PROBE_ID, to=box.address)]

    def is_suspicious(self, box: Box, listened: float) -> bool:
        limits = self._limits
        if listened - box.heard_at >= limits.box_silence_s:
            return True
        if not (late_s := self._late_s(box, listened)):
            return False
        least_s = limits.box_suspect_s / 2 + (box.line.round_trip_s or 0)
        return late_s >= box.delays.patience_s(listened, least_s, limits.box_silence_s)

    def is_lost(self, box: Box, listened: float) -> bool:
        unit_s = self._limits.box_silence_s
        least_s = min(_LOST_AFTER * unit_s, unit_s + self._limits.box_grace_s)
        for_stalls_s = min(_STALLS * box.delays.longest_s(listened), _LOST_AFTER_AT_MOST * unit_s)
        return listened - box.heard_at >= max(least_s, for_stalls_s)

    def _late_s(self, box: Box, listened: float) -> float:
        """Return for how long its next heartbeat, or its answer to a probe, has been due."""
        due_at = box.heard_at + self._limits.heartbeat_s * _HEARTBEAT_SLACK
        if box.probed_at is not None:
            due_at = min(due_at, box.probed_at)
        return max(listened - due_at, 0)
