"""Writes an answer as a chat completion or its chunks."""

import time

from tokenroom_gateway.dialects.encoding import (
    GAP,
    event,
    finish_reason_of,
    new_id,
    template,
    to_json,
)
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.dialects.tools import ToolSet, text_of
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall


class CompletionWriter(Writer):
    def __init__(
        self, tools: ToolSet, *, include_usage: bool, include_reasoning: bool, legacy_calls: bool
    ) -> None:
        self._tools = tools
        self._include_usage = include_usage
        self._include_reasoning = include_reasoning
        self._legacy_calls = legacy_calls
        self._head: Json = {"id": new_id("chatcmpl-"), "created": int(time.time())}
        self._content_chunk = self._reasoning_chunk = b""

    def write_body(self, result: ChatResult) -> Json:
        message: Json = {"role": "assistant", "content": result.content}
        if result.tool_calls:
            message["content"] = result.content or None
            if self._legacy_calls:
                message["function_call"] = result.tool_calls[0].function.to_payload()
            else:
                message["tool_calls"] = [self._call(call) for call in result.tool_calls]
        if result.reasoning and self._include_reasoning:
            message["reasoning_content"] = result.reasoning
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason(result)}
        body = {"object": "chat.completion", "model": result.model, "choices": [choice]}
        return self._head | body | {"usage": _usage(result.usage)}

    def write_start(self, model: str) -> bytes:
        self._set_model(model)
        return self._chunk({"role": "assistant", "content": ""})

    def write_delta(self, delta: Delta) -> bytes:
        if delta.model and delta.model != self._head["model"]:
            self._set_model(delta.model)
        chunks = self._content_chunk % to_json(delta.content) if delta.content else b""
        if delta.reasoning and self._include_reasoning:
            return self._reasoning_chunk % to_json(delta.reasoning) + chunks
        return chunks

    def write_keepalive(self) -> bytes:
        return self._chunk({})

    def write_end(self, result: ChatResult) -> bytes:
        deltas: list[Json]
        if self._legacy_calls:
            deltas = [{"function_call": c.function.to_payload()} for c in result.tool_calls[:1]]
        else:
            deltas = [
                {"tool_calls": [self._call(call) | {"index": index}]}
                for index, call in enumerate(result.tool_calls)
            ]
        events = [*map(self._chunk, deltas), self._chunk({}, self._finish_reason(result))]
        if self._include_usage:
            events.append(event(self._head | {"choices": [], "usage": _usage(result.usage)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def write_error(self, error: TokenroomError) -> bytes:
        return event({"error": openai_error(error)})

    def _set_model(self, model: str) -> None:
        self._head |= {"object": "chat.completion.chunk", "model": model}
        self._content_chunk = template(self._chunk({"content": GAP}))
        self._reasoning_chunk = template(self._chunk({"reasoning_content": GAP}))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return event(self._head | {"choices": [choice]})

    def _call(self, call: ToolCall) -> Json:
        if not self._tools.called_tool(call).takes_text:
            return call.to_payload()
        custom = {"name": call.function.name, "input": text_of(call)}
        return {"id": call.id, "type": "custom", "custom": custom}

    def _finish_reason(self, result: ChatResult) -> str:
        reason = finish_reason_of(result)
        return "function_call" if self._legacy_calls and reason == "tool_calls" else reason


def _usage(usage: Usage) -> Json:
    counts = usage.to_payload()
    if (cached := counts.pop("cached_tokens", None)) is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    if (reasoning := counts.pop("reasoning_tokens", None)) is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return counts
