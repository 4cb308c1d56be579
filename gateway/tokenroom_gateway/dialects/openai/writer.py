"""Writes an answer as a chat completion or its chunks."""

import re
import time
from collections.abc import Sequence

from starlette.requests import Request

from tokenroom_gateway.choices import Choices, index_of
from tokenroom_gateway.dialects.encoding import (
    GAP,
    event,
    finish_reason_of,
    new_id,
    template,
    to_json,
)
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.dialects.logprobs import token_list
from tokenroom_gateway.dialects.tools import ToolSet, text_of
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta, TokenLogprob, Usage
from tokenroom_protocol.work.chat import ChatResult, ToolCall

DONE = b"data: [DONE]\n\n"
# Clients read reasoning under either name, so most get both. Zed and Kimi Code would show it twice,
# and Rust programs that alias the two names fail on it. Those often send no User-Agent.
_TAKES_ONE_NAME = re.compile(r"$|zed\b|kimi|goose", re.IGNORECASE)
_ROLE = {"role": "assistant", "content": ""}


class ChatCompletionWriter(Writer[Choices[ChatResult]]):
    keepalive_before_start = b": waiting\n\n"  # the SDKs take the model from the first chunk

    def __init__(
        self, tools: ToolSet, *, include_usage: bool, include_reasoning: bool, legacy_calls: bool
    ) -> None:
        self._tools = tools
        self._include_usage = include_usage
        self._include_reasoning = include_reasoning
        self._legacy_calls = legacy_calls
        self._head: Json = {"id": new_id("chatcmpl-"), "created": int(time.time())}
        self._content_chunk = self._reasoning_chunk = b""
        self._reasoning_names: tuple[str, ...] = ("reasoning_content",)
        self._begun = {0}
        """The choices whose first chunk, which has the role, has been written."""

    def adapt_to(self, request: Request) -> None:
        if not _TAKES_ONE_NAME.match(request.headers.get("user-agent", "")):
            self._reasoning_names = ("reasoning_content", "reasoning")

    def write_body(self, choices: Choices[ChatResult]) -> Json:
        return self._head | {
            "object": "chat.completion",
            "model": choices.model,
            "choices": [self._choice(*numbered) for numbered in enumerate(choices.results)],
            "usage": usage_object(choices.usage),
        }

    def write_start(self, model: str) -> bytes:
        self._set_model(model)
        return self._chunk(_ROLE)

    def write_delta(self, delta: Delta) -> bytes:
        if delta.model and delta.model != self._head["model"]:
            self._set_model(delta.model)
        reasoning = delta.reasoning if self._include_reasoning else ""
        if delta.logprobs or type(delta) is not Delta:
            return self._write_slowly(index_of(delta), delta, reasoning)
        chunks = self._content_chunk % to_json(delta.content) if delta.content else b""
        if not reasoning:
            return chunks
        return self._reasoning_chunk % ((to_json(reasoning),) * len(self._reasoning_names)) + chunks

    def write_keepalive(self) -> bytes:
        return self._chunk({})

    def write_end(self, choices: Choices[ChatResult]) -> bytes:
        events = [self._ending(*numbered) for numbered in enumerate(choices.results)]
        if self._include_usage:
            events.append(event(self._head | {"choices": [], "usage": usage_object(choices.usage)}))
        return b"".join(events) + DONE

    def write_error(self, error: TokenroomError) -> bytes:
        return event({"error": openai_error(error)})

    def _choice(self, index: int, result: ChatResult) -> Json:
        message: Json = {"role": "assistant", "content": result.content, "refusal": None}
        if result.tool_calls:
            message["content"] = result.content or None
            if self._legacy_calls:
                message["function_call"] = result.tool_calls[0].function.to_payload()
            else:
                message["tool_calls"] = [self._call(call) for call in result.tool_calls]
        if result.reasoning and self._include_reasoning:
            message |= dict.fromkeys(self._reasoning_names, result.reasoning)
        return {
            "index": index,
            "message": message,
            "logprobs": _logprobs(result.logprobs),
            "finish_reason": self._finish_reason(result),
        }

    def _write_slowly(self, index: int, delta: Delta, reasoning: str) -> bytes:
        """Write a delta for which the templates have no room."""
        chunks = self._begin(index)
        if reasoning:
            chunks += self._chunk(dict.fromkeys(self._reasoning_names, reasoning), index)
        if delta.content or delta.logprobs:
            logprobs = _logprobs(delta.logprobs)
            chunks += self._chunk({"content": delta.content}, index, logprobs=logprobs)
        return chunks

    def _begin(self, index: int) -> bytes:
        is_new = index not in self._begun
        self._begun.add(index)
        return self._chunk(_ROLE, index) if is_new else b""

    def _ending(self, index: int, result: ChatResult) -> bytes:
        deltas: list[Json]
        if self._legacy_calls:
            deltas = [{"function_call": c.function.to_payload()} for c in result.tool_calls[:1]]
        else:
            deltas = [
                {"tool_calls": [self._call(call) | {"index": number}]}
                for number, call in enumerate(result.tool_calls)
            ]
        calls = b"".join(self._chunk(delta, index) for delta in deltas)
        last = self._chunk({}, index, finish_reason=self._finish_reason(result))
        return self._begin(index) + calls + last

    def _set_model(self, model: str) -> None:
        self._head |= {"object": "chat.completion.chunk", "model": model}
        self._content_chunk = template(self._chunk({"content": GAP}))
        self._reasoning_chunk = template(self._chunk(dict.fromkeys(self._reasoning_names, GAP)))

    def _chunk(self, delta: Json, index: int = 0, **others: object) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": None} | others
        return event(self._head | {"choices": [choice]})

    def _call(self, call: ToolCall) -> Json:
        if not self._tools.called_tool(call).takes_text:
            return call.to_payload()
        custom = {"name": call.function.name, "input": text_of(call)}
        return {"id": call.id, "type": "custom", "custom": custom}

    def _finish_reason(self, result: ChatResult) -> str:
        reason = finish_reason_of(result)
        return "function_call" if self._legacy_calls and reason == "tool_calls" else reason


def _logprobs(entries: Sequence[TokenLogprob] | None) -> Json | None:
    return {"content": token_list(entries), "refusal": None} if entries else None


def usage_object(usage: Usage) -> Json:
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return counts
