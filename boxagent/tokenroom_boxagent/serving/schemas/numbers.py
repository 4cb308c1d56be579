"""Rewrites the bounds of numbers for llama.cpp's grammar, which enforces only those of integers."""

import math
from fractions import Fraction
from typing import Any

from tokenroom_boxagent.serving.schemas.intersection import NoValueError

_MOST_BOUND = 10**18  # llama.cpp's integers have 64 bits
_MOST_CHOICES = 101


def write_integer(node: dict[str, Any]) -> dict[str, Any]:
    """Leave one whole bound on each side, in place, and return those that are too large."""
    low, high = _steps(node, Fraction(1))
    moved = {}
    for keyword, bound in (("minimum", low), ("maximum", high)):
        node.pop(f"exclusive{keyword.title()}", None)
        if bound is not None and abs(bound) < _MOST_BOUND:
            node[keyword] = bound
        elif bound is not None:
            node.pop(keyword, None)
            moved[keyword] = float(bound)
    return moved


def choices(node: dict[str, Any], *, narrow: bool) -> list[int | float] | None:
    """Return all numbers that fit, if they are few. With `narrow`, a selection of them will do."""
    is_whole = node["type"] == "integer"
    if "multipleOf" in node:
        step = Fraction(str(node["multipleOf"]))
        step = Fraction(step.numerator) if is_whole else step
    elif narrow and not is_whole:
        step = _round_step(node)
    else:
        return None
    low, high = _steps(node, step)
    if low is None or high is None:
        if not narrow or (low is None and high is None and "multipleOf" not in node):
            return None
        low = low if low is not None else 0 if high is None else high - _MOST_CHOICES + 1
        high = low + _MOST_CHOICES - 1
    stride = (high - low) // _MOST_CHOICES + 1
    if (stride > 1 and not narrow) or max(abs(low), abs(high)) * step >= _MOST_BOUND:
        return None
    values = (count * step for count in range(low, high + 1, stride))
    return [int(value) if value.denominator == 1 else float(value) for value in values]


def _round_step(node: dict[str, Any]) -> Fraction:
    """Return a power of ten that cuts the range into 10 to 100 steps."""
    low = node.get("minimum", node.get("exclusiveMinimum"))
    high = node.get("maximum", node.get("exclusiveMaximum"))
    if low is None or high is None or not 0 < high - low < math.inf:
        return Fraction(1) if low is None or low != high else Fraction(str(abs(low) or 1))
    return Fraction(10) ** (math.ceil(math.log10(high - low)) - 2)


def _steps(node: dict[str, Any], step: Fraction) -> tuple[int | None, int | None]:
    """Return the least and the most multiples of `step` that are within the node's bounds."""

    def bound(keyword: str) -> list[Fraction]:
        return [Fraction(str(node[keyword])) / step] if keyword in node else []

    lows = [*map(math.ceil, bound("minimum")), *(b // 1 + 1 for b in bound("exclusiveMinimum"))]
    highs = [
        *map(math.floor, bound("maximum")),
        *(-(-b // 1) - 1 for b in bound("exclusiveMaximum")),
    ]
    if lows and highs and max(lows) > min(highs):
        raise NoValueError
    return max(lows, default=None), min(highs, default=None)
