"""The errors that engines cause, and how we recognise them in each engine's own wording."""

import re
from http import HTTPStatus
from typing import Any

from tokenroom_protocol import errors, json_text
from tokenroom_protocol.errors import BoxOfflineError, ModelError, TokenroomError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import BYTES_PER_TOKEN
from tokenroom_protocol.work.generation import REST_OF_CONTEXT, Generation

_TEMPORARY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)

_CRASH = re.compile(
    "error was encountered while running the model|runner (process )?has|^proxy error"
    "|(llama-server|runner) process (has terminated|no longer running)"
    "|error reading llama-server response"
)
# Ollama could not start the llama-server that it runs a model in.
_NO_START = re.compile(
    "error starting llama-server|timed out waiting for llama.(server|runner) to start"
    "|llama-server (startup failed|reported out-of-memory during startup)"
)

_BAD_PICTURE = re.compile(
    "failed to (load|decode|process) image|cannot identify image|image: unknown format"
    "|(invalid|unsupported) image",
    re.IGNORECASE,
)

# The ways in which engines say that a prompt does not fit, most telling first.
_OVERFLOWS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"maximum context length is (?P<ctx>\d+) tokens.{0,120}?"
        r"(?:contains (?:at least )?|resulted in |has |\()(?P<prompt>\d+) "
        r"(?:input tokens|tokens|in the messages)",
        r"maximum context length is (?P<ctx>\d+) tokens",
        r"context length of (?P<ctx>\d+) tokens.{0,80}?(?P<prompt>\d+) tokens from the input",
        r"(?:input|request)(?: length)? \((?P<prompt>\d+) tokens\) (?:exceeds|is longer than)"
        r"[^(]{0,60}\((?P<ctx>\d+) tokens\)",
        r"n_prompt_tokens\W+(?P<prompt>\d+)\W+n_ctx\W+(?P<ctx>\d+)",
        r"n_keep\W+(?P<prompt>\d+)\W+>= n_ctx\W+(?P<ctx>\d+)",
        r"Trying to keep the first (?P<prompt>\d+) tokens(?:.{0,160}?only (?P<ctx>\d+) tokens)?",
        r"(?:input token count|prompt tokens) \((?P<prompt>\d+)\) (?:exceeds|cannot be greater)"
        r"[^(]{0,60}\((?P<ctx>\d+)\)",
        r"input \((?P<prompt>\d+) tokens\) is too large to process.{0,80}?size: (?P<ctx>\d+)",
        r"prompt is too long: (?P<prompt>\d+) tokens > (?P<ctx>\d+)",
        r"context_length_exceeded|ContextWindowExceededError|input is too large to process"
        r"|(?:exceeds?|longer than|greater than) the (?:available |model's maximum )?context",
    )
]


_OUTPUT_LIMIT = re.compile(
    r"\d (?:tokens )?(?:in|for) the (?:completion|output)|requested \d+ output tokens"
    r"|max_(?:new_|completion_|output_)?tokens\b.{0,60}?"
    r"(?:too large|exceed|greater than|must be (?:<=|less|at most)|\d > \d)",
    re.IGNORECASE,
)


class EngineDownError(BoxOfflineError):
    """The engine failed, through no fault of the request: another card may well succeed."""


class EngineCrashError(EngineDownError):
    """The engine took the request and then broke the connection."""


class PoolFullError(BoxOfflineError):
    """The requests running together outgrew a KV pool that they share."""


class OutputLimitError(Exception):
    """The engine refused a request's `max_tokens` as more than it can give."""

    def __init__(self, fallback: TokenroomError) -> None:
        self.fallback = fallback
        """What the caller is told if a lower limit does not help."""


def classify_generation(status: int, body: bytes, request: Generation[Any], ctx: int) -> Exception:
    """Like `classify`, but also recognise a prompt that fits, with a `max_tokens` that does not."""
    error = classify(status, body, request, ctx)
    has_limit = request.max_tokens not in (None, REST_OF_CONTEXT, 1)
    blames_limit = _OUTPUT_LIMIT.search(_message(_error_fields(body), status)[:2000])
    if has_limit and blames_limit and isinstance(error, errors.ContextExceededError | ModelError):
        return OutputLimitError(error)
    return error


def classify(
    status: int, body: bytes, sent: Generation[Any] | list[str], ctx: int
) -> TokenroomError:
    """Return our error for an error response, or for an error event inside a 200."""
    fields = _error_fields(body)
    message = _message(fields, status)
    if status == HTTPStatus.OK and isinstance(fields.get("code"), int):
        status = fields["code"]
    if isinstance(fields.get("n_prompt_tokens"), int) and isinstance(fields.get("n_ctx"), int):
        return errors.context_exceeded(fields["n_prompt_tokens"], fields["n_ctx"])
    if message.startswith("Context size has been exceeded"):
        return PoolFullError("The card's context pool ran full.", {"poolFull": True})
    for pattern in _OVERFLOWS:
        if found := pattern.search(f"{message[:2000]} {fields.get('code')}"):
            numbers = {k: int(v) for k, v in found.groupdict().items() if v and len(v) < 10}
            ctx = numbers.get("ctx", ctx)
            prompt = numbers.get("prompt") or max(_estimate(sent), ctx + 1)
            return errors.context_exceeded(prompt, ctx)
    if message == "model is not loaded":  # llama.cpp's router
        return errors.ModelNotLoadedError("The engine no longer has the model in memory.")
    if _BAD_PICTURE.search(message[:2000]):
        advice = f"The engine cannot read a picture: {shorten(message)}. Send a whole PNG or JPEG."
        return errors.BadRequestError(advice, {"param": "messages"})
    if _CRASH.search(message[:2000]):
        return EngineCrashError(f"The engine crashed: {shorten(message)}.")
    if status in _TEMPORARY or _NO_START.search(message[:2000]):
        return EngineDownError(f"The engine is not serving: {shorten(message)}.")
    return refusal(status, body)


def _estimate(sent: Generation[Any] | list[str]) -> int:
    if isinstance(sent, Generation):
        return sent.demand().prompt_tokens
    return max(len(text.encode()) for text in sent) // BYTES_PER_TOKEN


def unloaded(name: str) -> errors.ModelNotLoadedError:
    return errors.ModelNotLoadedError(f"The engine no longer has {name!r} in memory.")


def refusal(status: int, body: bytes) -> ModelError:
    message = _message(_error_fields(body), status)
    return ModelError(f"The engine said: {shorten(message, 1000)}", {"engineStatus": status})


def _message(fields: dict[str, Any], status: int) -> str:
    return str(fields.get("message") or fields.get("detail") or f"HTTP {status}")


def _error_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json_text.parse(body)
    except ValueError:
        fields = body.decode(errors="replace").strip()
    if isinstance(fields, list) and fields:  # Gemini
        fields = fields[0]
    if isinstance(fields, dict) and fields.get("error"):
        fields = fields["error"]
    return fields if isinstance(fields, dict) else {"message": fields}
