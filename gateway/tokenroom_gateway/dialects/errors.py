"""Writes an error in the shape that each dialect's clients expect."""

from starlette.requests import Request
from starlette.responses import Response

from tokenroom_gateway.caller import caller_of
from tokenroom_gateway.http_errors import headers_of, status_of
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.reply import json_response
from tokenroom_protocol.errors import ContextExceededError, TokenroomError

_OPENAI_PATHS = ("/v1/chat/", "/v1/completions", "/v1/embeddings", "/v1/responses")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_CODES = {
    "model_unavailable": "model_not_found",
    "model_not_loaded": "model_not_found",
    "no_model_loaded": "model_not_found",
    "context_exceeded": "context_length_exceeded",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
}

# Coding agents shorten their history only when they see exactly their vendor's wording.
_OPENAI_OVERFLOW = (
    "This model's maximum context length is {0.ctx} tokens. However, your messages resulted in "
    "{0.prompt_tokens} tokens. Please reduce the length of the messages."
)
_INPUT_OVERFLOW = (
    "This model's maximum context length is {0.ctx} tokens. However, your input has "
    "{0.prompt_tokens} tokens. Please reduce its length."
)
_ANTHROPIC_OVERFLOW = "prompt is too long: {0.prompt_tokens} tokens > {0.ctx} maximum"
_EMBEDDING_OVERFLOW = (
    "This model's maximum context length is {0.ctx} tokens. However, a text in your input has "
    "{0.prompt_tokens} tokens. Please reduce its length, or set `truncate` to true."
)
_OLLAMA_OVERFLOW = "the input length exceeds the context length. "


def error_response(request: Request, error: TokenroomError) -> Response:
    """Return the response for an error, in the dialect of the request's path or headers."""
    path, status = request.scope["path"], status_of(error)
    if path.startswith("/api/"):
        body = ollama_error(error, _overflow_wording(path))
    elif is_anthropic(request) and not path.startswith(_OPENAI_PATHS):
        body = {"type": "error", "error": anthropic_error(error)}
        if hasattr(request.state, "caller"):  # a full server refuses before there is one
            body["request_id"] = caller_of(request).request_id
    else:
        body = {"error": openai_error(error, _prompt_field(path), _overflow_wording(path))}
    if hasattr(request.state, "caller") and caller_of(request).must_not_retry:
        return json_response(body, status, {"X-Should-Retry": "false"})
    return json_response(body, status, headers_of(error))


def _prompt_field(path: str) -> str:
    fields = {"/chat": "messages", "/completion": "prompt", "/rerank": "documents"}
    return next((field for part, field in fields.items() if part in path), "input")


def _overflow_wording(path: str) -> str | None:
    return _EMBEDDING_OVERFLOW if "/embed" in path else None


def is_anthropic(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1/messages") or "anthropic-version" in request.headers


def openai_error(
    error: TokenroomError, prompt_field: str = "messages", overflow: str | None = None
) -> Json:
    """Return OpenAI's error object. `prompt_field` is what the route calls the prompt."""
    status = status_of(error)
    param = "messages" if isinstance(error, ContextExceededError) else error.details.get("param")
    # On a 5xx, `invalid_request_error` would stop litellm from retrying.
    kind = "server_error" if status >= 500 else _OPENAI_TYPES.get(status, "invalid_request_error")
    is_chat = prompt_field in ("messages", "input")
    return {
        "message": _message(error, overflow or (_OPENAI_OVERFLOW if is_chat else _INPUT_OVERFLOW)),
        "type": kind,
        "param": prompt_field if param in ("messages", "embed") else param,
        "code": _OPENAI_CODES.get(error.code, error.code),
    }


def anthropic_error(error: TokenroomError) -> Json:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": kind, "message": _message(error, _ANTHROPIC_OVERFLOW)}


def ollama_error(error: TokenroomError, overflow: str | None = None) -> Json:
    return {"error": _message(error, _OLLAMA_OVERFLOW + (overflow or _OPENAI_OVERFLOW))}


def _message(error: TokenroomError, overflow: str) -> str:
    return overflow.format(error) if isinstance(error, ContextExceededError) else error.message
