"""Rewords a conversation's earlier turns for chat templates that would refuse them.

A turn is reworded alike in every request, so that the engine's prompt cache keeps working.
"""

import hashlib
import itertools
from typing import Any

from tokenroom_boxagent.output.tool_calls import ID_CHARS
from tokenroom_protocol.work.chat import ChatMessage


def for_any_template(messages: list[ChatMessage]) -> list[ChatMessage]:
    leading = list(
        itertools.takewhile(lambda m: m.role == "system" and isinstance(m.content, str), messages)
    )
    if len(leading) > 1:  # many templates take one system message
        merged = ChatMessage(role="system", content="\n\n".join(str(m.content) for m in leading))
        messages = [merged, *messages[len(leading) :]]
    if len(messages) > 1 and messages[-1] == ChatMessage(role="assistant"):
        return messages[:-1]  # llama-server would start the answer with "assistant\n"
    return messages


def with_call_ids(messages: list[ChatMessage], *, short: bool) -> list[ChatMessage]:
    """Give each tool call an id. A result without one gets that of the first unanswered call."""

    def fitting(call_id: str) -> str:
        fits = len(call_id) == ID_CHARS and call_id.isascii() and call_id.isalnum()
        return _digest(call_id) if short and not fits else call_id

    turns: list[ChatMessage] = []
    open_ids: list[str] = []
    for position, turn in enumerate(messages):
        if turn.tool_calls:
            calls = [
                call.model_copy(update={"id": fitting(call.id or _digest(f"{position}.{number}"))})
                for number, call in enumerate(turn.tool_calls)
            ]
            open_ids = [call.id for call in calls]
            turn = turn.model_copy(update={"tool_calls": calls})
        elif turn.role == "tool" and (answered := turn.tool_call_id or next(iter(open_ids), "")):
            answered = fitting(answered)
            open_ids = [call_id for call_id in open_ids if call_id != answered]
            turn = turn.model_copy(update={"tool_call_id": answered})
        turns.append(turn)
    return turns


def without_tool_turns(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite tool calls and their results as plain text turns."""
    names = {call.id: call.function.name for turn in messages for call in turn.tool_calls or ()}
    if not names and all(turn.role != "tool" for turn in messages):
        return messages
    turns = []
    for turn in messages:
        if turn.role == "tool":
            label = f"Result of {names.get(turn.tool_call_id or '', 'the tool')}:"
            turn = ChatMessage(role="user", content=_joined(label, turn.content))
        elif turn.tool_calls:
            said = [f"I called {c.function.name}({c.function.arguments})." for c in turn.tool_calls]
            turn = ChatMessage(role=turn.role, content=_joined(turn.content, "\n".join(said)))
        turns.append(turn)
    return _alternating(turns)


def without_late_system(messages: list[ChatMessage]) -> list[ChatMessage]:
    first, *rest = messages
    as_user = [m.model_copy(update={"role": "user"}) if m.role == "system" else m for m in rest]
    return _alternating([first, *as_user])


def _alternating(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Merge neighbouring turns of the same role."""
    turns: list[ChatMessage] = []
    for turn in messages:
        if turns and turn.role == turns[-1].role != "tool" and not turns[-1].tool_calls:
            turn = turn.model_copy(update={"content": _joined(turns.pop().content, turn.content)})
        turns.append(turn)
    return turns


def _joined(*contents: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(str(content) for content in contents if content)
    parts = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents if c]
    return list(itertools.chain.from_iterable(parts))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:ID_CHARS]
