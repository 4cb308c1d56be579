"""What a request tells about the output that will follow it."""

from dataclasses import dataclass, field
from typing import Any, Self

from tokenroom_boxagent.output import markers
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest


@dataclass(frozen=True)
class ExpectedOutput:
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The schemas of the tools that the model may call."""
    one_call: bool = False
    begun: str = ""
    """The start of the answer, from the caller or from another card."""
    in_thinking: bool = False
    """Whether the content starts inside a thinking tag."""
    has_thought: bool = False
    in_json: bool = False
    """Whether the answer is JSON, which has room for a marker only inside a string."""
    messages: list[ChatMessage] = field(default_factory=list)
    _quoted: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, request: ChatRequest, *, opens_thinking: bool = False) -> Self:
        """`opens_thinking`: the template opens the tag, and the engine leaves the rest to us."""
        last = request.messages[-1]
        goes_on = last.role == "assistant"
        begun = last.content if goes_on and isinstance(last.content, str) else ""
        in_json = bool(request.response_format and request.response_format.type != "text")
        # A grammar leaves the model no way to close the tag.
        forced = request.tool_choice not in (None, "auto", "none") or in_json
        unclosed = any(
            begun.lstrip().startswith(opener) and closer not in begun
            for opener, closer in markers.THINKING.items()
        )
        offered = request.tools if request.tools and request.tool_choice != "none" else []
        return cls(
            tools={tool.function.name: tool.function.parameters or {} for tool in offered},
            one_call=request.parallel_tool_calls is False,
            begun=begun,
            in_thinking=unclosed or (opens_thinking and not begun and not forced),
            has_thought=unclosed or bool(goes_on and last.reasoning_content),
            in_json=in_json,
            messages=request.messages,
        )

    @property
    def in_answer(self) -> bool:
        return bool(self.begun) and not self.in_thinking

    def quotes(self, marker: str) -> bool:
        """Whether the conversation itself has this marker, and so may be about it."""
        if marker not in self._quoted:
            self._quoted[marker] = any(
                marker in str(turn.content) for turn in self.messages if turn.role != "assistant"
            )
        return self._quoted[marker]
