"""Checks a JSON Schema of any draft, and brings it into one form: that of draft 2020-12.

In that form, every `$ref` points into one table of definitions. Nothing is ever fetched.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import orjson

from tokenroom_boxagent.serving.schemas import patterns
from tokenroom_protocol.text import shorten

Schema = dict[str, Any] | bool

DEFS = "#/$defs/"
UNIONS = ("anyOf", "oneOf")
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_PYTHON_TYPES = dict(
    zip(("dict", "list", "str", "float", "int", "bool", "none"), TYPES, strict=True)
)
# The keywords that hold one schema, a list of them, or a table of them.
_ONE = (
    *("items", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "not", "if", "then", "else"),
)
_LISTS = ("allOf", *UNIONS, "prefixItems")
_TABLES = ("properties", "patternProperties", "dependentSchemas")
_DEFINITIONS = ("$defs", "definitions")
# Those whose schemas apply to the same value as their parent.
_IN_PLACE = ("allOf", *UNIONS, "not", "if", "then", "else", "dependentSchemas")
_REFS = ("$ref", "$dynamicRef", "$recursiveRef")
_ANCHORS = ("$anchor", "$dynamicAnchor")
_DROPPED = (*_DEFINITIONS, *_REFS, *_ANCHORS, "$recursiveAnchor", "$schema", "$id")
_BASE = "https://schema.invalid/root"  # only for joining the addresses in `$id` and `$ref`
_OLD_DRAFT = re.compile(r"draft-0[3-7]")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_COUNTED = ("Length", "Items", "Properties", "Contains")
_COUNTS = tuple(end + what for end in ("min", "max") for what in _COUNTED)
_FORMS: dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]] = {
    _COUNTS: ("a whole number from 0 up", lambda v: _is_number(v) and v >= 0 and v % 1 == 0),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"): ("a number", _is_number),
    ("multipleOf",): ("a number above 0", lambda v: _is_number(v) and v > 0),
    ("pattern", "format"): ("a string", lambda v: isinstance(v, str)),
    ("uniqueItems",): ("true or false", lambda v: isinstance(v, bool)),
    ("enum",): ("a list", lambda v: isinstance(v, list)),
    ("required",): ("a list of names", _is_names),
    ("dependentRequired",): (
        "an object with lists of names",
        lambda v: isinstance(v, dict) and all(map(_is_names, v.values())),
    ),
    _TABLES: ("an object", lambda v: isinstance(v, dict)),
    ("allOf", *UNIONS): ("a list of schemas", lambda v: isinstance(v, list) and bool(v)),
    ("prefixItems",): ("a list of schemas", lambda v: isinstance(v, list)),
}
_FORM_OF = {keyword: form for keywords, form in _FORMS.items() for keyword in keywords}


class SchemaError(ValueError):
    """The schema cannot be used. The message completes a sentence that starts "The schema"."""


@dataclass
class Document:
    root: Schema = True
    defs: dict[str, Schema] = field(default_factory=dict)
    """By the whole `$ref` that points to each."""
    has_unknown_refs: bool = False


def read(schema: Any, most_nodes: int, *, lenient: bool) -> Document:
    """Return the schema in the one form.

    `lenient` is for tools, which vendors hardly check. Python's names for the types then count. A
    `$ref` to nowhere, a property's unknown type and a pattern that we cannot run allow any value.
    """
    document = _Reader(schema, most_nodes, lenient).document()
    _check_references(document, most_nodes)
    return document


def children(schema: Schema, keywords: tuple[str, ...] = _ONE + _LISTS + _TABLES) -> Iterator[Any]:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword not in keywords:
            continue
        if isinstance(value, list):
            yield from value
        elif isinstance(value, dict) and keyword in _TABLES + _DEFINITIONS:
            yield from value.values()
        else:
            yield value


def too_large(most_nodes: int) -> SchemaError:
    return SchemaError(
        f"has or expands to more than {most_nodes} parts (limit schema_nodes). Simplify it."
    )


class _Reader:
    def __init__(self, root: Any, most_nodes: int, lenient: bool) -> None:
        self._root, self._most_nodes, self._lenient = root, most_nodes, lenient
        self._nodes = 0
        self._result = Document()
        self._bases: dict[int, str] = {}  # by the `id()` of a schema, as are the `_refs`
        self._refs: dict[int, str] = {}
        self._by_address: dict[str, Any] = {_BASE: root}
        self._unread: list[tuple[str, Any, str]] = []
        draft = root.get("$schema") if isinstance(root, dict) else None
        self._ref_stands_alone = bool(_OLD_DRAFT.search(str(draft)))

    def document(self) -> Document:
        self._index(self._root, _BASE)
        self._result.root = self._read(self._root, "#")
        while self._unread:
            ref, target, path = self._unread.pop()
            self._result.defs[ref] = self._read(target, path)
        return self._result

    def _index(self, schema: Any, base: str) -> None:
        """Note the addresses that `$id` and `$anchor` give to parts of the schema."""
        if not isinstance(schema, dict):
            return
        if isinstance(own := schema.get("$id", schema.get("id")), str):
            address = _join(base, own).removesuffix("#")
            self._by_address.setdefault(address, schema)
            base = address.partition("#")[0]
        for keyword in _ANCHORS:
            if isinstance(schema.get(keyword), str):
                self._by_address.setdefault(f"{base}#{schema[keyword]}", schema)
        self._bases[id(schema)] = base
        for child in children(schema, _ONE + _LISTS + _TABLES + _DEFINITIONS):
            self._index(child, base)

    def _read(self, schema: Any, path: str) -> Schema:
        self._count(1)
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise _invalid(path, "should be an object, true or false")
        result: dict[str, Any] = {}
        ref = next((schema[keyword] for keyword in _REFS if keyword in schema), None)
        schema_2020 = _modernised(schema)
        if self._lenient:
            schema_2020 = _forgiven(schema_2020, is_root=schema is self._root)
        for keyword, value in schema_2020.items():
            is_ignored = ref is not None and self._ref_stands_alone and keyword != "description"
            if keyword not in _DROPPED and not is_ignored:
                result[keyword] = self._read_keyword(keyword, value, f"{path}/{keyword}")
        if ref is not None:
            result |= self._read_ref(ref, self._bases.get(id(schema), _BASE), f"{path}/$ref")
        return result

    def _read_keyword(self, keyword: str, value: Any, path: str) -> Any:
        if (form := _FORM_OF.get(keyword)) and not form[1](value):
            raise _invalid(path, f"should be {form[0]}")
        if keyword in ("pattern", "patternProperties"):
            for pattern in [value] if keyword == "pattern" else value:
                _check_pattern(pattern, path)
        if keyword in _ONE:
            return self._read(value, path)
        if keyword in _LISTS:
            return [self._read(item, f"{path}/{number}") for number, item in enumerate(value)]
        if keyword in _TABLES:
            return {name: self._read(item, f"{path}/{name}") for name, item in value.items()}
        if keyword in ("enum", "required"):
            self._count(len(value))
        if keyword == "type":
            return _read_type(value, path)
        return int(value) if keyword in _COUNTS else value

    def _read_ref(self, ref: Any, base: str, path: str) -> dict[str, Any]:
        if not isinstance(ref, str):
            raise _invalid(path, "should be a string")
        if (target := self._resolve(_join(base, ref))) is None:
            if not self._lenient and "//json-schema.org/" not in ref:
                reason = f"{shorten(ref, 80)!r} is not in the schema, and boxes fetch no address"
                raise _invalid(path, f"{reason}. Put the definition in `$defs`")
            self._result.has_unknown_refs = True
            return {}
        if id(target) not in self._refs:
            name = re.sub(r"[^A-Za-z0-9]", "", ref.rpartition("/")[2])[:40] or "Root"
            self._refs[id(target)] = f"{DEFS}{name}-{len(self._refs)}"
            self._unread.append((self._refs[id(target)], target, ref))
        return {"$ref": self._refs[id(target)]}

    def _resolve(self, address: str) -> Any:
        resource, _, fragment = address.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._by_address.get(address)
        target = self._by_address.get(resource)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = dict(zip(map(str, range(len(target))), target, strict=True))
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        return target

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > self._most_nodes:
            raise too_large(self._most_nodes)


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would lose a base such as `urn:a`
        return base + reference
    try:
        return urljoin(urldefrag(base).url, reference)
    except ValueError:
        return reference


def _modernised(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace the forms of older drafts and of OpenAPI, and slips that have only one meaning."""
    new = {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    more_items = new.pop("additionalItems", None)
    if isinstance(new.get("items"), list):
        new["prefixItems"] = new.pop("items")
        new |= {} if more_items is None else {"items": more_items}
    if isinstance(dependencies := new.pop("dependencies", None), dict):
        for name, needed in dependencies.items():
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            if isinstance(new.get(keyword, {}), dict):
                new[keyword] = new.get(keyword, {}) | {name: needed}
    if str(new.get("type")).lower() in ("any", ""):
        del new["type"]
    if new.get("nullable") is True and isinstance(new.get("type"), str):
        new["type"] = [new["type"], "null"]
    if new.get("properties") == []:  # an empty object, as PHP and Lua write it
        new["properties"] = {}
    return _with_required_list(new)


def _with_required_list(schema: dict[str, Any]) -> dict[str, Any]:
    """Read draft 3's `required`, which is a flag on the property itself."""
    if isinstance(schema.get("required"), bool) or schema.get("required") == {}:
        del schema["required"]
    properties, listed = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list):
        flags = {name: p.get("required") for name, p in properties.items() if isinstance(p, dict)}
        if more := [name for name, flag in flags.items() if flag is True and name not in listed]:
            schema["required"] = [*listed, *more]
    return schema


def _forgiven(schema: dict[str, Any], *, is_root: bool) -> dict[str, Any]:
    """Mend a tool's types, and move what we cannot enforce to where the model still reads it."""
    unusable = []
    if "type" in schema:
        written = schema["type"]
        # Ollama's Python SDK writes a union as "integer, string".
        listed = written if isinstance(written, list) else re.split("[,|]", str(written))
        names = [_PYTHON_TYPES.get(n, n) for n in (str(name).strip().lower() for name in listed)]
        if names and all(name in TYPES for name in names):
            schema["type"] = names if isinstance(written, list) or len(names) > 1 else names[0]
        elif not is_root:
            unusable.append("type")
    if isinstance(schema.get("pattern"), str) and not patterns.can_run(schema["pattern"]):
        unusable.append("pattern")
    return with_note(schema, {keyword: schema.pop(keyword) for keyword in unusable})


def with_note(schema: dict[str, Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with these keywords in its description, for the model to read."""
    if not keywords:
        return schema
    note = f"Schema: {orjson.dumps(keywords).decode()}"
    return schema | {"description": f"{schema.get('description', '')} {note}".lstrip()}


def _read_type(value: Any, path: str) -> str | list[str]:
    names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
    if not names or not all(name in TYPES for name in names):
        raise _invalid(
            path, f"is {shorten(repr(value), 40)}, but should be one of {', '.join(TYPES)}"
        )
    return list(dict.fromkeys(names)) if isinstance(value, list) else names[0]


def _check_pattern(pattern: str, path: str) -> None:
    try:
        patterns.for_python(pattern)
    except ValueError as error:
        raise _invalid(path, f"is not a regular expression: {error}") from None


def _invalid(path: str, reason: str) -> SchemaError:
    return SchemaError(f"is invalid: `{shorten(path)}` {reason}.")


def _check_references(document: Document, most_nodes: int) -> None:
    """Refuse references that loop or multiply without descending into a property or an item.

    A validator or a grammar would follow those for ever.
    """
    widths: dict[str, int | None] = {}

    def width(schema: Schema) -> int:
        total = 1 + sum(map(width, children(schema, _IN_PLACE)))
        if isinstance(schema, dict) and "$ref" in schema:
            total += width_of(schema["$ref"])
        if total > most_nodes:
            raise too_large(most_nodes)
        return total

    def width_of(ref: str) -> int:
        if ref not in widths:
            widths[ref] = None
            widths[ref] = width(document.defs[ref])
        if (known := widths[ref]) is None:
            raise SchemaError(
                "refers to itself in a circle that describes no value. "
                "A `$ref` may lead back only from inside `properties` or `items`."
            )
        return known

    for ref in document.defs:
        width_of(ref)
