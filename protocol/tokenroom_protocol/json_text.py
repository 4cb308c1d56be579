"""Parses JSON that comes from other programs, and limits how deeply it may nest."""

import json
import re
from typing import Any

import orjson

from tokenroom_protocol.errors import BadRequestError

_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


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
    if data.count(b"{") + data.count(b"[") <= most:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise BadRequestError(f"The JSON is nested too deeply (limit json_depth: {most}).")
