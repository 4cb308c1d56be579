"""Checks a JSON text against a schema, with `jsonschema`."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from tokenroom_boxagent.serving.schemas import patterns
from tokenroom_boxagent.serving.schemas.reader import DEFS, Document, Schema, SchemaError, children
from tokenroom_protocol.text import shorten


def first_fault(document: Document, text: str) -> str | None:
    """Return how the text breaks the schema, or None if it does not. It changes the document."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return "it is not JSON"
    originals: dict[str, str] = {}
    for schema in (document.root, *document.defs.values()):
        _translate_patterns(schema, originals)
    defs = {ref.removeprefix(DEFS): schema for ref, schema in document.defs.items()}
    # With an empty registry, jsonschema fetches nothing.
    validator = _Validator({"allOf": [document.root], "$defs": defs}, registry=Registry())
    if (error := best_match(validator.iter_errors(value))) is None:
        return None
    reason = error.message
    if error.validator == "pattern":
        reason = f"{error.instance!r} does not match {originals[str(error.validator_value)]!r}"
    if len(reason) > 300:  # it starts with the value, and ends with the rule
        reason = f"{reason[:100]}...{reason[-150:]}"
    return f"at `{shorten(error.json_path)}`, {reason} (`{error.validator or 'false'}`)"


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _translate_patterns(schema: Schema, originals: dict[str, str]) -> None:
    def translated(pattern: str) -> str:
        if (for_python := patterns.for_python(pattern)) is None:
            raise SchemaError(
                f"has the pattern {shorten(pattern, 80)!r}, which the box cannot check. "
                "Use only lookbehinds of a fixed width, and flags only at the start."
            )
        originals[for_python] = pattern
        return for_python

    if isinstance(schema, dict) and "pattern" in schema:
        schema["pattern"] = translated(schema["pattern"])
    if isinstance(schema, dict) and (table := schema.get("patternProperties")):
        schema["patternProperties"] = {translated(pattern): s for pattern, s in table.items()}
    for child in children(schema):
        _translate_patterns(child, originals)


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """Divide the numbers as they were written: in binary, 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"multipleOf": _multiple_of}
)
