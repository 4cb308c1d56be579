"""Writes an answer as a response object, or as the events that build one."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenroom_gateway import http_errors
from tokenroom_gateway.dialects.encoding import GAP, named_event, new_id, template, to_json
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.dialects.logprobs import token_list
from tokenroom_gateway.dialects.responses.tools import ResponseTools
from tokenroom_gateway.dialects.tools import text_of
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import ContextExceededError, TokenroomError
from tokenroom_protocol.work.base import Delta, TokenLogprob, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_BY_STATUS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


@dataclass(frozen=True)
class _TextKind:
    """A kind of output item that holds streamed text: a message, or reasoning."""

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


class ResponseWriter(Writer[ChatResult]):
    errors_in_stream = (ContextExceededError,)  # Codex recognises an overflow only in this form

    def __init__(self, response: Json, tools: ResponseTools, save: Callable[[Json], bool]) -> None:
        """`save` stores the finished response, and returns whether there was room for it."""
        self._response = response
        self._tools = tools
        self._save = save
        self._sequence = itertools.count()
        self._output: list[Json] = response["output"]
        self._logprobs: list[Json] = []
        self._open_kind: _TextKind | None = None
        self._position: Json = {}
        self._texts: list[str] = []
        self._delta_event = b""

    def note_fallback(self, model: str) -> None:
        self._response["model"] = model

    def write_body(self, result: ChatResult) -> Json:
        self.write_delta(result.as_delta())
        self._finish(result)
        return self._response

    def write_start(self, model: str) -> bytes:
        self._response["model"] = model
        return self._event("created", response=self._response) + self.write_keepalive()

    def write_delta(self, delta: Delta) -> bytes:
        events = self._text(_REASONING, delta.reasoning) if delta.reasoning else b""
        if delta.logprobs:
            return events + self._scored_text(delta.content, delta.logprobs)
        return events + self._text(_MESSAGE, delta.content) if delta.content else events

    def write_keepalive(self) -> bytes:
        return self._event("in_progress", response=self._response)

    def write_end(self, result: ChatResult) -> bytes:
        events = self._finish(result)
        return events + self._event(self._response["status"], response=self._response)

    def write_error(self, error: TokenroomError) -> bytes:
        described = openai_error(error, "input")
        if not isinstance(error, ContextExceededError):
            described["code"] = _CODE_BY_STATUS.get(http_errors.status_of(error), "server_error")
        events = self._close("incomplete")
        self._end({"status": "failed", "error": described})
        return events + self._event("failed", response=self._response)

    def _finish(self, result: ChatResult) -> bytes:
        calls = [self._call_item(call) for call in result.tool_calls]
        reason = _INCOMPLETE.get(result.finish_reason or "")
        status = "incomplete" if reason else "completed"
        events = b"" if self._open_kind or calls else self._start(_MESSAGE)
        events += self._close(status) + b"".join(map(self._call_events, calls))
        ending = {
            "status": status,
            "model": result.model,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "usage": _usage(result.usage),
        }
        self._end(ending)
        return events

    def _end(self, fields: Json) -> None:
        """Store the response before the client hears of its end, and so can refer to it."""
        self._response |= fields
        self._response["store"] = self._response["store"] and self._save(self._response)

    def _scored_text(self, text: str, logprobs: Sequence[TokenLogprob]) -> bytes:
        events = b""
        if self._open_kind is not _MESSAGE:
            events = self._close("completed") + self._start(_MESSAGE)
        entries = token_list(logprobs)
        self._texts.append(text)
        self._logprobs += entries
        fields = {"delta": text, "logprobs": entries} | self._position
        return events + self._event("output_text.delta", **fields)

    def _text(self, kind: _TextKind, text: str) -> bytes:
        events = b"" if kind is self._open_kind else self._close("completed") + self._start(kind)
        self._texts.append(text)
        return events + self._delta_event % (b"%d" % next(self._sequence), to_json(text))

    def _start(self, kind: _TextKind) -> bytes:
        item = kind.item | {"id": new_id(kind.id_prefix), "status": "in_progress", "content": []}
        self._open_kind, self._texts, self._logprobs = kind, [], []
        index = len(self._output)
        self._position = {"item_id": item["id"], "output_index": index, "content_index": 0}
        fields = {"sequence_number": GAP, "delta": GAP} | self._position | kind.event_fields
        self._delta_event = template(named_event(f"response.{kind.part['type']}.delta", **fields))
        events = self._event("output_item.added", output_index=index, item=item)
        part = kind.part | {"text": ""}
        return events + self._event("content_part.added", part=part, **self._position)

    def _close(self, status: str) -> bytes:
        """Return the events that end the open text item, if there is one."""
        kind, self._open_kind = self._open_kind, None
        if kind is None:
            return b""
        text, position = "".join(self._texts), self._position
        scores = {"logprobs": self._logprobs} if kind is _MESSAGE else {}
        part = kind.part | {"text": text} | scores
        item = kind.item | {"id": position["item_id"], "status": status, "content": [part]}
        return (
            self._event(f"{part['type']}.done", text=text, **position, **scores)
            + self._event("content_part.done", part=part, **position)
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
        position = {"item_id": item["id"], "output_index": index}
        empty = item | {field: "", "status": "in_progress"}
        return (
            self._event("output_item.added", output_index=index, item=empty)
            + self._event(f"{name}.delta", delta=item[field], **position)
            + self._event(f"{name}.done", name=item["name"], **{field: item[field]}, **position)
            + self._done(item)
        )

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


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
