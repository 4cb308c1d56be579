"""Formats the measurements as tables, and compares them with their targets."""

import math
import statistics

from benchmarks.compare.report import table
from benchmarks.lines.shaper import LINES
from benchmarks.lines.site import BOXES, NGINX, OURS, PLAIN

_ROWS = {
    "opening_s": "First token of a 400 KB conversation, s",
    "follow_up_s": "First token of its follow-up, s",
    "follow_up_kb": "Sent up for the follow-up, KB",
    "token_bytes": "Bytes for a streamed token, up and down",
    "token_bytes_up": "Bytes for a streamed token, up",
    "idle_bytes_per_s": f"Bytes a second of {BOXES} idle boxes and a gateway, up and down",
    "idle_bytes_per_s_up": f"Bytes a second of {BOXES} idle boxes and a gateway, up",
    "picture_s": "First token after a 3 MB picture, s",
    "picture_mb": "Sent up meanwhile, MB",
    "reconnects": "Reconnects during all pictures",
    "boxes lost": "Boxes lost during all pictures",
    "alone_s": "First token of a 40 KB request alone, s",
    "during_s": "The same during the picture, s",
}
_COUNTS = ("reconnects", "boxes lost")
_MOST_OF_NGINX = [
    ("follow_up_s", "First token of a follow-up", 0.2),
    ("opening_s", "First token of an opening turn", 0.5),
    ("token_bytes", "Bytes for a streamed token", 0.6),
    ("picture_s", "A 3 MB picture", 1.15),
]
_SOAK_COLUMNS = ["requests", "failed", "boxes lost", "answers moved", "reconnects"]


def summary(row, samples):
    """Return a row's one figure. A single request without an answer makes it infinite."""
    if row in _COUNTS or math.inf in samples:
        return sum(samples)
    return statistics.median(samples)


def targets(timings, soaks):
    """Yield each target's name, its measured value and its upper limit."""
    for line, rows in timings.items():
        ours = {row: summary(row, samples[OURS]) for row, samples in rows.items()}
        for row, name, most in _MOST_OF_NGINX:
            if row in rows:
                theirs = summary(row, rows[row][NGINX])
                # Without nginx's figure there is no ratio, so the target is not met.
                ratio = ours[row] / theirs if theirs < math.inf else math.nan
                yield f"{name}, {line}: tokenroom / nginx", ratio, most
        if "picture_s" in rows:
            ratio = ours["during_s"] / ours["alone_s"] if ours["alone_s"] < math.inf else math.nan
            yield f"A 40 KB request, {line}: during the picture / alone", ratio, 3
            yield f"Boxes falsely lost during the pictures, {line}", ours["boxes lost"], 0
    for line, counts in soaks.items():
        yield f"Boxes falsely lost under mixed traffic, {line}", counts["boxes lost"], 0
        yield f"Failed requests under mixed traffic, {line}", counts["failed"], 0


def all_met(timings, soaks):
    return all(value <= most for _, value, most in targets(timings, soaks))


def as_text(timings, soaks, minutes):
    parts, subjects = [], (OURS, NGINX, PLAIN)
    for line, rows in timings.items():
        cells = [
            [
                name,
                *(_figure(summary(row, rows[row][s])) if s in rows[row] else "" for s in subjects),
            ]
            for row, name in _ROWS.items()
            if row in rows
        ]
        parts.append(table([_describe(line), *subjects], cells))
    if soaks:
        cells = [[line, *(str(n[what]) for what in _SOAK_COLUMNS)] for line, n in soaks.items()]
        parts.append(table([f"{minutes:g} minutes of mixed traffic", *_SOAK_COLUMNS], cells))
    cells = [
        [name, _figure(value), f"{most:g}", "met" if value <= most else "**missed**"]
        for name, value, most in targets(timings, soaks)
    ]
    return "\n".join([*parts, table(["", "Measured", "Target", ""], cells)])


def _figure(value):
    if not math.isfinite(value):
        return "no answer"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _describe(name):
    line = LINES[name]
    text = f"{name}: {line.up_mbit:g} Mbit/s up, {line.down_mbit:g} down, "
    text += f"{line.round_trip_s * 1000:g} ms, buffer of {line.buffer_s:g} s"
    if line.stall_s:
        text += f", stalls {line.stall_s:g} s in every {line.stall_every_s:g}"
    return text
