"""Tool calls in plain text, in the ReAct format, for models that have no tool support."""

import itertools
import json
import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace

import orjson

from tokenroom_gateway.agents.agent import with_system
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.wire import NAME_CHARS
from tokenroom_protocol.work.base import Delta, OnDelta
from tokenroom_protocol.work.chat import (
    ChatMessage,
    ChatRequest,
    ChatResult,
    FunctionCall,
    Tool,
    ToolCall,
    joined,
)

Ask = Callable[[ChatRequest, OnDelta | None], Awaitable[ChatResult]]

_INSTRUCTIONS = """You have these tools:

{tools}

To use a tool, write these three lines and stop:

Thought: what you need next
Action: the tool's name
Action Input: its arguments, as one JSON object

You then get the result after "Observation:". Never write that yourself. \
Once you can answer, write:

Final Answer: your answer"""
_STOP = "\nObservation:"
# Models like to write the labels in bold.
_LABEL = r"(?:^|\n)[ \t]*\**(%s)\**:\**[ \t]*"
_DECISION = re.compile(_LABEL % "Action|Final Answer", re.IGNORECASE)
_INPUT = re.compile(r"\**Action Input\**:\**\s*(?:`+(?:json)?\s*)?", re.IGNORECASE)
_THOUGHT = re.compile(_LABEL % "Thought", re.IGNORECASE)
_LABEL_CHARS = 64


async def ask_in_text(ask: Ask, chat: ChatRequest, on_delta: OnDelta | None) -> ChatResult:
    """Answer a chat that has tools as if the model supported them."""
    text_chat = as_text_chat(chat)
    if not chat.tools or chat.tool_choice == "none":
        return await ask(text_chat, on_delta)
    if on_delta is None:
        return _with_call(await ask(text_chat, None))
    stream = _AnswerStream(on_delta)
    try:
        result = _with_call(await ask(text_chat, stream.add))
    except BoxOfflineError:
        if stream.has_shown_text or not stream.has_begun:
            raise
        # No card could continue the lost text. The client has seen none of it, so start over.
        result = _with_call(await ask(text_chat.model_copy(update={"stream": False}), None))
        on_delta(Delta(reasoning=result.reasoning or ""))
    if rest := result.content[stream.shown_chars :]:
        on_delta(Delta(rest))
    return result


def as_text_chat(chat: ChatRequest) -> ChatRequest:
    has_tools = bool(chat.tools) and chat.tool_choice != "none"
    turns = [_as_text(turn, has_tools) for turn in chat.messages]
    if turns[-1].role == "assistant":  # the client has begun the answer
        turns[-1] = chat.messages[-1]
    messages = [
        ChatMessage(role=role, content=joined(*(turn.content for turn in run)))
        for role, run in itertools.groupby(turns, lambda turn: turn.role)
    ]
    fields = dict.fromkeys(("tools", "tool_choice", "parallel_tool_calls"))
    text_chat = chat.model_copy(update={"messages": messages, **fields})
    if not has_tools:
        return text_chat
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(_describe, chat.tools or ())))
    if chat.forces_call:
        wanted = (
            chat.tool_choice["function"]["name"] if isinstance(chat.tool_choice, dict) else None
        )
        instructions += f"\n\nThis time you must use {wanted or 'a tool'}."
    text_chat = with_system(text_chat, instructions, first=False)
    return text_chat.model_copy(update={"stop": [_STOP, *(chat.stop or ())]})


def _describe(tool: Tool) -> str:
    function = tool.function
    schema = orjson.dumps(function.parameters or {}).decode()
    return f"- {function.name}: {function.description or ''}\n  Arguments, as JSON Schema: {schema}"


def _as_text(turn: ChatMessage, has_tools: bool) -> ChatMessage:
    if turn.role == "tool":
        return ChatMessage(role="user", content="Observation: " + "\n".join(turn.texts))
    if turn.role != "assistant" or (not has_tools and not turn.tool_calls):
        return turn
    text = "\n".join(turn.texts)
    if not turn.tool_calls:  # earlier answers are examples of the format too
        return ChatMessage(role="assistant", content=f"Final Answer: {text}")
    thought = [f"Thought: {text}"] if text else []
    actions = [
        f"Action: {call.function.name}\nAction Input: {call.function.arguments}"
        for call in turn.tool_calls
    ]
    return ChatMessage(role="assistant", content="\n".join(thought + actions))


def _with_call(result: ChatResult) -> ChatResult:
    """Return the result with only its final answer as content, or with its action as a call."""
    text, calls = result.content, []
    if (decision := _DECISION.search(text)) is None:  # the model answers without the format
        thought = _THOUGHT.match(text)
        text = text[thought.end() :] if thought else text
    elif _is_answer(decision):
        text = text[decision.end() :].lstrip()
    else:
        text, calls = (
            "",
            [] if result.finish_reason == "length" else [_call(text[decision.end() :])],
        )
    reason = "tool_calls" if calls else result.finish_reason
    return result.model_copy(update={"content": text, "tool_calls": calls, "finish_reason": reason})


def _is_answer(decision: re.Match[str]) -> bool:
    return decision[1].lower() != "action"


def _call(action: str) -> ToolCall:
    """Read what follows `Action:`. Broken arguments stay broken, so that the tool is not run."""
    if following := _DECISION.search(action, 1):  # its arguments are not this action's
        action = action[: following.start()]
    label = _INPUT.search(action)
    name = action[: label.start() if label else None].strip().partition("\n")[0]
    arguments = action[label.end() :].strip() if label else ""
    try:
        end = json.JSONDecoder().raw_decode(arguments)[1]
        if not arguments[end:].partition("\n")[0].strip(" \r`"):  # or a brace came too early
            arguments = arguments[:end]
    except (ValueError, RecursionError):
        arguments = arguments or "(missing)"
    function = FunctionCall(name=name.strip(" \r`*\"'[]()")[:NAME_CHARS], arguments=arguments)
    return ToolCall(id=secrets.token_hex(5)[:9], function=function)  # as long as a box's ids


class _AnswerStream:
    """Passes on only the text after `Final Answer:`, and the model's own reasoning."""

    def __init__(self, on_delta: OnDelta) -> None:
        self.has_begun = self.has_shown_text = False
        self.shown_chars = 0
        self._on_delta = on_delta
        self._line = ""
        """The start of the line that the model is writing."""
        self._is_answer: bool | None = None

    def add(self, delta: Delta) -> None:
        self.has_begun = True
        text = self._visible(delta.content)
        self.shown_chars += len(text)
        self.has_shown_text |= bool(text or delta.reasoning)
        if text or delta.reasoning or delta.node:
            self._on_delta(replace(delta, content=text))

    def _visible(self, text: str) -> str:
        if self._is_answer is None:
            text = self._line + text
            decision = _DECISION.search(text)
            if decision is None or decision.end() == len(text):  # the label may go on with `*`
                line = text.rpartition("\n")[2]
                self._line = line if len(line) <= _LABEL_CHARS else "-"
                return ""
            self._is_answer, text = _is_answer(decision), text[decision.end() :]
        return (text if self.shown_chars else text.lstrip()) if self._is_answer else ""
