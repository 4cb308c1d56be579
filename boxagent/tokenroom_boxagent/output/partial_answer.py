"""Collects a chat's answer while an engine writes it, sorted into text, reasoning and calls."""

from collections.abc import Callable

from tokenroom_boxagent.output.bare_calls import BareCalls
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.markup_parser import MarkupParser
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.output.reasoning_calls import ReasoningCalls
from tokenroom_boxagent.output.tool_calls import ToolCallAssembler
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.base import OnDelta
from tokenroom_protocol.work.chat import ChatResult

_CALL_BYTES = 128  # what a tool call adds to the result, beside its own text


class PartialAnswer(PartialText):
    def __init__(
        self,
        on_delta: OnDelta,
        limits: Limits,
        expected: ExpectedOutput | None = None,
        on_held_token: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(on_delta, limits, on_held_token)
        self.got_content = False  # as opposed to only reasoning that the engine marked as such
        self._expected = expected or ExpectedOutput()
        self._parser = MarkupParser(self._expected)
        self._calls = ToolCallAssembler()
        tools = self._expected.tools
        self._bare = BareCalls(tools) if self._expected.bare_calls else None
        # It is None once the answer has begun, since the reasoning then ended in no call.
        self._in_reasoning = (
            ReasoningCalls(tools) if tools and not self._expected.in_answer else None
        )

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    def add_text(self, content: str, reasoning: str = "") -> None:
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
        if self._in_reasoning or self._bare:
            content, reasoning = self._without_possible_calls(content, reasoning)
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

    def result(self) -> ChatResult:
        """Send whatever was held back, and return the whole answer."""
        cut_off = self.finish_reason == "length"
        self._emit(*self._without_possible_calls(*self._parser.finish(cut_off=cut_off)))
        calls = self._calls.finish(self._calls_in_text(cut_off), self._expected, cut_off=cut_off)
        content, reasoning, usage = "".join(self._content), self.reasoning, self._final_usage()
        if not usage.reasoning_tokens and (reasoning or usage.reasoning_tokens == 0):
            rest = content + "".join(c.function.name + c.function.arguments for c in calls)
            thought = reasoning_tokens_in(usage.completion_tokens, reasoning, rest)
            usage = usage.model_copy(update={"reasoning_tokens": thought})
        return ChatResult(
            content=content,
            reasoning=reasoning or None,
            tool_calls=calls,
            finish_reason=self._final_reason("tool_calls" if calls else "stop"),
            logprobs=self._logprobs or None,
            usage=usage,
        )

    def _without_possible_calls(self, content: str, reasoning: str) -> tuple[str, str]:
        if self._in_reasoning:
            reasoning = self._in_reasoning.feed(reasoning)
            if content.strip():
                reasoning, self._in_reasoning = reasoning + self._in_reasoning.release(), None
        if self._bare:
            content = self._bare.feed(content)
            self._bare = self._bare if self._bare.is_holding else None
        return content, reasoning

    def _calls_in_text(self, cut_off: bool) -> list[tuple[str, str]]:
        """Return the calls that the engine left in the text, and send what is none after all."""
        calls, has_calls = self._parser.calls, bool(self._parser.calls or self._calls)
        if self._in_reasoning:
            found = [] if has_calls or cut_off else self._in_reasoning.calls()
            self._emit("", "" if found else self._in_reasoning.release())
            calls = calls or found
        if self._bare:
            found = self._bare.calls()
            self._emit("" if found else self._bare.release(), "")
            calls = found + calls
        return calls


def reasoning_tokens_in(tokens: int, reasoning: str, rest: str) -> int | None:
    """Estimate from their lengths how many of an answer's tokens were reasoning."""
    size = len(reasoning.encode())
    return max(round(tokens * size / (size + len(rest.encode()))), 1) if size else None
