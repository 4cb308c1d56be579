"""Anthropic's error objects."""

from starlette.responses import Response

from tokenroom_gateway import http_errors
from tokenroom_gateway.dialects.encoding import refusal_response
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import ContextExceededError, TokenroomError

_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_response(error: TokenroomError) -> Response:
    return refusal_response({"type": "error", "error": error_object(error)}, error)


def error_object(error: TokenroomError) -> Json:
    status, message = http_errors.status_of(error), error.message
    if isinstance(error, ContextExceededError):
        # Coding agents shorten their history only when they see exactly this wording.
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.ctx} maximum"
    kind = _TYPE_BY_STATUS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": kind, "message": message}
