"""Merges two schemas into one that asks for both, as `allOf` does."""

from typing import Any

from tokenroom_boxagent.serving.schemas.reader import TYPES, UNIONS, Schema

_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames")


class NoValueError(Exception):
    """No value fits a part of the schema."""


def both(first: Schema, second: Schema) -> Schema:
    """Return the merged schema. Where a keyword cannot be merged, that of `first` counts."""
    if isinstance(first, bool) or isinstance(second, bool):
        return second if first is True else first if second is True else False
    merged = first | {keyword: value for keyword, value in second.items() if keyword not in first}
    for keyword in first.keys() & second.keys():
        merged[keyword] = _merged(keyword, first[keyword], second[keyword])
    if merged.get("type") == []:
        return False
    for side in (first, second):
        is_closed = side.get("additionalProperties") is False and "patternProperties" not in side
        if is_closed and "properties" in merged:
            known = side.get("properties", {})
            merged["properties"] = {n: n in known and p for n, p in merged["properties"].items()}
    return merged


def types_of(schema: dict[str, Any]) -> list[str]:
    return _listed(schema["type"]) if "type" in schema else []


def _merged(keyword: str, first: Any, second: Any) -> Any:
    if first == second:
        return first
    if keyword == "type":
        return _common_types(_listed(first), _listed(second))
    if keyword == "properties":
        shared = first.keys() & second.keys()
        return first | second | {name: {"allOf": [first[name], second[name]]} for name in shared}
    if keyword == "required":
        return list(dict.fromkeys([*first, *second]))
    if keyword == "enum":
        return [value for value in first if value in second]
    if keyword in UNIONS:
        return [{"allOf": [branch, {keyword: second}]} for branch in first]
    if keyword in _SUBSCHEMAS:
        return first is not False and second is not False and {"allOf": [first, second]}
    if isinstance(first, int | float) and isinstance(second, int | float):
        is_upper = keyword.startswith(("max", "exclusiveMax"))
        return min(first, second) if is_upper else max(first, second)
    return first


def _listed(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _common_types(first: list[str], second: list[str]) -> str | list[str]:
    def allows(types: list[str], name: str) -> bool:
        return name in types or (name == "integer" and "number" in types)

    common = [name for name in TYPES if allows(first, name) and allows(second, name)]
    if "number" in common:
        common.remove("integer")
    return common[0] if len(common) == 1 else common
