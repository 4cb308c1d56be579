"""Rewords a conversation's earlier turns for chat templates that would refuse them.

A turn is reworded alike in every request, so that the engine's prompt cache keeps working.
"""

import itertools
from typing import Any

import orjson

from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.serving import earlier_calls
from tokenroom_protocol.work.chat import ChatMessage, joined

# These stand in where a template needs a turn that the conversation lacks.
_USERS_TURN = ChatMessage(role="user", content="Go ahead.")
_ASSISTANTS_TURN = ChatMessage(role="assistant", content="OK.")


def reworded(messages: list[ChatMessage], quirks: Quirks, *, has_tools: bool) -> list[ChatMessage]:
    """Return the turns in a form that every template takes, and that suits these quirks."""
    turns = _merged(_without_empty_turns(messages), "assistant")
    turns = _with_one_leading_system(turns)
    if any(turn.tool_calls or turn.role == "tool" for turn in turns):
        turns = earlier_calls.paired(turns, quirks)
        if quirks.plain_tool_turns or not has_tools:
            turns = _merged(earlier_calls.as_plain_turns(turns), "user")
    if any(turn.role != "user" and turn.images for turn in turns):
        turns = _with_pictures_from_user(turns)
    if quirks.leading_system_only or quirks.no_system:
        turns = _system_as_user(turns, keep=0 if quirks.no_system else 1)
    if quirks.alternating:
        turns = _alternating(turns)
    if quirks.no_channel_tags:
        turns = list(map(_without_channel_tags, turns))
    return _with_opening_user(turns, always=quirks.alternating)


def ready_for_json(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Let a JSON answer start in a new turn, unless the last turn is an unfinished JSON value.

    Engines continue a last assistant turn, and a JSON grammar cannot continue prose.
    """
    last = messages[-1]
    text = "".join(last.texts).strip()
    if last.role != "assistant" or last.tool_calls or not text:
        return messages
    try:
        orjson.loads(text)
    except ValueError:
        if text.startswith(("{", "[", '"')):
            return messages
    return [*messages, _USERS_TURN]


def _without_empty_turns(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Drop empty turns. After an empty last one, llama-server would write "assistant\\n"."""
    return [
        turn
        for turn in messages
        if turn.role in ("user", "tool")
        or turn.tool_calls
        or turn.reasoning_content
        or not _is_blank(turn)
    ]


def _is_blank(turn: ChatMessage) -> bool:
    return isinstance(turn.content, str) and (not turn.content or turn.content.isspace())


def _with_one_leading_system(turns: list[ChatMessage]) -> list[ChatMessage]:
    leading = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
    return [*_merged(leading, "system"), *turns[len(leading) :]] if len(leading) > 1 else turns


def _merged(turns: list[ChatMessage], role: str) -> list[ChatMessage]:
    """Merge neighbouring turns of this role."""
    if not any(a.role == b.role == role for a, b in itertools.pairwise(turns)):
        return turns
    merged: list[ChatMessage] = []
    for has_role, group in itertools.groupby(turns, lambda turn: turn.role == role):
        run = list(group)
        merged += [_as_one(run)] if has_role and len(run) > 1 else run
    return merged


def _as_one(turns: list[ChatMessage]) -> ChatMessage:
    fields = {
        "content": joined(*(turn.content for turn in turns)),
        "reasoning_content": joined(*(turn.reasoning_content or "" for turn in turns)) or None,
        "tool_calls": [call for turn in turns for call in turn.tool_calls or ()] or None,
        "name": turns[0].name if len({turn.name for turn in turns}) == 1 else None,
    }
    return turns[0].model_copy(update=fields)


def _with_pictures_from_user(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Move other roles' pictures into a user's turn, the only place where all engines take them."""
    result: list[ChatMessage] = []
    moved: list[dict[str, Any]] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if turn.role != "user" and isinstance(turn.content, list):
            source = "tool's result" if turn.role == "tool" else f"{turn.role} message"
            moved.append({"type": "text", "text": f"From the {source} above:"})
            moved += [part for part in turn.content if part["type"] != "text"]
            texts = [part.get("text", "[picture, shown below]") for part in turn.content]
            turn = turn.model_copy(update={"content": "\n".join(texts)})
        result.append(turn)
        if moved and (following is None or following.role != "tool"):
            result.append(ChatMessage(role="user", content=moved))
            moved = []
    return result


def _system_as_user(turns: list[ChatMessage], *, keep: int) -> list[ChatMessage]:
    if all(turn.role != "system" for turn in turns[keep:]):
        return turns
    rest = [t.model_copy(update={"role": "user"}) if t.role == "system" else t for t in turns]
    return _merged([*turns[:keep], *rest[keep:]], "user")


def _alternating(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Let user and assistant take turns. A call and its result count as neither's."""
    result: list[ChatMessage] = []
    turns = _merged(turns, "user")
    for turn in turns:
        if turn.role == "user" and result and result[-1].role == "tool":
            result.append(_ASSISTANTS_TURN)
        if turn.role == "user" and _is_blank(turn):
            turn = _USERS_TURN
        elif turn.role == "assistant" and not turn.tool_calls and turn is not turns[-1]:
            turn = _as_one([turn, _ASSISTANTS_TURN]) if _is_blank(turn) else turn
        result.append(turn)
    return result


def _without_channel_tags(turn: ChatMessage) -> ChatMessage:
    if turn.role != "assistant":
        return turn
    fields = {"content": turn.content, "reasoning_content": turn.reasoning_content}
    texts = {name: text for name, text in fields.items() if isinstance(text, str)}
    return turn.model_copy(
        update={name: text.replace("<|channel|>", "<channel>") for name, text in texts.items()}
    )


def _with_opening_user(turns: list[ChatMessage], *, always: bool) -> list[ChatMessage]:
    """Let the user speak first. Some templates put the system message or the tools in that turn."""
    start = 1 if turns and turns[0].role == "system" else 0
    if start < len(turns):
        first, has_user = turns[start], any(turn.role == "user" for turn in turns)
        if first.role == "user" or (has_user and not always and not first.tool_calls):
            return turns
    return [*turns[:start], _USERS_TURN, *turns[start:]]
