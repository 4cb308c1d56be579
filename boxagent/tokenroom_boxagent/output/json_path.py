"""Picks values out of an engine's JSON, where anything may be absent, null or of another type.

`text(event, "choices", 0, "text")` is that string, or "" if there is no such string.
"""

from typing import Any

from tokenroom_protocol import json_text
from tokenroom_protocol.errors import ModelError


def parse(data: bytes) -> Any:
    try:
        return json_text.parse(data)
    except ValueError:
        raise ModelError("The engine sent something that is not JSON.") from None


def parse_or_none(data: bytes) -> Any:
    try:
        return json_text.parse(data)
    except ValueError:
        return None


def at(value: Any, *path: str | int) -> Any:
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def text(value: Any, *path: str | int) -> str:
    return found if isinstance(found := at(value, *path), str) else ""


def count(value: Any, *path: str | int) -> int:
    found = at(value, *path)
    return int(found) if isinstance(found, int | float) and 0 < found < 2**50 else 0


def items(value: Any, *path: str | int) -> list[Any]:
    return found if isinstance(found := at(value, *path), list) else []
