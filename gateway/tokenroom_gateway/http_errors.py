"""Gives each error its HTTP status and headers, which are the same in every dialect."""

from tokenroom_protocol.errors import ModelError, ModelUnavailableError, TokenroomError

_STATUS_BY_CODE = {
    "bad_request": 400,
    "context_exceeded": 400,
    "forbidden": 403,
    "model_unavailable": 404,
    "model_not_loaded": 404,
    "no_model_loaded": 404,
    "overloaded": 429,
    "cancelled": 499,
    "box_offline": 503,
    "unreachable": 503,
    "timeout": 504,
}


class HttpError(TokenroomError):
    """An error that exists only over HTTP, and so carries its own status."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def status_of(error: TokenroomError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ModelError) and error.engine_status in (400, 422):
        return 400  # the engine blames the request, so an SDK should not try it again
    return _STATUS_BY_CODE.get(error.code, 502)


def headers_of(error: TokenroomError) -> dict[str, str]:
    """Return the headers that tell a client what to do about an error."""
    status = status_of(error)
    if status == 401:
        return {"WWW-Authenticate": "Bearer"}
    if isinstance(error, ModelUnavailableError) and error.lost_boxes:
        # OpenAI's and Anthropic's SDKs retry a 404 only with this header.
        return {"X-Should-Retry": "true", "Retry-After": "5"}
    return {"Retry-After": "1"} if status == 429 or error.code == "overloaded" else {}
