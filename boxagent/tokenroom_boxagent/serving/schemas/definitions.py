"""Decides which definitions of a schema stay references, and which are written out in place.

Many templates show the model no definitions, so only recursive and much-used large ones stay.
"""

from collections import Counter
from typing import Any

from tokenroom_boxagent.serving.schemas.reader import UNIONS, Document, Schema, children, too_large

_MOST_REPEATED_NODES = 200


def to_keep(document: Document, most_nodes: int) -> set[str]:
    """Return the references that stay. Raise if the schema expands beyond `most_nodes`."""
    sizes: dict[str, int | None] = {}
    uses = Counter[str]()
    recursive: set[str] = set()

    def size(schema: Schema) -> int:
        total = 1 + sum(map(size, children(schema)))
        if isinstance(schema, dict) and (ref := schema.get("$ref")):
            uses[ref] += 1
            if ref not in sizes:
                sizes[ref] = None
                sizes[ref] = size(document.defs[ref])
            elif sizes[ref] is None:
                recursive.add(ref)
            total += 0 if ref in recursive else sizes[ref] or 0
        if total > most_nodes:
            raise too_large(most_nodes)
        return total

    size(document.root)
    costly = {r for r, n in uses.items() if (n - 1) * (sizes[r] or 0) > _MOST_REPEATED_NODES}
    return recursive | costly


def can_end(root: dict[str, Any], defs: dict[str, dict[str, Any]]) -> bool:
    """Return whether a rewritten schema has a finite value. `defs` are by their `$ref`."""
    ending: set[str] = set()

    def ends(schema: dict[str, Any]) -> bool:
        if "$ref" in schema:
            return schema["$ref"] in ending
        if branches := list(children(schema, UNIONS)):
            return any(map(ends, branches))
        if schema.get("type") == "object":
            return all(ends(schema["properties"][name]) for name in schema.get("required", ()))
        if schema.get("type") == "array":
            needed = [schema["items"]] if schema.get("minItems") and "items" in schema else []
            return all(map(ends, [*schema.get("prefixItems", ()), *needed]))
        return True

    while more := {ref for ref in defs.keys() - ending if ends(defs[ref])}:
        ending |= more
    return ends(root)
