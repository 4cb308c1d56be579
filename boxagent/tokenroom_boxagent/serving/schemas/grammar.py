"""Rewrites a schema into the part of JSON Schema that llama.cpp can make a grammar of.

What has to go is put into the `description`, so the model still reads it in a tool's schema.
"""

import hashlib
import re
from typing import Any

import orjson

from tokenroom_boxagent.serving.schemas import ambiguity, definitions, numbers, patterns
from tokenroom_boxagent.serving.schemas.intersection import NoValueError, both, types_of
from tokenroom_boxagent.serving.schemas.patterns import MOST_REPEATS
from tokenroom_boxagent.serving.schemas.reader import (
    DEFS,
    UNIONS,
    Document,
    Schema,
    SchemaError,
    children,
    too_large,
    with_note,
)

Node = dict[str, Any]

_ANY_VALUE = "Any JSON value"  # older builds take an empty schema for an object
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "$comment")
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_REWRITTEN = ("properties", "additionalProperties", "items", "prefixItems")
_JSON_TYPES = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
}
_PLAIN_NAME = re.compile(r"[\w .$@:/-]+", re.ASCII)
_MOST_TUPLE_PADDING = 100
# In one grammar. The work for an object grows with the square of its optional properties.
_MOST_RULES = 100_000


def rewrite(document: Document, most_nodes: int, *, is_tool: bool, narrow: bool) -> Node:
    """Return the schema for the engine. Only the original says whether an answer is right.

    With `narrow`, a number whose bounds the grammar would ignore becomes a choice within them.
    """
    try:
        return _Writer(document, most_nodes, is_tool=is_tool, narrow=narrow).whole()
    except NoValueError:
        if is_tool:  # such as a choice among nothing; the other tools must stay usable
            return _noted({"type": "object"}, {"allOf": [document.root]})
        raise SchemaError("allows no value at all. Remove what contradicts itself.") from None


class _Writer:
    def __init__(self, document: Document, most_nodes: int, *, is_tool: bool, narrow: bool) -> None:
        self._document, self._most_nodes = document, most_nodes
        self._is_tool, self._narrow = is_tool, narrow
        self._kept = definitions.to_keep(document, most_nodes)
        self._nodes, self._rules_left = 0, _MOST_RULES
        self._expanding: list[str] = []
        self._wanted: dict[str, str] = {}  # each reference that was written, by the original one
        # llama.cpp puts the definitions of all tools into one table.
        self._suffix = hashlib.sha256(orjson.dumps(document.defs)).hexdigest()[:6]

    def whole(self) -> Node:
        root = self._flat(self._document.root, expand=True)
        self._expanding.clear()
        if self._is_tool and isinstance(root, dict) and "properties" in root:
            # Templates that write each argument in a tag read only `properties`.
            written = self._write(_without(root, UNIONS))
            if not root.keys().isdisjoint(UNIONS):
                written |= _only(self._write(root), UNIONS)
        else:
            written = self._write({"type": "object"} if self._is_tool and root is True else root)
        defs: dict[str, Node] = {}
        while unwritten := [ref for ref, new in self._wanted.items() if new not in defs]:
            for ref in unwritten:
                definition = self._write_if_possible(self._document.defs[ref])
                defs[self._wanted[ref]] = definition or self._write({})
        if not definitions.can_end(written, defs):
            raise SchemaError(
                "refers to itself without an end, so no answer can fit it. "
                "Make the property that leads back optional, or let it be null."
            )
        # Each level is a copy, and the model has to read those of a tool.
        defs = ambiguity.bounded(written, defs, most_levels=2 if self._is_tool else 8)
        for schema in (written, *defs.values()) if self._is_tool else ():
            _move_tuples_to_items(schema)
        table = {ref.removeprefix(DEFS): schema for ref, schema in defs.items()}
        return written | {"$defs": table} if table else written

    def _write_if_possible(self, schema: Schema) -> Node | None:
        """Return the rewritten schema, or None if no value fits it."""
        try:
            return self._write(schema)
        except NoValueError:
            return None

    def _write(self, schema: Schema) -> Node:
        depth = len(self._expanding)
        try:
            if (flat := self._flat(schema)) is False:
                raise NoValueError
            return self._write_flat({} if flat is True else dict(flat))
        finally:
            del self._expanding[depth:]

    def _flat(self, schema: Schema, *, expand: bool = False) -> Schema:
        """Merge `$ref` and `allOf` into the schema. A kept reference stays if it stands alone."""
        self._nodes += 1
        if self._nodes > 4 * self._most_nodes:  # unions multiply when they are merged
            raise too_large(self._most_nodes)
        if isinstance(schema, bool) or schema.keys().isdisjoint(("$ref", "allOf")):
            return schema
        flat: Schema = _without(schema, ("$ref", "allOf"))
        parts, ref = list(schema.get("allOf", ())), schema.get("$ref")
        expand |= len(parts) + bool(ref) + _constrains(flat) > 1
        if ref in self._kept and (not expand or ref in self._expanding):
            return _only(schema, (*_ANNOTATIONS, "$ref"))
        if ref is not None:
            self._expanding.append(ref)
            parts.append(self._document.defs[ref])
        for part in parts:
            flat = both(flat, self._flat(part, expand=expand))
        return flat

    def _write_flat(self, node: Node) -> Node:
        if ref := node.get("$ref"):
            new = self._wanted.setdefault(ref, f"{ref}-{self._suffix}")
            return _only(node, ("description",)) | {"$ref": new}
        moved = _take_unsafe_keywords(node)
        if union := next((keyword for keyword in UNIONS if keyword in node), None):
            return _noted(self._write_union(node, union), moved)
        if "const" in node or "enum" in node:
            return _noted(_write_choice(node), moved)
        types = types_of(node) or [t for t, ks in _KEYWORDS_BY_TYPE.items() if _only(node, ks)][:1]
        if types and "type" not in node:
            node["type"] = types[0]
        for name, keywords in _KEYWORDS_BY_TYPE.items():  # older builds go by these, not the type
            if name not in types and name != "number":
                node = _without(node, keywords)
        writers = {
            "object": self._write_object,
            "array": self._write_array,
            "string": self._write_string,
            "integer": numbers.write_integer,
        }
        try:
            for name in types:
                moved |= writers[name](node) if name in writers else {}
            is_number = types in (["number"], ["integer"])
            if is_number and (
                values := numbers.choices(node | {"type": name}, narrow=self._narrow)
            ):
                node["enum"] = values
        except NoValueError:
            if len(types) == 1:
                raise
            return self._write_flat(_only(node, _ANNOTATIONS) | {"type": _others(types, name)})
        return _noted(node, moved) or {"description": _ANY_VALUE}

    def _write_union(self, node: Node, keyword: str) -> Node:
        """llama.cpp reads nothing beside a union, so each branch gets the rest of the schema."""
        rest, branches = _without(node, (keyword, *_ANNOTATIONS)), node[keyword]
        if _constrains(rest):
            branches = [{"allOf": [rest, branch]} for branch in branches]
        written = {
            orjson.dumps(branch): branch
            for branch in map(self._write_if_possible, branches)
            if branch
        }
        if not written:
            raise NoValueError
        return _only(node, (keyword, *_ANNOTATIONS)) | {keyword: list(written.values())}

    def _write_object(self, node: Node) -> Node:
        """Rewrite the node in place, and return the keywords that it lost, as all writers do."""
        properties, required = dict(node.get("properties", {})), set(node.get("required", ()))
        others = list(node.get("patternProperties", {}).values())
        if node.get("additionalProperties", False) is not False:
            others.append(node["additionalProperties"])
        extra: Schema = others[0] if len(others) == 1 else {"anyOf": others} if others else False
        if (names := _listed_names(node)) and extra is not False:
            properties = dict.fromkeys(names, extra) | properties
            node["additionalProperties"] = extra = False
        for name in node.get("required", ()):  # llama.cpp writes only those that are described
            properties.setdefault(name, extra or True)
        optional = len(properties) - len(required)
        unwritable = {"$ref"} & properties.keys()  # older builds take it for a reference
        if not self._reserve_rules(optional * optional // 2):
            unwritable |= properties.keys() - required
        moved = {name: properties.pop(name) for name in list(properties) if name in unwritable}
        written = {name: self._write_if_possible(schema) for name, schema in properties.items()}
        if any(schema is None and name in required for name, schema in written.items()):
            raise NoValueError
        if "properties" in node or written:
            node["properties"] = {name: schema for name, schema in written.items() if schema}
        if "$ref" in required:
            node["required"] = _others(node["required"], "$ref")
        extra = bool(moved) or extra
        # The rule for other names is made of these names' characters, without escaping them.
        if extra is not False and not all(map(_PLAIN_NAME.fullmatch, written)):
            node["additionalProperties"] = False
        elif extra is not False:
            node["additionalProperties"] = (
                extra is True or not extra or self._write_if_possible(extra) or False
            )
        return {"properties": moved} if moved else {}

    def _write_array(self, node: Node) -> Node:
        least, most = node.get("minItems", 0), node.get("maxItems")
        if most is not None and least > most:
            raise NoValueError
        prefix, items = node.pop("prefixItems", [])[:most], node.get("items", True)
        moved: Node = {}
        if False in prefix:  # the list must end before that item
            prefix, items = prefix[: prefix.index(False)], False
        if prefix:  # llama.cpp writes a tuple of exactly one length, or a list of one kind
            is_open = isinstance(items, dict) and most != least and most != len(prefix)
            if not is_open and least <= len(prefix) + _MOST_TUPLE_PADDING:
                node.pop("items", None)
                padding = [items] * (least - len(prefix))
                node["prefixItems"] = [self._write(item) for item in [*prefix, *padding]]
                return {}
            moved, items = {"prefixItems": prefix}, {"anyOf": [*prefix, items]}
        # Where a tool's array has no `items`, gpt-oss's template finds a method of that name.
        has_list_rules = not node.keys().isdisjoint(("items", "minItems", "maxItems"))
        if items is not True or has_list_rules or self._is_tool:
            node["items"] = written = self._write_if_possible(items)
            if written is None and least:
                raise NoValueError
            if written is None:
                node |= {"items": self._write({}), "maxItems": 0}
            elif node.get("uniqueItems") and (count := len(written.get("enum", ()))):
                if least > count:
                    raise NoValueError
                node["maxItems"] = count if most is None else min(most, count)
        return moved | self._loosen_counts(node, "minItems", "maxItems")

    def _write_string(self, node: Node) -> Node:
        least, most = node.get("minLength", 0), node.get("maxLength")
        if most is not None and least > most:
            raise NoValueError
        moved = self._loosen_counts(node, "minLength", "maxLength")
        if (pattern := node.get("pattern")) is not None:
            shorten = patterns.fewer_chars if self._narrow else patterns.more_chars
            written = patterns.for_grammar(pattern, least, most, shorten if self._is_tool else None)
            counts = re.findall(r"(\d+),?\}", written or "")
            if written is None or not self._reserve_rules(len(written) + sum(map(int, counts))):
                del node["pattern"]
            else:
                node["pattern"] = written
            if node.get("pattern") != pattern:
                moved["pattern"] = pattern
        return moved

    def _loosen_counts(self, node: Node, lower: str, upper: str) -> Node:
        moved: Node = {}
        if upper in node and (node[upper] > MOST_REPEATS or not self._reserve_rules(node[upper])):
            moved[upper] = node.pop(upper)
        if lower in node and (node[lower] > MOST_REPEATS or not self._reserve_rules(node[lower])):
            moved[lower] = node[lower]
            node[lower] = (
                MOST_REPEATS
                if self._reserve_rules(MOST_REPEATS) and node[lower] > MOST_REPEATS
                else 0
            )
        return moved

    def _reserve_rules(self, rules: int) -> bool:
        """Return whether the grammar has room for so many more rules, and count them if so."""
        if rules > self._rules_left:
            return False
        self._rules_left -= rules
        return True


def _move_tuples_to_items(schema: Schema) -> None:
    """Write tuples in the form of draft 7, in place, so that every array has `items`."""
    for child in children(schema, _REWRITTEN + UNIONS):
        _move_tuples_to_items(child)
    if isinstance(schema, dict) and "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")


def _listed_names(node: Node) -> list[str]:
    """Return the names that `propertyNames` allows, if it lists them."""
    rule = node.get("propertyNames")
    if not isinstance(rule, dict):
        return []
    names = [rule["const"]] if "const" in rule else rule.get("enum", ())
    return [name for name in names if isinstance(name, str)]


def _write_choice(node: Node) -> Node:
    types = set(types_of(node))
    excluded = node["not"] if isinstance(node.get("not"), dict) else {}
    banned = [excluded["const"]] if excluded.keys() == {"const"} else []
    banned += excluded["enum"] if excluded.keys() == {"enum"} else []
    values = [
        value
        for value in ([node["const"]] if "const" in node else node["enum"])
        if (not types or types & _JSON_TYPES[type(value)]) and value not in banned
    ]
    if not values:
        raise NoValueError
    node = _only(node, ("type", "const", "enum", *_ANNOTATIONS))
    if node.get("type") in ("object", "array"):
        del node["type"]
    return node if "const" in node else node | {"enum": values}


def _take_unsafe_keywords(node: Node) -> Node:
    """Remove and return the keywords whose values would make an engine or a template fail."""
    unsafe = [
        keyword
        for keyword, value in node.items()
        if keyword not in _REWRITTEN + UNIONS
        and keyword not in ("patternProperties", "required")
        and isinstance(value, dict | list)
        and b'"$ref":' in orjson.dumps(value)
    ]
    # Templates join these to strings.
    unsafe += [k for k in ("description", "title") if not isinstance(node.get(k, ""), str)]
    if not isinstance(node.get("default", ""), str) and _only(node, ("enum", "oneOf")):
        unsafe.append("default")
    return {keyword: node.pop(keyword) for keyword in dict.fromkeys(unsafe)}


def _noted(node: Node, moved: Node) -> Node:
    if b'"$ref":' in orjson.dumps(node.get("patternProperties")):
        moved = moved | {"patternProperties": node.pop("patternProperties")}
    return with_note(node, moved)


def _constrains(schema: Schema) -> bool:
    return isinstance(schema, dict) and bool(_without(schema, (*_ANNOTATIONS, "discriminator")))


def _others(names: list[str], name: str) -> list[str]:
    return [other for other in names if other != name]


def _only(node: Node, keywords: tuple[str, ...]) -> Node:
    return {keyword: value for keyword, value in node.items() if keyword in keywords}


def _without(node: Node, keywords: tuple[str, ...]) -> Node:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}
