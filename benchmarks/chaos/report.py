"""Formats the longest pauses by kind of fault."""

from benchmarks.chaos.faults import WAYS
from benchmarks.compare.report import table

_TARGETS_S = {("box", "kill"): 0.5, ("box", "freeze"): 1}
_PART_TARGETS_S = {"box": 6, "engine": 6, "bridge": 2.5, "relay": 2.5, "nats": 2.5}


def pause_table(pauses, on_lan):
    """`pauses` has the faults, the longest pause in a stream and the longest delay of each turn.

    The targets hold for single faults on a LAN. Double faults are listed by their parts.
    """
    rows = {}
    for faults, *figures in sorted(pauses, key=lambda turn: (len(turn[0]), _order(turn[0]))):
        parts = " + ".join(sorted((fault.part for fault in faults), key=list(WAYS).index))
        rows.setdefault((parts, faults[0].how if len(faults) == 1 else "any"), []).append(figures)
    cells = []
    for (part, how), turns in rows.items():
        streamed, whole = map(max, zip(*turns, strict=True))
        cells.append([part, how, str(len(turns)), f"{streamed:.2f} s", f"{whole:.2f} s"])
        if on_lan:
            cells[-1] += _verdict(part, how, streamed, whole)
    header = ["Part", "Fault", "Times", "Pause in a stream", "Delay, not streamed"]
    return table(header + ["Target", ""] * on_lan, cells)


def _order(faults):
    return sorted((list(WAYS).index(part), WAYS[part].index(how)) for part, how in faults)


def _verdict(part, how, streamed, whole):
    if (target := _TARGETS_S.get((part, how), _PART_TARGETS_S.get(part))) is None:
        return ["", ""]
    # Only a killed box has a target for unstreamed requests too.
    longest = max(streamed, whole) if (part, how) == ("box", "kill") else streamed
    return [f"{target} s", "met" if longest <= target else "**missed**"]
