"""Reads the events of an OpenAI-style stream, for a chat or a completion, into the output."""

from typing import Any

import orjson

from tokenroom_boxagent.engines import logprobs
from tokenroom_boxagent.output.json_path import at, count, items, parse, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.generation import Generation


def add_chat_event(answer: PartialAnswer, request: Generation[Any], data: bytes) -> bool:
    """Add a chunk, or a whole chat completion, to the answer. False means that it is an error."""
    event = parse(data)
    if not request.logprobs and (token := _plain_token(event)):
        answer.add_text(token)
        return True
    choice = at(event, "choices", 0)
    delta = at(choice, "delta") or at(choice, "message")
    if not delta and not request.logprobs:
        return _add_ending(answer, event)
    content = (
        text(delta, "content")
        or "".join(text(part, "text") for part in items(delta, "content"))
        or text(delta, "refusal")
    )
    reasoning = text(delta, "reasoning_content") or text(delta, "reasoning")
    calls = items(delta, "tool_calls")
    if request.logprobs and (content or not (reasoning or calls)):
        answer.add_text("", reasoning)
        answer.add_scored_text(content, logprobs.read(at(choice, "logprobs"), request))
    else:
        answer.add_text(content, reasoning)
    for position, call in enumerate(calls):
        index = at(call, "index") if at(choice, "delta") else position
        arguments = at(call, "function", "arguments")
        answer.add_call(
            index if isinstance(index, int) else None,
            text(call, "id"),
            text(call, "function", "name"),
            orjson.dumps(arguments).decode() if isinstance(arguments, dict) else text(arguments),
        )
    return _add_ending(answer, event)


def add_completion_event(output: PartialText, request: Generation[Any], data: bytes) -> bool:
    """Add a chunk, or a whole completion, to the output. False means that it is an error."""
    event = parse(data)
    if (token := _plain_text(event)) and not request.logprobs:
        output.add_text(token)
        return True
    choice = at(event, "choices", 0)
    if request.logprobs:
        output.add_scored_text(text(choice, "text"), logprobs.read(at(choice, "logprobs"), request))
    else:
        output.add_text(text(choice, "text"))
    return _add_ending(output, event)


def _add_ending(output: PartialText, event: Any) -> bool:
    if at(event, "error") or at(event, "object") == "error":
        return False
    output.finish_reason = text(event, "choices", 0, "finish_reason") or output.finish_reason
    if usage := at(event, "usage"):
        output.usage = Usage(
            prompt_tokens=count(usage, "prompt_tokens"),
            completion_tokens=count(usage, "completion_tokens"),
            cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens"),
            reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens") or None,
        )
    return True


def _plain_token(event: Any) -> str | None:
    """Return the text of an event that has nothing else, as nearly all do. It is the fast path."""
    try:
        choice = event["choices"][0]
        ((field, token),) = choice["delta"].items()
        if choice.get("finish_reason") or event.get("usage") or "error" in event:
            return None
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    return token if field == "content" and isinstance(token, str) else None


def _plain_text(event: Any) -> str | None:
    """The same for a completion."""
    try:
        choice = event["choices"][0]
        token = choice["text"]
        if choice.get("finish_reason") or event.get("usage") or "error" in event:
            return None
    except (LookupError, TypeError, AttributeError):
        return None
    return token if isinstance(token, str) else None
