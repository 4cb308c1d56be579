"""Writes an answer as Ollama's lines of JSON."""

from datetime import UTC, datetime

from tokenroom_gateway.dialects.encoding import GAP, arguments_of, json_line, template, to_json
from tokenroom_gateway.dialects.errors import ollama_error
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatResult

NS_PER_MS = 1_000_000


class LineWriter(Writer):
    """Writes for /api/chat, which puts the answer in a `message`, or for /api/generate."""

    stream_type = "application/x-ndjson"

    def __init__(self, model: str | None, *, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._model = model
        self._content_line = self._thinking_line = b""

    def write_body(self, result: ChatResult) -> Json:
        self._model = self._model or result.model
        others = _calls(result) | ({"thinking": result.reasoning} if result.reasoning else {})
        return self._fields(result.content, others) | _ending(result)

    def without_answer(self, reason: str) -> Json:
        return self._fields("", {}) | {"done": True, "done_reason": reason}

    def write_start(self, model: str) -> bytes:
        self._model = self._model or model
        self._content_line = template(json_line(self._fields(GAP, {})))
        self._thinking_line = template(json_line(self._fields("", {"thinking": GAP})))
        return b""

    def write_delta(self, delta: Delta) -> bytes:
        lines = self._thinking_line % to_json(delta.reasoning) if delta.reasoning else b""
        return lines + self._content_line % to_json(delta.content) if delta.content else lines

    def write_keepalive(self) -> bytes:
        return json_line(self._fields("", {}))

    def write_end(self, result: ChatResult) -> bytes:
        calls = json_line(self._fields("", _calls(result))) if result.tool_calls else b""
        return calls + json_line(self._fields("", {}) | _ending(result))

    def write_error(self, error: TokenroomError) -> bytes:
        return json_line(ollama_error(error))

    def _fields(self, text: object, others: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        message = {"role": "assistant", "content": text} | others
        answer = {"message": message} if self._is_chat else {"response": text} | others
        return {"model": self._model, "created_at": now, **answer, "done": False}


def _calls(result: ChatResult) -> Json:
    calls = [
        {
            "id": call.id,
            "function": {"index": n, "name": call.function.name, "arguments": arguments_of(call)},
        }
        for n, call in enumerate(result.tool_calls)
    ]
    return {"tool_calls": calls} if calls else {}


def _ending(result: ChatResult) -> Json:
    first_token_ms = result.queue_ms if result.first_token_ms is None else result.first_token_ms
    return {
        "done": True,
        "done_reason": "length" if result.finish_reason == "length" else "stop",
        "total_duration": result.elapsed_ms * NS_PER_MS,
        "load_duration": 0,
        "prompt_eval_count": result.usage.prompt_tokens,
        "eval_count": result.usage.completion_tokens,
        # Never 0, because clients divide by them.
        "prompt_eval_duration": max(first_token_ms - result.queue_ms, 1) * NS_PER_MS,
        "eval_duration": max(result.elapsed_ms - first_token_ms, 1) * NS_PER_MS,
    }
