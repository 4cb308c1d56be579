"""Parses JSON that comes from other programs, and limits how deeply it may nest."""

import json
import re
from typing import Any

import orjson

from tokenroom_protocol.errors import BadRequestError

_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONG_BYTES = 32 * 1024


def parse(data: bytes) -> Any:
    """Return the one JSON value in `data`, or raise ValueError with the position of the fault."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        if not _ESCAPED_SURROGATE.search(data):
            raise
    # JavaScript writes half a surrogate pair when a string was cut inside an emoji.
    try:
        text = json.dumps(json.loads(data.decode()), ensure_ascii=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return orjson.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def check_depth(value: Any, data: bytes, most: int) -> None:
    """Refuse a value, parsed from `data`, whose arrays and objects nest deeper than `most`."""
    if len(data) < _LONG_BYTES:
        openers = data.count(b"{") + data.count(b"[")
    else:
        openers = _count(data, b"{", most) + _count(data, b"[", most)
    if openers <= most:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) is not str and isinstance(child, (dict, list))  # the first is quicker
        ]
        if not level:
            return
    raise BadRequestError(f"The JSON is nested too deeply (limit json_depth: {most}).")


def _count(data: bytes, char: bytes, most: int) -> int:
    """Count a character, at least until there are more than `most`."""
    count, position = 0, 0
    # In long text such as base64, `find` skips ahead 30 times as fast as `count`.
    while count <= most and (position := data.find(char, position) + 1):
        count += 1
    return count
