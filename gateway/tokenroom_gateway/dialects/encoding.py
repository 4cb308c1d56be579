"""What the dialects' answers have in common."""

import secrets

import orjson
from starlette.responses import Response

from tokenroom_gateway import http_errors
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol import json_text
from tokenroom_protocol.errors import (
    BadRequestError,
    ContextExceededError,
    ModelError,
    TokenroomError,
)
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import ChatResult, ToolCall

EVENT_STREAM = "text/event-stream; charset=utf-8"
HOLE = orjson.Fragment(b"\0")
"""Marks where `template` leaves room. No JSON text has this byte, so no value can imitate it."""

_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
_ARGUMENTS_DEPTH = 200  # orjson writes no deeper than 254


def json_response(body: object, status: int = 200, headers: Json | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def refusal_response(body: Json, error: TokenroomError) -> Response:
    return json_response(body, http_errors.status_of(error), http_errors.headers_of(error))


def one_line(value: object) -> bytes:
    """JSON that stays one line for clients that cut lines with a general splitter."""
    text = orjson.dumps(value)
    if not text.isascii():
        for raw, escaped in _LINE_BREAKS:
            text = text.replace(raw, escaped)
    return text


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % one_line(data)


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def template(rendered: bytes) -> bytes:
    """A format with `%b` for each HOLE, so that a token costs no more than its own JSON."""
    return rendered.replace(b"%", b"%%").replace(b"\0", b"%b")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finish_reason_of(result: ChatResult) -> str:
    return result.finish_reason or ("tool_calls" if result.tool_calls else "stop")


def arguments_of(call: ToolCall) -> Json:
    """Our boxes have checked them; one that knows only the base protocol has not."""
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


def overflow_message(error: ContextExceededError) -> str:
    # Coding agents shorten their history only when they see exactly this wording.
    return (
        f"This model's maximum context length is {error.ctx} tokens. However, your messages "
        f"resulted in {error.prompt_tokens} tokens. Please reduce the length of the messages."
    )
