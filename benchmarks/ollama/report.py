"""Formats the samples as a table of ratios against their targets."""

from statistics import median

from benchmarks.compare.report import table
from benchmarks.ollama.workloads import FOLLOW_UP, READING, REWRITING, WRITING, WRITING_TOGETHER

# The lower limit of our speed divided by Ollama's.
TARGETS = {WRITING: 1.0, WRITING_TOGETHER: 1.0, FOLLOW_UP: 1.0, READING: 0.95, REWRITING: 1.2}


def ratios(pairs, clock="seconds"):
    """Return our speed over Ollama's for each pair, whose two samples were taken back to back."""
    return [
        (ours.amount / getattr(ours, clock)) / (theirs.amount / getattr(theirs, clock))
        for ours, theirs in pairs
    ]


def missed(pairs):
    return [row for row, target in TARGETS.items() if median(ratios(pairs[row])) < target]


def as_text(pairs):
    rows = []
    for row, target in TARGETS.items():
        speeds = [_speed(row, samples) for samples in zip(*pairs[row], strict=True)]
        each = ratios(pairs[row])
        measured = [f"{median(each):.3f}", f"{min(each):.2f} to {max(each):.2f}"]
        by_cpu = f"{median(ratios(pairs[row], 'cpu_s')):.2f}"
        verdict = "**missed**" if row in missed(pairs) else "met"
        rows.append([row.capitalize(), *speeds, *measured, by_cpu, f"≥ {target}", verdict])
    header = ["", "tokenroom", "Ollama", "Our speed / Ollama's", "Range", "By CPU time", "Target"]
    after_reading = median(_writing_speed(a) / _writing_speed(b) for a, b in pairs[REWRITING])
    return (
        f"{table([*header, ''], rows)}\nWriting and rewriting are timed with the reading of their "
        f"prompts. From its first token on, rewriting has a ratio of {after_reading:.2f}."
    )


def _writing_speed(sample):
    (answer,) = sample.answers
    return (answer.tokens - 1) / (answer.total_s - answer.first_token_s)


def _speed(row, samples):
    if row == FOLLOW_UP:
        return f"{median(sample.seconds for sample in samples) * 1000:.0f} ms"
    return f"{median(sample.amount / sample.seconds for sample in samples):.1f} tokens/s"
