"""Builds a chat's messages from a dialect's blocks, in a form that every chat template takes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenroom_gateway.dialects.parts import Image, Part, Unreadable
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.work.chat import ChatMessage, ToolCall

_Readable = str | Image


@dataclass(slots=True)
class _Turn:
    role: str
    parts: list[_Readable] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


class Conversation:
    """A chat's messages. Neighbours of one role are merged, as many templates require."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._question: list[Part] = []
        """The user's last message, unless a tool has answered since."""
        self._unreadable: list[str] = []

    def add_message(self, role: str, parts: Iterable[Part], *, is_question: bool = True) -> None:
        """Add a message. `is_question` is false if it only holds a tool result's attachments."""
        parts = list(parts)
        if role == "user" and is_question:
            self._question = parts
        joined = _joined(map(self._readable, parts), "\n")
        if role in ("system", "developer"):
            if not joined:
                return
            # Late system text becomes user text: moving it first would void the prompt cache.
            is_leading = not self._turns or self._turns[-1].role == "system"
            role = "system" if is_leading and all(isinstance(p, str) for p in joined) else "user"
        self._turn(role).parts += joined

    def add_reasoning(self, reasoning: str) -> None:
        if reasoning:
            self._turn("assistant").reasoning.append(reasoning)

    def add_call(self, call: ToolCall) -> None:
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        """Add a tool's result right after its call. Its images go into a user's message."""
        turns, readable = self._turns, list(map(self._readable, parts))
        self._question = []
        before_user = len(turns) > 1 and turns[-1].role == "user"
        before_user = before_user and (turns[-2].role == "tool" or bool(turns[-2].calls))
        text = _joined((part for part in readable if isinstance(part, str)), "\n")
        turns.insert(len(turns) - before_user, _Turn("tool", text, call_id=call_id))
        if images := [part for part in parts if isinstance(part, Image)]:
            self._turn("user").parts += images

    def drop_reasoning(self, keep: int) -> None:
        """Drop the reasoning of all but the last `keep` turns that have any."""
        for turn in [turn for turn in reversed(self._turns) if turn.reasoning][keep:]:
            turn.reasoning.clear()

    def messages(self, source: JsonField) -> JsonField:
        """Return the messages as a field with the path of `source`, so that errors name that."""
        for part in self._question:
            if isinstance(part, Unreadable):
                raise part.error
        for name in self._unreadable:
            source.left_out.add(name)
        source.left_out.may_drop_images = not any(isinstance(p, Image) for p in self._question)
        return source.with_value([_message(turn) for turn in self._turns])

    def _readable(self, part: Part) -> _Readable:
        if not isinstance(part, Unreadable):
            return part
        self._unreadable.append(part.name)
        return part.placeholder

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _joined(parts: Iterable[_Readable], separator: str) -> list[_Readable]:
    """Drop the empty parts, and join neighbouring texts."""
    joined: list[_Readable] = []
    for is_text, run in itertools.groupby(filter(None, parts), lambda p: isinstance(p, str)):
        group = list(run)
        joined += [separator.join(map(str, group))] if is_text else group
    return joined


def _message(turn: _Turn) -> ChatMessage:
    return ChatMessage.from_payload(
        {
            "role": turn.role,
            "content": [_content_part(part) for part in _joined(turn.parts, "\n\n")],
            "reasoning_content": "\n\n".join(turn.reasoning) or None,
            "tool_calls": turn.calls or None,
            "tool_call_id": turn.call_id or None,
        }
    )


def _content_part(part: _Readable) -> str | Json:
    return part if isinstance(part, str) else {"type": "image_url", "image_url": part.url}
