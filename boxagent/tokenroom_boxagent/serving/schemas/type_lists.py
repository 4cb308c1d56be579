"""Writes `"type": [...]` as `anyOf`, for chat templates that fail on a list of types."""

from typing import Any

_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "minItems", "maxItems"),
}


def as_unions(schema: Any) -> Any:
    """Return a copy of the schema in which each `type` is a single name."""
    if isinstance(schema, list):
        return list(map(as_unions, schema))
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword in node.keys() & {"items", "additionalProperties", "anyOf", "oneOf"}:
        node[keyword] = as_unions(node[keyword])
    for keyword in ("properties", "$defs"):
        if isinstance(node.get(keyword), dict):
            node[keyword] = {name: as_unions(part) for name, part in node[keyword].items()}
    if not isinstance(node.get("type"), list):
        return node
    outer = {keyword: node.pop(keyword) for keyword in ("description", "$defs") if keyword in node}
    return outer | {"anyOf": [_branch(node, name) for name in node["type"]]}


def _branch(node: dict[str, Any], name: str) -> dict[str, Any]:
    foreign = [k for other, ks in _KEYWORDS_BY_TYPE.items() if other != name for k in ks]
    return {k: value for k, value in node.items() if k not in foreign} | {"type": name}
