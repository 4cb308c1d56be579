"""Mends the tool calls in a conversation's history, and pairs each with its result."""

import hashlib
from collections import deque

import orjson

from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.output.tool_calls import ID_CHARS, checked_arguments
from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.work.chat import ChatMessage, FunctionCall, ToolCall, joined

_NO_RESULT = "This call has no result."
_MOST_DEPTH = 128  # engines parse arguments by recursion


def paired(turns: list[ChatMessage], quirks: Quirks) -> list[ChatMessage]:
    """Give each call its own id and an object as arguments, and put its result right after it.

    A result that answers no call of the assistant's latest turn becomes a user's turn.
    """
    result: list[ChatMessage] = []
    names: dict[str, str] = {}
    used_ids: set[str] = set()
    position = 0
    while position < len(turns):
        turn, end = turns[position], position + 1
        if turn.role == "assistant" and turn.tool_calls:
            while end < len(turns) and turns[end].role != "assistant":
                end += 1
            names |= {call.id: call.function.name for call in turn.tool_calls}
            answers, others = _match(turn.tool_calls, turns[position + 1 : end])
            calls = [
                _mended(call, f"{position}.{number}", used_ids, short=quirks.short_call_ids)
                for number, call in enumerate(turn.tool_calls)
            ]
            # Engines would take unanswered calls at the end for an answer to continue.
            needs_all = quirks.alternating or turn is turns[-1] or len(calls) > 1
            result += _exchange(turn, calls, answers, fill=needs_all, split=quirks.single_calls)
        else:
            others = [turn]
        result += [_as_text(t, names) if t.role == "tool" or t.tool_calls else t for t in others]
        position = end
    return result


def as_plain_turns(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite paired calls and results as text."""
    names = {call.id: call.function.name for turn in turns for call in turn.tool_calls or ()}
    return [_as_text(t, names) if t.role == "tool" or t.tool_calls else t for t in turns]


def _as_text(turn: ChatMessage, names: dict[str, str]) -> ChatMessage:
    if turn.role == "tool":
        label = f"Result of {names.get(turn.tool_call_id or '') or turn.name or 'the tool'}:"
        return ChatMessage(role="user", content=joined(label, turn.content))
    said = [f"I called {c.function.name}({c.function.arguments})." for c in turn.tool_calls or ()]
    return ChatMessage(role=turn.role, content=joined(turn.content, "\n".join(said)))


def _match(
    calls: list[ToolCall], turns: list[ChatMessage]
) -> tuple[dict[int, ChatMessage], list[ChatMessage]]:
    """Return the result for each call's number, and the turns that are no such result."""
    by_id: dict[str, deque[int]] = {}
    by_name: dict[str, deque[int]] = {}
    for number, call in enumerate(calls):
        by_id.setdefault(call.id, deque()).append(number)
        by_name.setdefault(call.function.name, deque()).append(number)
    in_order = deque(range(len(calls)))
    answers: dict[int, ChatMessage] = {}
    taken: set[int] = set()

    def take(place: int, candidates: deque[int] | None) -> None:
        while candidates and place not in taken:
            if (number := candidates.popleft()) not in answers:
                answers[number] = turns[place]
                taken.add(place)

    results = [(place, turn) for place, turn in enumerate(turns) if turn.role == "tool"]
    for place, turn in results:
        take(place, by_id.get(turn.tool_call_id) if turn.tool_call_id else None)
    for place, turn in results:  # Ollama's clients send a name at most
        take(place, by_id.get("") if turn.tool_call_id else by_name.get(turn.name or "", in_order))
    return answers, [turn for place, turn in enumerate(turns) if place not in taken]


def _exchange(
    turn: ChatMessage,
    calls: list[ToolCall],
    answers: dict[int, ChatMessage],
    *,
    fill: bool,
    split: bool,
) -> list[ChatMessage]:
    """Return the turn with its results in the calls' order, since most templates show no ids."""
    first = calls[:1] if split else calls
    turns = [turn if first == turn.tool_calls else turn.model_copy(update={"tool_calls": first})]
    for number, call in enumerate(calls):
        if split and number:
            turns.append(ChatMessage(role="assistant", tool_calls=[call]))
        if (answer := answers.get(number)) is None:
            missing = ChatMessage(role="tool", tool_call_id=call.id, content=_NO_RESULT)
            turns += [missing] if fill else []
        elif answer.tool_call_id == call.id and not answer.tool_calls:
            turns.append(answer)
        else:
            turns.append(answer.model_copy(update={"tool_call_id": call.id, "tool_calls": None}))
    return turns


def _mended(call: ToolCall, place: str, used_ids: set[str], *, short: bool) -> ToolCall:
    call_id = call.id or _digest(place)
    if short and not (len(call_id) == ID_CHARS and call_id.isascii() and call_id.isalnum()):
        call_id = _digest(call_id)
    while call_id in used_ids:
        call_id = _digest(f"{place}.{call_id}")
    used_ids.add(call_id)
    arguments = _as_object(call.function.arguments)
    if (call_id, arguments) == (call.id, call.function.arguments):
        return call
    return ToolCall(id=call_id, function=FunctionCall(name=call.function.name, arguments=arguments))


def _as_object(written: str) -> str:
    """Return the arguments as a JSON object. Broken ones stay readable, as their error follows."""
    if (arguments := checked_arguments(written)) is not None and not _is_too_deep(arguments):
        return arguments
    return orjson.dumps({"invalid_arguments": written}).decode()


def _is_too_deep(arguments: str) -> bool:
    if arguments.count("{") + arguments.count("[") > _MOST_DEPTH:
        try:
            json_text.check_depth(orjson.loads(arguments), arguments.encode(), _MOST_DEPTH)
        except BadRequestError:
            return True
    return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:ID_CHARS]
