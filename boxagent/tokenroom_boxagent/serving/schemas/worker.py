"""The process that reads, rewrites and checks schemas. Each job and each reply is a line of JSON.

Matching a regular expression can take for ever, and Python cannot interrupt a thread that does so.
The system ends this process when a job has used up its CPU time.
It also ends when the box's pipe closes.
"""

import contextlib
import resource
import signal
import sys
import warnings
from typing import Any

import orjson

from tokenroom_boxagent.serving.schemas import grammar, reader
from tokenroom_boxagent.serving.schemas.reader import Schema, SchemaError
from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError

CPU_S = 3
_MEMORY_BYTES = 1 << 30
_MOST_DEPTH = 200  # with the request around it, orjson can still write that
# Some engines and templates do not enforce these keywords, so we check calls that have them.
_VALUE_RULES = frozenset(
    {"pattern", "multipleOf", "uniqueItems", "contains", "not", "if", "allOf", "oneOf"}
    | {"patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "prefixItems"}
    | {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")}
)


def rewrite(schema: Any, most_nodes: int, *, is_tool: bool, narrow: bool) -> dict[str, Any]:
    document = reader.read(schema, most_nodes, lenient=is_tool)
    written = grammar.rewrite(document, most_nodes, is_tool=is_tool, narrow=narrow)
    try:
        json_text.check_depth(written, orjson.dumps(written), _MOST_DEPTH)
    except (BadRequestError, orjson.JSONEncodeError):
        raise RecursionError from None
    is_same = isinstance(schema, dict) and schema == written | {
        keyword: schema[keyword] for keyword in ("$schema",) if keyword in schema
    }
    return {
        "for_grammar": None if is_same and _is_written_alike(schema, written) else written,
        "has_unknown_refs": document.has_unknown_refs,
        "has_value_rules": any(map(_has_value_rules, (document.root, *document.defs.values()))),
    }


def check(schema: Any, text: str, most_nodes: int, *, is_tool: bool) -> dict[str, Any]:
    from tokenroom_boxagent.serving.schemas import validation  # jsonschema is slow to import

    return {"fault": validation.first_fault(reader.read(schema, most_nodes, lenient=is_tool), text)}


def _is_written_alike(schema: dict[str, Any], written: dict[str, Any]) -> bool:
    """Compare as JSON text: 5.0 equals 5 in Python, but llama.cpp reads them differently."""
    original = {keyword: schema[keyword] for keyword in written}
    in_order = orjson.OPT_SORT_KEYS
    return orjson.dumps(original, option=in_order) == orjson.dumps(written, option=in_order)


def _has_value_rules(schema: Schema) -> bool:
    if isinstance(schema, bool):
        return False
    has_own = not _VALUE_RULES.isdisjoint(schema) or schema.get("enum") == []
    return has_own or any(map(_has_value_rules, reader.children(schema)))


def _do(task: dict[str, Any]) -> dict[str, Any]:
    try:
        return check(**task) if "text" in task else rewrite(**task)
    except SchemaError as error:
        return {"error": str(error)}
    except (RecursionError, MemoryError):
        return {"error": "is nested too deeply, with its references followed. Simplify it."}


def main() -> None:
    warnings.simplefilter("ignore")  # `re` remarks on odd patterns
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, or ours is lower
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_S)
        replies = [_do(task) for task in orjson.loads(line)]
        sys.stdout.buffer.write(orjson.dumps(replies) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
