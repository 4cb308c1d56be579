"""Writes an answer as a message, or as the events that build one."""

from tokenroom_gateway.dialects.anthropic.request import only_fills_cache
from tokenroom_gateway.dialects.anthropic.signature import signature_for
from tokenroom_gateway.dialects.encoding import (
    GAP,
    arguments_of,
    finish_reason_of,
    named_event,
    new_id,
    template,
    to_json,
)
from tokenroom_gateway.dialects.errors import anthropic_error
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_EMPTY_BLOCKS = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


class MessageWriter(Writer[ChatResult]):
    keepalive_before_start = named_event("ping")  # only `message_start` names the model

    def __init__(self, body: JsonField) -> None:
        self._hide_thinking = body["thinking"]["display"].text("summarized") != "summarized"
        self._wants_no_answer = only_fills_cache(body)
        self._hidden: list[str] = []
        self._index = -1
        self._open_kind: str | None = None
        self._delta_event = b""

    def write_body(self, result: ChatResult) -> Json:
        if self._wants_no_answer:
            result = _without_answer(result)
            return _empty_message(result.model) | {"usage": _usage(result.usage)} | _stop(result)
        blocks: list[Json] = []
        if thinking := result.reasoning:
            shown, hidden = ("", thinking) if self._hide_thinking else (thinking, "")
            blocks.append(
                {"type": "thinking", "thinking": shown, "signature": signature_for(hidden)}
            )
        if result.content or not (blocks or result.tool_calls):
            blocks.append({"type": "text", "text": result.content})
        blocks += map(_tool_use, result.tool_calls)
        fields = {"content": blocks, "usage": _usage(result.usage)} | _stop(result)
        return _empty_message(result.model) | fields

    def write_start(self, model: str) -> bytes:
        return named_event("message_start", message=_empty_message(model)) + self.write_keepalive()

    def write_delta(self, delta: Delta) -> bytes:
        if self._wants_no_answer:
            return b""
        events = self._text("thinking", delta.reasoning) if delta.reasoning else b""
        return events + self._text("text", delta.content) if delta.content else events

    def write_keepalive(self) -> bytes:
        return named_event("ping")

    def write_end(self, result: ChatResult) -> bytes:
        if self._wants_no_answer:
            result = _without_answer(result)
        calls = [_tool_use(call) for call in result.tool_calls]
        events = [] if self._open_kind or calls else [self._start(_EMPTY_BLOCKS["text"])]
        for call in calls:
            arguments = to_json(call["input"]).decode()
            events += [
                self._start(call | {"input": {}}),
                self._delta(type="input_json_delta", partial_json=arguments),
            ]
        ending = named_event("message_delta", delta=_stop(result), usage=_usage(result.usage))
        return b"".join([*events, self._close(), ending, named_event("message_stop")])

    def write_error(self, error: TokenroomError) -> bytes:
        return named_event("error", error=anthropic_error(error))

    def _text(self, kind: str, text: str) -> bytes:
        events = b""
        if kind != self._open_kind:
            events = self._start(_EMPTY_BLOCKS[kind])
            self._delta_event = template(self._delta(type=f"{kind}_delta", **{kind: GAP}))
        if self._hide_thinking and kind == "thinking":
            self._hidden.append(text)
            return events
        return events + self._delta_event % to_json(text)

    def _start(self, block: Json) -> bytes:
        events = self._close()
        self._index += 1
        self._open_kind = block["type"]
        return events + named_event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        """Return the events that end the open block, if there is one."""
        kind, self._open_kind = self._open_kind, None
        events = b""
        if kind == "thinking":
            signature, self._hidden = signature_for("".join(self._hidden)), []
            events = self._delta(type="signature_delta", signature=signature)
        return events + named_event("content_block_stop", index=self._index) if kind else b""

    def _delta(self, **delta: object) -> bytes:
        return named_event("content_block_delta", index=self._index, delta=delta)


def _empty_message(model: str) -> Json:
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(Usage()),
    }


def _without_answer(result: ChatResult) -> ChatResult:
    read = Usage(prompt_tokens=result.usage.prompt_tokens, cached_tokens=result.usage.cached_tokens)
    return ChatResult(model=result.model, finish_reason="length", usage=read)


def _tool_use(call: ToolCall) -> Json:
    fields = {"id": call.id or new_id("toolu_"), "name": call.function.name}
    return {"type": "tool_use", **fields, "input": arguments_of(call)}


def _stop(result: ChatResult) -> Json:
    # Engines do not say whether a stop sequence or the model ended the turn.
    reason = _STOP_REASONS.get(finish_reason_of(result), "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Return the usage. Unlike OpenAI's, its count of input tokens leaves out the cached ones."""
    cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
    counts: Json = {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
    if usage.reasoning_tokens is not None:
        counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
    return counts
