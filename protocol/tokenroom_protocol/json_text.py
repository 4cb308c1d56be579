"""Reads JSON from strangers."""

import json
import re
from typing import Any

import orjson

from tokenroom_protocol.errors import BadRequestError

_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def parse(data: bytes) -> Any:
    """Raises ValueError, with the position, for anything that is not one JSON value."""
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
    """Refuses a value, parsed from `data`, whose arrays and objects nest deeper than `most`."""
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
