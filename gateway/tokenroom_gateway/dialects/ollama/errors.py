"""Ollama's errors, which are one string."""

from starlette.responses import Response

from tokenroom_gateway.dialects.encoding import overflow_message, refusal_response
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import ContextExceededError, TokenroomError


def error_response(error: TokenroomError) -> Response:
    return refusal_response(error_body(error), error)


def error_body(error: TokenroomError) -> Json:
    if isinstance(error, ContextExceededError):
        # Ollama's own words first, then those that coding agents look for.
        return {"error": f"the input length exceeds the context length. {overflow_message(error)}"}
    return {"error": error.message}
