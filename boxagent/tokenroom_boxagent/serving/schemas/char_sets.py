"""Reads the character classes of a regular expression, such as `\\d` or `[^a-z]`, as ranges."""

import functools
import re
import sys
from collections.abc import Iterable

CharSet = tuple[tuple[int, int], ...]
"""Sorted ranges of code points, each with its first and its last."""

ESCAPE = (
    r"\\(?:[pP]\{[\w=: -]+\}|[pP][A-Z]|[ux]\{[0-9a-fA-F]{1,6}\}|x[0-9a-fA-F]{2}|c[A-Za-z]"
    r"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
)
_MEMBER = re.compile(rf"({ESCAPE}|.)(?:-({ESCAPE}|.))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
# As in JavaScript, whose dialect JSON Schema uses.
_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": "\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
}
_ASSIGNED = (range(0xD800), range(0xE000, 0x33480))  # where Unicode has its scripts


def read(written: str) -> CharSet:
    """Return the set that one character, an escape, a dot or a class in brackets stands for."""
    if written == ".":
        return complement(of("\n\r"))
    if written.startswith("[^"):
        return complement(_members(written[2:-1]))
    return _members(written[1:-1]) if written.startswith("[") else _single(written)


def of(chars: str) -> CharSet:
    return union((ord(char), ord(char)) for char in chars)


def union(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(chars: CharSet) -> CharSet:
    starts = [0, *(last + 1 for _, last in chars)]
    ends = [*(first - 1 for first, _ in chars), sys.maxunicode]
    return tuple((first, last) for first, last in zip(starts, ends, strict=True) if first <= last)


def without(chars: CharSet, others: CharSet) -> CharSet:
    return complement(union([*complement(chars), *others]))


def has(chars: CharSet, char: str) -> bool:
    return any(first <= ord(char) <= last for first, last in chars)


def spell(chars: CharSet) -> str:
    """Return the inside of a class in brackets, in a form that both Python and GBNF read."""
    spelled = []
    for first, last in chars:
        spelled.append(_spell(first) + ("-" * (last > first + 1) + _spell(last)) * (last > first))
    return "".join(spelled)


def _spell(point: int) -> str:
    if 0x20 <= point < 0x7F and chr(point) not in '\\[]^-"':
        return chr(point)
    if point <= 0xFF:
        return f"\\x{point:02X}"
    return f"\\u{point:04X}" if point <= 0xFFFF else f"\\U{point:08X}"


def _members(written: str) -> CharSet:
    ranges: list[tuple[int, int]] = []
    for start, end in _MEMBER.findall(written):
        low, high = _single(start), _single(end or start)
        if not end:
            ranges += low
        elif any(len(side) != 1 or side[0][0] != side[0][1] for side in (low, high)):
            ranges += [*low, *of("-"), *high]  # such as [\w-.]
        elif low > high:
            raise ValueError(f"the range {start}-{end} is out of order")
        else:
            ranges.append((low[0][0], high[0][0]))
    return union(ranges)


def _single(written: str) -> CharSet:
    if len(written) == 1:
        return of(written)
    letter, rest = written[1], written[2:].strip("{}")
    if letter.lower() in _CLASSES or (letter in "pP" and rest):
        chars = _with_property(rest) if rest else _members(_CLASSES[letter.lower()])
        return complement(chars) if letter.isupper() else chars
    if not rest:
        return of(_CONTROLS.get(letter, letter))
    if letter == "c":
        return of(chr(ord(rest) % 32))
    if "\\u" in rest:
        return of(bytes.fromhex(rest.replace("\\u", "")).decode("utf-16-be"))
    return of(chr(int(rest, 16)))


@functools.lru_cache(maxsize=64)
def _with_property(name: str) -> CharSet:
    """Return the set for `\\p{name}`. Python's `re` lacks these, but pydantic's engine has them."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        matcher = SchemaValidator(core_schema.str_schema(pattern=f"\\p{{{name}}}"))
    except SchemaError:
        raise ValueError(f"Unicode has no property {name}") from None
    points = (point for plane in _ASSIGNED for point in plane)
    return union((point, point) for point in points if matcher.isinstance_python(chr(point)))
