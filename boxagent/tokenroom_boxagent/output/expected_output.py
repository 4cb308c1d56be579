"""Tells the markup parser what a request allows: its tools, JSON, and any begun answer."""

from dataclasses import dataclass, field
from typing import Any, Self

from tokenroom_boxagent.output import markers
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest


@dataclass(frozen=True)
class ExpectedOutput:
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The schemas of the tools that the model may call."""
    one_call: bool = False
    prefix: str = ""
    """The start of the answer, from the caller or from another card."""
    in_thinking: bool = False
    """Whether the content starts inside a thinking tag."""
    has_thought: bool = False  # the reasoning has begun, so no tag opens it again
    in_json: bool = False
    """Whether the answer is JSON, which has room for a marker only inside a string."""
    bare_calls: bool = False
    """Whether an answer that is only a call's JSON, without a tag, counts as that call."""
    messages: list[ChatMessage] = field(default_factory=list)
    _quoted: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, request: ChatRequest, *, opens_thinking: bool = False) -> Self:
        """Read a request. With `opens_thinking`, its template opens a tag that we must parse."""
        last = request.messages[-1]
        continues = last.role == "assistant"
        prefix = last.content if continues and isinstance(last.content, str) else ""
        # A grammar leaves the model no way to close the tag.
        forced = request.tool_choice not in (None, "auto", "none")
        forced |= request.wants_json or bool(request.grammar)
        unclosed = any(
            prefix.lstrip().startswith(opener) and closer not in prefix
            for opener, closer in markers.THINKING.items()
        )
        offered = request.tools if request.tools and request.tool_choice != "none" else []
        return cls(
            tools={tool.function.name: tool.function.parameters or {} for tool in offered},
            one_call=request.parallel_tool_calls is False,
            prefix=prefix,
            in_thinking=unclosed or (opens_thinking and not prefix and not forced),
            has_thought=unclosed or bool(continues and last.reasoning_content),
            in_json=request.wants_json,
            bare_calls=bool(offered) and not (prefix or request.wants_json or request.grammar),
            messages=request.messages,
        )

    @property
    def in_answer(self) -> bool:
        return bool(self.prefix) and not self.in_thinking

    def quotes(self, marker: str) -> bool:
        """Return whether the conversation itself has this marker, and so may be about it."""
        if marker not in self._quoted:
            self._quoted[marker] = any(
                marker in str(turn.content) for turn in self.messages if turn.role != "assistant"
            )
        return self._quoted[marker]
