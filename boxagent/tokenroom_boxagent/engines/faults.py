"""Reads an engine's error and says whose fault it is."""

import re
from http import HTTPStatus
from typing import Any

from tokenroom_boxagent.engines.base import EngineCrashError, EngineDownError, PoolFullError
from tokenroom_protocol import errors, jsontext
from tokenroom_protocol.errors import ModelError, ModelNotLoadedError, TokenroomError
from tokenroom_protocol.request import BYTES_PER_TOKEN, ChatRequest, estimate_tokens
from tokenroom_protocol.text import shorten

_PASSING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)

_CRASH = re.compile(
    "error was encountered while running the model|runner (process )?has|^proxy error"
)

# The ways in which engines say that a prompt does not fit, most telling first.
_OVERFLOWS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"maximum context length is (?P<ctx>\d+) tokens.{0,120}?"
        r"(?:contains (?:at least )?|resulted in |has |\()(?P<prompt>\d+) "
        r"(?:input tokens|tokens|in the messages)",
        r"maximum context length is (?P<ctx>\d+) tokens",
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


def classify(status: int, body: bytes, asked: ChatRequest | list[str], ctx: int) -> TokenroomError:
    """`body` is an error response, or an error event inside a 200."""
    fields = _error_fields(body)
    message = _message(fields, status)
    if status == HTTPStatus.OK and isinstance(fields.get("code"), int):
        status = fields["code"]
    if isinstance(fields.get("n_prompt_tokens"), int) and isinstance(fields.get("n_ctx"), int):
        return errors.context_exceeded(fields["n_prompt_tokens"], fields["n_ctx"])
    if message.startswith("Context size has been exceeded"):
        return PoolFullError("The card's context pool ran full.")
    for pattern in _OVERFLOWS:
        if found := pattern.search(f"{message[:2000]} {fields.get('code')}"):
            numbers = {k: int(v) for k, v in found.groupdict().items() if v and len(v) < 10}
            ctx = numbers.get("ctx", ctx)
            prompt = numbers.get("prompt") or max(_estimate(asked), ctx + 1)
            return errors.context_exceeded(prompt, ctx)
    if message == "model is not loaded":  # llama.cpp's router
        return ModelNotLoadedError("The engine no longer has the model in memory.")
    if _CRASH.search(message[:2000]):
        return EngineCrashError(f"The engine crashed: {shorten(message)}.")
    if status in _PASSING:
        return EngineDownError(f"The engine is not serving: {shorten(message)}.")
    return refusal(status, body)


def _estimate(asked: ChatRequest | list[str]) -> int:
    if isinstance(asked, ChatRequest):
        return estimate_tokens(asked)
    return max(len(text.encode()) for text in asked) // BYTES_PER_TOKEN


def refusal(status: int, body: bytes) -> ModelError:
    message = _message(_error_fields(body), status)
    return ModelError(f"The engine said: {shorten(message, 1000)}", {"engineStatus": status})


def _message(fields: dict[str, Any], status: int) -> str:
    return str(fields.get("message") or fields.get("detail") or f"HTTP {status}")


def _error_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = jsontext.parse(body)
    except ValueError:
        fields = body.decode(errors="replace").strip()
    if isinstance(fields, list) and fields:  # Gemini
        fields = fields[0]
    if isinstance(fields, dict) and fields.get("error"):
        fields = fields["error"]
    return fields if isinstance(fields, dict) else {"message": fields}
