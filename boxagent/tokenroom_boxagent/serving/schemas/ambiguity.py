"""Ends the recursion of a rewritten schema whose alternatives begin alike.

llama.cpp follows every alternative that fits the text so far. If two of them recur before they
differ, its memory doubles with each level that the model nests.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from tokenroom_boxagent.serving.schemas.reader import UNIONS, children

Node = dict[str, Any]

_MOST_READINGS = 1000


def bounded(root: Node, defs: dict[str, Node], most_levels: int) -> dict[str, Node]:
    """Return the definitions, by `$ref`. If need be, they allow any value from some depth on."""
    readings = max((_readings(schema, defs) for schema in (root, *defs.values())), default=1)
    if readings == 1:
        return defs
    levels = min(int(math.log(_MOST_READINGS, readings)), most_levels)
    layered: dict[str, Node] = {}
    for level in range(levels + 1):
        for ref, schema in defs.items():
            is_last = level == levels
            deeper = {"description": "As above"} if is_last else _with_suffix(schema, level + 1)
            layered[f"{ref}-{level}" if level else ref] = deeper
    return layered


def _readings(schema: Node | bool, defs: dict[str, Node]) -> int:
    """Return in how many ways the grammar may reach one reference within this schema."""
    if isinstance(schema, bool):
        return 1
    inner = max((_readings(child, defs) for child in _parts(schema)), default=1)
    if schema.keys().isdisjoint(UNIONS):
        return inner
    starts = Counter(_start(option) for option in _options(schema, defs) if _has_ref(option))
    return inner * max(starts.values(), default=1)


def _parts(schema: Node) -> Iterator[Any]:
    return children(schema, ("properties", "additionalProperties", "items", "prefixItems", *UNIONS))


def _options(schema: Node, defs: dict[str, Node]) -> Iterator[Node]:
    if "$ref" in schema:
        yield from _options(defs[schema["$ref"]], defs)
    elif branches := list(children(schema, UNIONS)):
        for branch in branches:
            yield from _options(branch, defs)
    else:
        yield schema


def _start(schema: Node) -> bytes:
    """Return what a value must begin with before it recurs: its type, names and constants."""
    start: list[Any] = ["properties" in schema or "additionalProperties" in schema]
    required = set(schema.get("required", ()))
    for name, part in schema.get("properties", {}).items():
        if name in required:
            start += [name, part.get("const"), part.get("enum")]
            if _has_ref(part):
                break
    return orjson.dumps(start)


def _has_ref(schema: Node | bool) -> bool:
    return isinstance(schema, dict) and ("$ref" in schema or any(map(_has_ref, _parts(schema))))


def _with_suffix(schema: Node, level: int) -> Node:
    copy: Node = orjson.loads(orjson.dumps(schema))
    pending = [copy]
    while pending:
        if "$ref" in (node := pending.pop()):
            node["$ref"] += f"-{level}"
        pending += [part for part in _parts(node) if isinstance(part, dict)]
    return copy
