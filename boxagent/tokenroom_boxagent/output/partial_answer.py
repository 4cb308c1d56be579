"""Collects an answer while an engine writes it, and sends each piece on as a delta."""

import time
from collections.abc import Callable

import orjson

from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.markup_parser import MarkupParser
from tokenroom_boxagent.output.tool_calls import ToolCallAssembler
from tokenroom_protocol.errors import BoxOfflineError, ModelError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import Delta, OnDelta, Usage
from tokenroom_protocol.work.chat import ChatResult

_CALL_BYTES = 128  # what a tool call adds to the result, beside its own text
_UNFINISHED = (None, "abort", "error", "load", "unload")


class PartialAnswer:
    def __init__(
        self,
        on_delta: OnDelta,
        limits: Limits,
        expected: ExpectedOutput | None = None,
        on_held_token: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_held_token` is called for each token that gives no delta, such as a tool call's."""
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.tokens = 0  # the engine's chunks so far, which mostly have one token each
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.got_content = False  # as opposed to only reasoning that the engine marked as such
        self._on_delta = on_delta
        self._on_held_token = on_held_token
        self._expected = expected or ExpectedOutput()
        self._parser = MarkupParser(self._expected)
        self._most_bytes = limits.payload_bytes
        self._bytes = 0
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls = ToolCallAssembler()

    def add_text(self, content: str, reasoning: str) -> None:
        if not content and not reasoning:
            return
        self._count(content + reasoning)
        if reasoning:
            self._parser.note_reasoning()
            if not self._reasoning and not self._expected.has_thought:
                reasoning = reasoning.lstrip()
        if content and (not self._parser.in_plain_text or "<" in content or "`" in content):
            self.got_content = True
            known = len(self._parser.calls)
            content, thought = self._parser.feed(content)
            reasoning += thought
            self._bytes += _CALL_BYTES * (len(self._parser.calls) - known)
        if content or reasoning:
            self._emit(content, reasoning)
        else:
            self._on_held_token()

    def add_call(self, index: int | None, call_id: str, name: str, arguments: str) -> None:
        self._count(call_id + name + arguments)
        known = len(self._calls)
        self._calls.add(index, call_id, name, arguments)
        self._bytes += _CALL_BYTES * (len(self._calls) - known)
        self._on_held_token()

    def check_finished(self) -> None:
        """Raise unless the engine ended the answer itself. A broken stream is never a `stop`."""
        if self.finish_reason in _UNFINISHED:
            raise BoxOfflineError("The engine's stream ended before the answer did.")

    def result(self) -> ChatResult:
        """Send whatever was held back, and return the whole answer."""
        cut_off = self.finish_reason == "length"
        self._emit(*self._parser.finish(cut_off=cut_off))
        calls = self._calls.finish(self._parser.calls, self._expected, cut_off=cut_off)
        if cut_off or self.finish_reason == "content_filter":
            finish_reason = self.finish_reason
        else:
            finish_reason = "tool_calls" if calls else "stop"
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        usage = self.usage or Usage()
        completion = usage.completion_tokens or self.tokens
        rest = content + "".join(call.function.name + call.function.arguments for call in calls)
        thought = usage.reasoning_tokens or reasoning_tokens_in(completion, reasoning, rest)
        counts = {"completion_tokens": completion, "total_tokens": usage.prompt_tokens + completion}
        return ChatResult(
            content=content,
            reasoning=reasoning or None,
            tool_calls=calls,
            finish_reason=finish_reason,
            usage=usage.model_copy(update=counts | {"reasoning_tokens": thought}),
        )

    def _emit(self, content: str, reasoning: str) -> None:
        if content:
            self._content.append(content)
        if reasoning:
            self._reasoning.append(reasoning)
        if content or reasoning:
            self._on_delta(Delta(content, reasoning))

    def _count(self, text: str) -> None:
        self.tokens += 1
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at
        self._bytes += len(orjson.dumps(text))
        if self._bytes > self._most_bytes:
            raise ModelError(
                f"The answer outgrew {self._most_bytes} bytes (limit frame_bytes). Set max_tokens."
            )


def reasoning_tokens_in(tokens: int, reasoning: str, rest: str) -> int | None:
    """Estimate from their lengths how many of an answer's tokens were reasoning."""
    size = len(reasoning.encode())
    return max(round(tokens * size / (size + len(rest.encode()))), 1) if size else None
