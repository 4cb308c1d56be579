"""Words an answer as a response object, or as the events that build one."""

import itertools
import time
from dataclasses import dataclass

from starlette.responses import Response

from tokenroom_gateway import http_errors
from tokenroom_gateway.dialects.encoding import (
    EVENT_STREAM,
    HOLE,
    json_response,
    named_event,
    new_id,
    one_line,
    template,
)
from tokenroom_gateway.dialects.openai.errors import error_object, error_response
from tokenroom_gateway.dialects.responses.tools import Offer
from tokenroom_gateway.dialects.tools import text_of
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.errors import ContextExceededError, TokenroomError
from tokenroom_protocol.work.base import Delta, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "reasoning"),
    *("temperature", "text", "top_p"),
)
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_BY_STATUS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


@dataclass(frozen=True)
class _TextKind:
    """How the two kinds of item that hold streamed text differ."""

    id_prefix: str
    item: Json
    part: Json
    event_fields: Json


_MESSAGE = _TextKind(
    "msg_",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)
_REASONING = _TextKind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})


class ResponseWriter:
    stream_type = EVENT_STREAM

    def __init__(self, body: JsonField, offer: Offer) -> None:
        self._tools = offer.tools
        self._streams = body["stream"].flag()
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._response: Json = {name: body[name].value for name in _ECHOED} | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": body["model"].text(""),
            "output": self._output,
            "tools": offer.served,
            "tool_choice": body["tool_choice"].value or "auto",
            "parallel_tool_calls": body["parallel_tool_calls"].flag(True),
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._open: _TextKind | None = None
        self._place: Json = {}
        self._texts: list[str] = []
        self._delta_event = b""

    def whole(self, result: ChatResult) -> Response:
        self.piece(Delta(result.content, result.reasoning or ""))
        self._finish(result)
        return json_response(self._response)

    def refusal(self, error: TokenroomError) -> Response:
        if not (self._streams and isinstance(error, ContextExceededError)):
            return error_response(error, "input")
        # Codex recognises an overflow only in this form.
        events = self.opening(self._response["model"]) + self.failure(error)
        return Response(events, media_type=EVENT_STREAM)

    def opening(self, model: str) -> bytes:
        self._response["model"] = model
        return self._event("created", response=self._response) + self.nothing()

    def piece(self, delta: Delta) -> bytes:
        events = self._text(_REASONING, delta.reasoning) if delta.reasoning else b""
        return events + self._text(_MESSAGE, delta.content) if delta.content else events

    def nothing(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def closing(self, result: ChatResult) -> bytes:
        events = self._finish(result)
        return events + self._event(self._response["status"], response=self._response)

    def failure(self, error: TokenroomError) -> bytes:
        described = error_object(error, "input")
        if not isinstance(error, ContextExceededError):
            described["code"] = _CODE_BY_STATUS.get(http_errors.status_of(error), "server_error")
        self._response |= {"status": "failed", "error": described}
        return self._close("incomplete") + self._event("failed", response=self._response)

    def _finish(self, result: ChatResult) -> bytes:
        calls = [self._call_item(call) for call in result.tool_calls]
        reason = _INCOMPLETE.get(result.finish_reason or "")
        status = "incomplete" if reason else "completed"
        events = b"" if self._open or calls else self._start(_MESSAGE)
        events += self._close(status) + b"".join(map(self._call_events, calls))
        self._response |= {
            "status": status,
            "model": result.model,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "usage": _usage(result.usage),
        }
        return events

    def _text(self, kind: _TextKind, text: str) -> bytes:
        events = b"" if kind is self._open else self._close("completed") + self._start(kind)
        self._texts.append(text)
        return events + self._delta_event % (b"%d" % next(self._numbers), one_line(text))

    def _start(self, kind: _TextKind) -> bytes:
        item = kind.item | {"id": new_id(kind.id_prefix), "status": "in_progress", "content": []}
        self._open, self._texts = kind, []
        self._place = {"item_id": item["id"], "output_index": len(self._output), "content_index": 0}
        fields = {"sequence_number": HOLE, "delta": HOLE} | self._place | kind.event_fields
        self._delta_event = template(named_event(f"response.{kind.part['type']}.delta", **fields))
        events = self._event("output_item.added", output_index=len(self._output), item=item)
        part = kind.part | {"text": ""}
        return events + self._event("content_part.added", part=part, **self._place)

    def _close(self, status: str) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        text, place = "".join(self._texts), self._place
        part = kind.part | {"text": text}
        item = kind.item | {"id": place["item_id"], "status": status, "content": [part]}
        return (
            self._event(f"{part['type']}.done", text=text, **place, **kind.event_fields)
            + self._event("content_part.done", part=part, **place)
            + self._done(item)
        )

    def _call_item(self, call: ToolCall) -> Json:
        origin = self._tools.called_tool(call)
        item = {"call_id": call.id or new_id("call_"), "name": origin.name, "status": "completed"}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.takes_text:
            return item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": text_of(call)}
        arguments = call.function.arguments
        return item | {"type": "function_call", "id": new_id("fc_"), "arguments": arguments}

    def _call_events(self, item: Json) -> bytes:
        field = "input" if "input" in item else "arguments"
        name, index = f"{item['type']}_{field}", len(self._output)
        place = {"item_id": item["id"], "output_index": index}
        empty = item | {field: "", "status": "in_progress"}
        return (
            self._event("output_item.added", output_index=index, item=empty)
            + self._event(f"{name}.delta", delta=item[field], **place)
            + self._event(f"{name}.done", name=item["name"], **{field: item[field]}, **place)
            + self._done(item)
        )

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.total_tokens,
    }
