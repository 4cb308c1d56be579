"""Estimates how long a box's line delays a job: its round trip, and the time to send the job."""

from functools import cached_property
from operator import attrgetter

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.boxes.speed import CardSpeed
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.placement.line_contents import LineContents, Upload
from tokenroom_protocol.interfaces import LineSpeed
from tokenroom_protocol.limits import KIB

NOTICEABLE_S = 0.05
"""Lines that differ by less count as equal, so that noise picks no favourite."""

# Only large frames measure a rate. Until then, a longer round trip stands for a slower line.
_BYTES_PER_ROUND_TRIP = 64 * KIB
_SHORTEST_ROUND_TRIP_S = 0.001
_UNKNOWN_BYTES_PER_S = 10_000_000

_LINE = attrgetter("box.line")


class LineDelay:
    """The delays of one job."""

    def __init__(self, job: Job, contents: LineContents, now: float) -> None:
        self._request, self._contents, self._now = job.request, contents, now

    @cached_property
    def upload(self) -> Upload:
        return self._contents.upload(self._request, self._now)

    def may_differ(self, cards: list[Card]) -> bool:
        """Return False if the lines of these cards surely make no noticeable difference."""
        lines, size = set(map(_LINE, cards)), self._request.size
        if all(line.round_trip_s is None for line in lines):
            return False
        shortest_s = min(line.round_trip_s or 0 for line in lines)
        return max(_seconds(line, size) for line in lines) - shortest_s > NOTICEABLE_S

    def seconds(self, card: Card) -> float:
        return _seconds(card.box.line, self.upload.bytes_to(card.box))

    def beyond_measured(self, card: Card, speed: CardSpeed) -> float:
        """Return what to add to a time from `speed`, which includes earlier jobs' line delays."""
        extra_s = self.seconds(card) - speed.network_s
        # Without a round trip, those earlier delays are all that we know of the line.
        return max(extra_s, 0) if card.box.line.round_trip_s is None else extra_s


def usual_seconds(cards: list[Card]) -> list[float]:
    """Return each card's time for an average request, without the uploads of earlier jobs."""
    return [
        card.usual_s
        if (round_trip_s := card.box.line.round_trip_s) is None or not card.usual_s
        else card.usual_s - card.speed.network_s + round_trip_s
        for card in cards
    ]


def _seconds(line: LineSpeed, size: float) -> float:
    if (round_trip_s := line.round_trip_s) is None:
        return size / (line.receive_bytes_per_s or _UNKNOWN_BYTES_PER_S)
    guess = _BYTES_PER_ROUND_TRIP / max(round_trip_s, _SHORTEST_ROUND_TRIP_S)
    return round_trip_s + size / (line.receive_bytes_per_s or guess)
