"""Translates a schema's regular expression for Python's `re`, and for llama.cpp's grammar.

llama.cpp takes only anchored patterns without class escapes, and matches them against the raw
JSON. So there a quote or a backslash must be left out of each class, or be written as its escape.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tokenroom_boxagent.serving.schemas import char_sets
from tokenroom_boxagent.serving.schemas.char_sets import CharSet

Shorten = Callable[[CharSet], CharSet]

MOST_REPEATS = 1000  # llama.cpp makes a rule for each, and refuses 2,000 in one place

_TOKEN = re.compile(
    r"(?P<repeat>(?:[*+?]|\{\d+(?:,\d*)?\})[?+]?)"
    r"|(?P<group>\((?:\?(?::|>|P?<\w+>)|(?!\?)))"
    r"|(?P<lookaround>\(\?<?[=!])"
    r"|(?P<special>\(\?[a-z-]+[:)]|\(\?P=\w+\)|\\[1-9]\d*|\\k<\w+>)"
    r"|(?P<anchor>[$^]|\\[AZzbB])"
    r"|(?P<mark>[|)])"
    rf"|(?P<chars>\[(?:\\.|[^\]\\])*\]|{char_sets.ESCAPE}|[^\\\[(])",
    re.DOTALL,
)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_SHORT_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_JSON_ESCAPES = {'"': '"', "\\": "\\", "\n": "n", "\r": "r", "\t": "t"}
_NOT_RAW = char_sets.read(r'[\x00-\x1F"\\]')
_NOT_ASCII: CharSet = ((0x80, sys.maxunicode),)
_LITERAL = re.compile(r"[\w @:/,=#%&!~;<>'-]", re.ASCII)
_MOST_RANGES = 6  # beyond ASCII, in a shortened class


@dataclass(frozen=True)
class _Item:
    """A set of characters, a group of alternatives or an anchor, and how often it repeats."""

    chars: CharSet | None = None
    branches: tuple[tuple["_Item", ...], ...] = ()
    anchor: str = ""
    least: int = 1
    most: int | None = 1


_PADDING = _Item(char_sets.complement(_NOT_RAW), least=0, most=None)


class _UnwritableError(Exception):
    """No grammar that llama.cpp takes comes close to the pattern."""


def for_python(pattern: str) -> str | None:
    """Return the pattern for `re`, or None if it cannot run it. An invalid one is a ValueError."""
    pattern = re.sub(r"^\^(\(\?[a-z]+\))", r"\1^", pattern)  # `re` takes flags only at the start
    translated = "".join(_python_token(kind, text) for kind, text in _tokens(pattern))
    try:
        re.compile(translated)
    except OverflowError:
        return None
    except re.error as error:
        # JavaScript has lookbehinds of any width, and more ways to refer back.
        if re.search(r"\(\?(<[=!]|[a-z-])|\\[1-9k]", pattern):
            return None
        raise ValueError(error.msg) from None
    return translated


def can_run(pattern: str) -> bool:
    try:
        return for_python(pattern) is not None
    except ValueError:
        return False


def for_grammar(
    pattern: str, least: int = 0, most: int | None = None, shorten: Shorten | None = None
) -> str | None:
    """Return a pattern for llama.cpp that comes close to this valid one, or None.

    `least` and `most` bound the string's length, which llama.cpp ignores beside a pattern.
    `shorten` replaces classes of many ranges, such as the letters, if a model has to read them.
    """
    try:
        branches = [
            _sized(_padded(branch), least, most) for branch in _parse(_tokens(pattern), shorten)
        ]
        written = "|".join(_write(branch, MOST_REPEATS // len(branches)) for branch in branches)
    except _UnwritableError:
        return None
    return f"^({written})$" if len(branches) > 1 else f"^{written}$"


def more_chars(chars: CharSet) -> CharSet:
    """Shorten a class by allowing everything beyond ASCII."""
    beyond = _beyond_ascii(chars)
    if len(beyond) <= _MOST_RANGES:
        return chars
    is_rare = sum(last - first + 1 for first, last in beyond) < 32  # the spaces in `\s`
    return char_sets.without(chars, beyond) if is_rare else char_sets.union(chars + _NOT_ASCII)


def fewer_chars(chars: CharSet) -> CharSet:
    """Shorten a class by keeping only its widest ranges beyond ASCII."""
    by_width = sorted(_beyond_ascii(chars), key=lambda span: span[0] - span[1])
    return char_sets.without(chars, tuple(by_width[_MOST_RANGES:]))


def _beyond_ascii(chars: CharSet) -> CharSet:
    return char_sets.without(chars, char_sets.complement(_NOT_ASCII))


def _tokens(pattern: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(pattern):
        if not (token := _TOKEN.match(pattern, position)):
            raise ValueError(f"it breaks off at character {position + 1}")
        yield token.lastgroup or "", token[0]
        position = token.end()


def _python_token(kind: str, text: str) -> str:
    if kind == "chars":
        negated = text.startswith("[^")  # it stays so, as `(?i)` would widen its complement
        chars = char_sets.read(f"[{text[2:]}" if negated and text[2] != "^" else text)
        sign = "^" if negated and text[2] != "^" else ""
        return f"[{sign}{char_sets.spell(chars)}]" if chars else rf"[{'^' * (not sign)}\s\S]"
    if text in _ENDS:
        return r"\Z"
    if text.startswith(r"\k"):
        return f"(?P={text[3:-1]})"
    return text.replace("(?<", "(?P<") if kind == "group" else text


def _parse(
    tokens: Iterator[tuple[str, str]], shorten: Shorten | None
) -> tuple[tuple[_Item, ...], ...]:
    """Read alternatives up to the end of the group. Lookarounds are left out."""
    branches: list[list[_Item]] = [[]]
    for kind, text in tokens:
        items = branches[-1]
        if text == ")":
            break
        if text == "|":
            branches.append([])
        elif kind == "repeat" and items:
            least, most = _bounds(text)
            items[-1] = replace(items[-1], least=least, most=most)
        elif kind == "group":
            items.append(_Item(branches=_parse(tokens, shorten)))
        elif kind == "lookaround":
            _parse(tokens, shorten)
            items.append(_Item(anchor=text))
        elif kind == "anchor":
            items.append(_Item(anchor=text))
        elif kind == "chars":
            chars = char_sets.read(text)
            items.append(_Item(shorten(chars) if shorten else chars))
        else:
            raise _UnwritableError
    return tuple(map(tuple, branches))


def _bounds(repeat: str) -> tuple[int, int | None]:
    if repeat[0] in _SHORT_REPEATS:
        return _SHORT_REPEATS[repeat[0]]
    least, comma, most = repeat.strip("{}?+").partition(",")
    return int(least), int(most) if most else None if comma else int(least)


def _padded(items: tuple[_Item, ...]) -> list[_Item]:
    """Allow any text on each side that has no anchor."""
    before, after = ([] if _has_anchor(items, side) else [_PADDING] for side in (_STARTS, _ENDS))
    inner = [item for item in items if not item.anchor]
    return [*before, *inner, *after] if inner else [*before, *after][:1]


def _has_anchor(items: tuple[_Item, ...], anchors: tuple[str, ...]) -> bool:
    return any(
        item.anchor in anchors or any(_has_anchor(branch, anchors) for branch in item.branches)
        for item in items
    )


def _sized(items: list[_Item], least: int, most: int | None) -> list[_Item]:
    """Put the bounds of the length on the one item that varies, if there is only one."""
    varying = [item for item in items if item.least != item.most]
    if len(varying) != 1 or any(item.branches for item in items):
        return items
    (item,) = varying
    fixed = sum(other.least for other in items if other is not item)
    limits = [limit for limit in (item.most, most and most - fixed) if limit is not None]
    sized = replace(item, least=max(item.least, least - fixed), most=min(limits, default=None))
    if sized.most is not None and sized.most < sized.least:
        return items
    return [sized if other is item else other for other in items]


def _write(items: list[_Item] | tuple[_Item, ...], budget: int) -> str:
    """Write a sequence. Counts are loosened until they need no more rules than the budget."""
    written = []
    for item in items:
        if item.anchor or item.most == 0:
            continue
        least, most = item.least, item.most
        if (most or 0) > max(budget, 1):
            most = None
        least = min(least, max(budget, 1))
        count = most or least or 1
        if item.chars is not None:
            atom, used = _write_chars(item.chars), count if count > 1 else 0
        elif most != 1 and _may_be_empty(item.branches):  # it would be left recursion
            raise _UnwritableError
        else:
            share = budget // count // len(item.branches)
            atom = f"({'|'.join(_write(branch, share) for branch in item.branches)})"
            used = min(count * (1 + _repeats_in(item.branches)), budget)
        written.append(atom + _write_repeat(least, most) if atom != "()" else "")
        budget -= used
    return "".join(written)


def _repeats_in(branches: tuple[tuple[_Item, ...], ...]) -> int:
    items = (item for branch in branches for item in branch)
    return sum((i.most or i.least or 1) * (1 + _repeats_in(i.branches)) - 1 for i in items)


def _may_be_empty(branches: tuple[tuple[_Item, ...], ...]) -> bool:
    return any(
        all(item.anchor or not item.least or _may_be_empty(item.branches) for item in branch)
        for branch in branches
    )


def _write_repeat(least: int, most: int | None) -> str:
    short = {bounds: sign for sign, bounds in _SHORT_REPEATS.items()} | {(1, 1): ""}
    if (least, most) in short:
        return short[least, most]
    return f"{{{least}}}" if least == most else f"{{{least},{most or ''}}}"


def _write_chars(chars: CharSet) -> str:
    forms = []
    if raw := char_sets.without(chars, _NOT_RAW):
        first, last = raw[0][0], raw[-1][1]
        if first == last and _LITERAL.match(chr(first)):
            forms.append(chr(first))
        elif last == sys.maxunicode:
            forms.append(f"[^{char_sets.spell(char_sets.complement(raw))}]")
        else:
            forms.append(f"[{char_sets.spell(raw)}]")
    escapes = "".join(sign for char, sign in _JSON_ESCAPES.items() if char_sets.has(chars, char))
    if escapes:
        return f"({'|'.join([*forms, _escaped(escapes)])})"
    if not forms:
        raise _UnwritableError
    return forms[0]


def _escaped(signs: str) -> str:
    return rf"[\x5C][{char_sets.spell(char_sets.of(signs))}]"
