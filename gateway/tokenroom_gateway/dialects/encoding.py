"""Encodes the parts that all dialects' answers have: lines, events, ids and tool arguments."""

import secrets
import time

import orjson

from tokenroom_gateway.json_fields import Json
from tokenroom_protocol import json_text
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import ChatResult, ToolCall

GAP = orjson.Fragment(b"\0")
"""Marks where `template` leaves room. No JSON text has this byte, so no value can imitate it."""

_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_ARGUMENTS_DEPTH = 200  # orjson writes no deeper than 254


def to_json(value: object) -> bytes:
    """Return JSON that stays one line, even for clients that split on Unicode's line breaks."""
    text = orjson.dumps(value)
    if not text.isascii():
        for raw, escaped in _LINE_BREAKS:
            text = text.replace(raw, escaped)
    return text


def json_line(value: object) -> bytes:
    return to_json(value) + b"\n"


def event(data: Json) -> bytes:
    """Return a server-sent event."""
    return b"data: %b\n\n" % to_json(data)


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def template(encoded: bytes) -> bytes:
    """Return a format with `%b` for each GAP, so that a token costs no more than its own JSON."""
    return encoded.replace(b"%", b"%%").replace(b"\0", b"%b")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def modified_at(model: ModelInfo) -> str:
    """Return when a model's files were written. If its box does not say, it counts as now."""
    now = time.time()
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(model.modified or now, now)))


def finish_reason_of(result: ChatResult) -> str:
    """Return one of OpenAI's reasons, also where an engine gave none or one of its own."""
    if result.finish_reason in ("stop", "length", "tool_calls", "content_filter"):
        return result.finish_reason
    return "tool_calls" if result.tool_calls else "stop"


def arguments_of(call: ToolCall) -> Json:
    """Parse a call's arguments. Our boxes have checked them, but another program's box has not."""
    data = call.function.arguments.encode() or b"{}"
    try:
        arguments = json_text.parse(data)
        json_text.check_depth(arguments, data, _ARGUMENTS_DEPTH)
    except (ValueError, BadRequestError):
        arguments = None
    if not isinstance(arguments, dict):
        name = shorten(call.function.name, 80)
        raise ModelError(f"The model called {name!r} with arguments that are not a JSON object.")
    return arguments
