"""Writes a completion as llama-server's own routes do."""

from tokenroom_gateway.dialects.encoding import GAP, event, template, to_json
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.dialects.logprobs import token_list
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import Writer
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.generation import CompletionResult

_TEXT_EVENT = template(event({"index": 0, "content": GAP, "stop": False}))


class LlamaWriter(Writer[CompletionResult]):
    def __init__(self, response_fields: list[str]) -> None:
        """`response_fields` are the paths to keep, such as `timings/prompt_n`, or none for all."""
        self._response_fields = response_fields

    def write_body(self, result: CompletionResult) -> Json:
        fields = _ending(result) | {"content": result.content}
        if result.logprobs:
            fields["completion_probabilities"] = token_list(result.logprobs)
        return self._wanted(fields)

    def write_start(self, model: str) -> bytes:
        return b""

    def write_delta(self, delta: Delta) -> bytes:
        if not delta.logprobs:
            return _TEXT_EVENT % to_json(delta.content)
        fields = {"content": delta.content, "completion_probabilities": token_list(delta.logprobs)}
        return event({"index": 0, "stop": False} | fields)

    def write_keepalive(self) -> bytes:
        return self.write_delta(Delta())

    def write_end(self, result: CompletionResult) -> bytes:
        return event(self._wanted(_ending(result) | {"content": ""}))

    def write_error(self, error: TokenroomError) -> bytes:
        return event({"error": openai_error(error, "prompt")})

    def _wanted(self, fields: Json) -> Json:
        if not self._response_fields:
            return fields
        by_path = fields | {f"timings/{name}": value for name, value in fields["timings"].items()}
        return {path: by_path[path] for path in self._response_fields if path in by_path}


def _ending(result: CompletionResult) -> Json:
    usage, cached = result.usage, result.usage.cached_tokens or 0
    reading_ms, writing_ms = result.phases_ms
    return {
        "index": 0,
        "model": result.model,
        "stop": True,
        "stop_type": "limit" if result.finish_reason == "length" else "eos",
        "truncated": False,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_predicted": usage.completion_tokens,
        "tokens_cached": usage.total_tokens,
        "timings": {"cache_n": cached}
        | _timing("prompt", max(usage.prompt_tokens - cached, 0), reading_ms)
        | _timing("predicted", usage.completion_tokens, writing_ms),
    }


def _timing(phase: str, tokens: int, milliseconds: int) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": float(milliseconds),
        f"{phase}_per_token_ms": milliseconds / max(tokens, 1),
        f"{phase}_per_second": 1000 * tokens / milliseconds,
    }
