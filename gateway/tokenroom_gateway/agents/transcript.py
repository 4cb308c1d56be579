"""Joins the turns of an agent's run into the one answer that the client gets."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from tokenroom_protocol.work.base import Delta, OnDelta, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall

_BREAK = "\n\n"


@dataclass(frozen=True, slots=True)
class StepDelta(Delta):
    """The start or the end of a tool call. Only the console shows it."""

    step: dict[str, Any] = field(default_factory=dict)


class Transcript:
    """A stream and a whole answer get the same text: that of all turns, with breaks between."""

    def __init__(self, on_delta: OnDelta | None) -> None:
        self._on_delta = on_delta
        self._began = time.monotonic()
        self._turns: list[ChatResult] = []
        self._content = self._reasoning = ""
        self._streamed_content = self._streamed_reasoning = False
        """Whether the running turn has streamed any."""

    @property
    def on_delta(self) -> OnDelta | None:
        """Where the running turn sends its deltas."""
        return self._pass_on if self._on_delta else None

    def _pass_on(self, delta: Delta) -> None:
        content, reasoning = delta.content, delta.reasoning
        if content and not self._streamed_content:
            self._streamed_content, content = True, _after(self._content, content)
        if reasoning and not self._streamed_reasoning:
            self._streamed_reasoning, reasoning = True, _after(self._reasoning, reasoning)
        assert self._on_delta is not None
        self._on_delta(replace(delta, content=content, reasoning=reasoning))

    def add_turn(self, result: ChatResult, *, shown: bool = True) -> None:
        """Add a finished turn. If it is not `shown`, only its usage counts."""
        self._turns.append(result)
        if shown:
            self._content += _after(self._content, result.content)
            self._reasoning += _after(self._reasoning, result.reasoning or "")
        self._streamed_content = self._streamed_reasoning = False

    def say(self, text: str) -> None:
        """Add text that no turn has streamed."""
        if text := _after(self._content, text):
            self._content += text
            self._send(Delta(text))

    def show_step(self, **step: Any) -> None:
        self._send(StepDelta(step=step))

    def _send(self, delta: Delta) -> None:
        """Send a delta of our own. It may be the stream's first, which must name a card."""
        if self._on_delta:
            last = self._turns[-1]
            card = replace(delta, model=last.model, node=last.node, gpu=last.gpu)
            self._on_delta(replace(card, hosted=last.hosted, fallback_for=last.fallback_for))

    def result(self, calls: list[ToolCall], finish_reason: str | None) -> ChatResult:
        turns, last = self._turns, self._turns[-1]
        fields = {
            "content": self._content,
            "reasoning": self._reasoning or None,
            "tool_calls": calls,
            "finish_reason": finish_reason,
            "usage": _summed([turn.usage for turn in turns]),
            "attempts": 1 + sum(turn.attempts - 1 for turn in turns),
            "elapsed_ms": round((time.monotonic() - self._began) * 1000),
            "queue_ms": turns[0].queue_ms,
            "first_token_ms": turns[0].first_token_ms,
            "hosted": next((turn.hosted for turn in turns if turn.hosted), None),
        }
        return last.model_copy(update=fields)


def _after(earlier: str, text: str) -> str:
    return _BREAK + text if earlier and text else text


def _summed(usages: list[Usage]) -> Usage:
    counts = {name: [getattr(usage, name) for usage in usages] for name in Usage.model_fields}
    known = {name: [n for n in values if n is not None] for name, values in counts.items()}
    return Usage(**{name: sum(values) for name, values in known.items() if values})
