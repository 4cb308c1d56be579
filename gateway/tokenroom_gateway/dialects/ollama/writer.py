"""Writes an answer as Ollama's lines of JSON."""

from collections.abc import Sequence
from datetime import UTC, datetime

from tokenroom_gateway.dialects.encoding import GAP, arguments_of, json_line, template, to_json
from tokenroom_gateway.dialects.errors import ollama_error
from tokenroom_gateway.dialects.logprobs import token_list
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta, TokenLogprob
from tokenroom_protocol.work.chat import ChatResult
from tokenroom_protocol.work.generation import CompletionResult

NS_PER_MS = 1_000_000


class LineWriter(Writer[CompletionResult]):
    """Writes for /api/chat, which puts the answer in a `message`, or for /api/generate."""

    stream_type = "application/x-ndjson"

    def __init__(self, model: str | None, *, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._model = model
        self._content_line = self._thinking_line = b""

    def note_fallback(self, model: str) -> None:
        self._model = model
        self._make_templates()

    def write_body(self, result: CompletionResult) -> Json:
        self._model = self._model or result.model
        thinking = result.as_delta().reasoning
        others = _calls(result) | ({"thinking": thinking} if thinking else {})
        return self._fields(result.content, others) | _logprobs(result.logprobs) | _ending(result)

    def without_answer(self, reason: str) -> Json:
        return self._fields("", {}) | {"done": True, "done_reason": reason}

    def write_start(self, model: str) -> bytes:
        self._model = self._model or model
        self._make_templates()
        return b""

    def write_delta(self, delta: Delta) -> bytes:
        lines = self._thinking_line % to_json(delta.reasoning) if delta.reasoning else b""
        if delta.logprobs:
            return lines + json_line(self._fields(delta.content, {}) | _logprobs(delta.logprobs))
        return lines + self._content_line % to_json(delta.content) if delta.content else lines

    def write_keepalive(self) -> bytes:
        return json_line(self._fields("", {}))

    def write_end(self, result: CompletionResult) -> bytes:
        line = json_line(self._fields("", calls)) if (calls := _calls(result)) else b""
        return line + json_line(self._fields("", {}) | _ending(result))

    def write_error(self, error: TokenroomError) -> bytes:
        return json_line(ollama_error(error))

    def _make_templates(self) -> None:
        self._content_line = template(json_line(self._fields(GAP, {})))
        self._thinking_line = template(json_line(self._fields("", {"thinking": GAP})))

    def _fields(self, text: object, others: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        message = {"role": "assistant", "content": text} | others
        answer = {"message": message} if self._is_chat else {"response": text} | others
        return {"model": self._model, "created_at": now, **answer, "done": False}


def _calls(result: CompletionResult) -> Json:
    calls = [
        {
            "id": call.id,
            "function": {"index": n, "name": call.function.name, "arguments": arguments_of(call)},
        }
        for n, call in enumerate(result.tool_calls if isinstance(result, ChatResult) else ())
    ]
    return {"tool_calls": calls} if calls else {}


def _logprobs(entries: Sequence[TokenLogprob] | None) -> Json:
    return {"logprobs": token_list(entries)} if entries else {}


def _ending(result: CompletionResult) -> Json:
    reading_ms, writing_ms = result.phases_ms
    return {
        "done": True,
        "done_reason": "length" if result.finish_reason == "length" else "stop",
        "total_duration": result.elapsed_ms * NS_PER_MS,
        "load_duration": 0,
        "prompt_eval_count": result.usage.prompt_tokens,
        "eval_count": result.usage.completion_tokens,
        "prompt_eval_duration": reading_ms * NS_PER_MS,
        "eval_duration": writing_ms * NS_PER_MS,
    }
