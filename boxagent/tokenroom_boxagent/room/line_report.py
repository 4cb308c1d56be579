"""Turns the measured speed of a box's line into figures that seldom change.

A heartbeat that repeats the last one costs the line and the bridge next to nothing.
"""

from tokenroom_protocol.cards import LineReport
from tokenroom_protocol.interfaces import LineSpeed

_NOTABLE_FACTOR = 1.5
_NOISE_MS = 5


def steady_report(last: LineReport, speed: LineSpeed) -> LineReport:
    """Return the last report, with only those figures replaced that are now clearly wrong."""
    round_trip_ms = None if speed.round_trip_s is None else speed.round_trip_s * 1000
    return LineReport(
        round_trip_ms=_steady(last.round_trip_ms, round_trip_ms, _NOISE_MS),
        receive_bytes_per_s=_steady(last.receive_bytes_per_s, speed.receive_bytes_per_s, 0),
        whole_frames=speed.whole_frames or None,
    )


def _steady(reported: int | None, measured: float | None, noise: float) -> int | None:
    if measured is None:
        return reported
    if reported is not None:
        lower, higher = sorted((reported, measured))
        if higher <= lower * _NOTABLE_FACTOR + noise:
            return reported
    return round(float(f"{measured:.2g}"))
