"""Bounds the tools and messages of a request, before any role spends time on each of them.

A frame has room for half a million tiny messages. Validating those would stop a role for a minute.
"""

from collections.abc import Mapping
from typing import Any

from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits

# The fields that hold a request's lists, on the wire and in every HTTP dialect.
_TOOLS = frozenset({"tools", "functions"})
_ITEMS = frozenset(
    {"messages", "system", "content", "tool_calls", "images", "output", "summary", "edits"}
    | {"stop", "stop_sequences", "include", "documents", "texts", "rank_fields"}
)
_OBJECTS = frozenset(
    {"count", "source", "options", "context_management", "tool_choice", "allowed_tools"}
)
_FIELDS = _TOOLS | _ITEMS | _OBJECTS


def check_item_counts(request: Mapping[str, Any], limits: Limits) -> None:
    """Raise BadRequestError if an unvalidated request has too many tools, or too many items."""
    tools = items = 0
    unread: list[tuple[str, object]] = [field for field in request.items() if field[0] in _FIELDS]
    for field in ("input", "prompt"):  # further down, these names may be a tool's arguments
        match request.get(field):
            case [dict() | list() | str(), *_] as several:  # a list of numbers is one prompt
                unread.append((field, several))
    for field, value in unread:
        lists = [(field, value)]
        for name, entries in lists:  # which grows meanwhile
            if isinstance(entries, dict) and name in _OBJECTS:
                entries = [entries]
            elif not isinstance(entries, list):
                continue
            elif name in _TOOLS and field != "tool_choice":
                tools += len(entries)
            else:
                items += len(entries)
            if tools > limits.request_tools:
                raise _too_many(field, "tools", "request_tools", limits.request_tools)
            if items > limits.request_items:
                things = "messages, content parts, tool calls and stop strings"
                raise _too_many(field, things, "request_items", limits.request_items)
            lists += [
                (key, entry[key])
                for entry in entries
                if isinstance(entry, dict)
                for key in entry
                if key in _FIELDS and not isinstance(entry[key], str)
            ]


def _too_many(field: str, things: str, limit: str, value: int) -> BadRequestError:
    message = f"The request has too many {things} (limit {limit}: {value}). Send fewer."
    return BadRequestError(message, {"param": field})
