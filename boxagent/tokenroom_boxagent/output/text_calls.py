"""Parses tool calls that an engine left in the text, in the forms that models write them."""

import json
import re
from typing import Any

import orjson

from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.json_path import at, text

Tools = dict[str, dict[str, Any]]

_FUNCTION = "<function="
_NAME_IN_JSON = re.compile(r'"name"\s*:\s*"([^"]+)"')


def begins_call(opener: str, rest: str, tools: Tools) -> bool | None:
    """Return whether a call follows this marker, or None if it is too early to say."""
    starts = [f"{name}>" for name in tools]
    if opener != _FUNCTION:
        rest = rest.lstrip()
        starts = ["{", "[", _FUNCTION, *(name + end for name in tools for end in "\n<")]
    if rest.startswith(tuple(starts)):
        return True
    return None if any(start.startswith(rest) for start in starts) else False


def parse(opener: str, body: str, tools: Tools) -> list[tuple[str, str]]:
    """Return each call's name and unchecked arguments, or nothing if a tool was not offered."""
    body = body.strip()
    for marker in markers.SPECIAL:
        body = body.removesuffix(marker)
    if opener == _FUNCTION or body.startswith(_FUNCTION):
        name, _, rest = body.removeprefix(_FUNCTION).removesuffix("</function>").partition(">")
        calls = [(name, _from_tags(rest, "<parameter=", ">", "</parameter>", tools.get(name)))]
    elif body.startswith(("{", "[")):
        calls = _json_calls(body)
    else:
        name = re.split(r"[\n<]", body, maxsplit=1)[0]
        rest = re.sub(r"</arg_key>\s*<arg_value>", "</arg_key>", body[len(name) :])
        calls = [
            (name, _from_tags(rest, "<arg_key>", "</arg_key>", "</arg_value>", tools.get(name)))
        ]
    return calls if all(name in tools for name, _ in calls) else []


def _json_calls(body: str) -> list[tuple[str, str]]:
    try:
        value = json.loads(body, strict=False)
        return [
            (text(call, "name"), dump(at(call, "arguments") or at(call, "parameters") or {}))
            for call in (value if isinstance(value, list) else [value])
        ]
    except (ValueError, RecursionError, TypeError):
        named = _NAME_IN_JSON.search(body)
        return [(named[1], "{")] if named else []


def _from_tags(body: str, start: str, middle: str, end: str, schema: object) -> str:
    """Return as JSON the arguments that have a tag each. Other text stays, as it may be JSON."""
    before, *tags = body.split(start)
    if before.strip():
        return body
    arguments = {}
    for tag in tags:
        name, _, value = tag.partition(middle)
        value = value.rsplit(end, 1)[0].removeprefix("\n").removesuffix("\n")
        arguments[name.strip()] = _typed(value, at(schema, "properties", name.strip(), "type"))
    return dump(arguments)


def _typed(value: str, kind: object) -> object:
    if kind == "string" or (isinstance(kind, list) and "string" in kind):
        return value
    try:
        return orjson.loads(value.lower() if value in ("True", "False") else value)
    except orjson.JSONDecodeError:
        return value


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
