"""OpenAI's error objects."""

from starlette.responses import Response

from tokenroom_gateway import http_errors
from tokenroom_gateway.dialects.encoding import overflow_message, refusal_response
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import ContextExceededError, TokenroomError

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    "model_unavailable": "model_not_found",
    "model_not_loaded": "model_not_found",
    "no_model_loaded": "model_not_found",
    "context_exceeded": "context_length_exceeded",
}


def error_response(error: TokenroomError, prompt_field: str = "messages") -> Response:
    return refusal_response({"error": error_object(error, prompt_field)}, error)


def error_object(error: TokenroomError, prompt_field: str = "messages") -> Json:
    status = http_errors.status_of(error)
    message, param = error.message, error.details.get("param")
    if isinstance(error, ContextExceededError):
        message, param = overflow_message(error), "messages"
    # On a 5xx, `invalid_request_error` would stop litellm from retrying.
    kind = "server_error" if status >= 500 else _TYPE_BY_STATUS.get(status, "invalid_request_error")
    return {
        "message": message,
        "type": kind,
        "param": prompt_field if param in ("messages", "embed") else param,
        "code": _CODES.get(error.code, error.code),
    }
