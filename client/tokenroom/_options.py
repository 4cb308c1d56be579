"""The keyword arguments of the clients' methods, and the requests that are made from them."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypedDict

from tokenroom_common import audio
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.engine_options import EngineOptions
from tokenroom_protocol.work.transcription import Timestamps, TranscriptionRequest

Messages = str | Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]
Recording = bytes | str | os.PathLike[str] | IO[bytes]


class _GenerationOptions(TypedDict, total=False):
    model: str | None
    max_tokens: int | None
    temperature: float | None
    stop: str | Sequence[str] | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    seed: int | None
    response_format: Mapping[str, Any] | None
    logprobs: bool | None
    top_logprobs: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    grammar: str | None
    engine_options: Mapping[str, Any] | None
    """llama.cpp's other samplers, such as `{"dry_multiplier": 0.8}`."""
    keep_alive_s: float | None
    """For how long a model of the library stays loaded afterwards."""


class ChatOptions(_GenerationOptions, total=False):
    """The keyword arguments of `chat` and `stream`. They mean what they do in OpenAI's API."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


class CompletionOptions(_GenerationOptions, total=False):
    """The keyword arguments of `complete` and `stream_completion`."""

    suffix: str | None
    echo: bool | None


class TranscriptionOptions(TypedDict, total=False):
    """The keyword arguments of `transcribe`."""

    model: str | None
    language: str | None
    """The spoken language, such as `de`. Without it, the model detects it."""
    prompt: str | None
    temperature: float | None
    translate: bool | None
    """Return an English translation instead."""
    timestamps: Timestamps | None
    """`segment` fills the result's `segments`, and `word` its `words` as well."""


def chat_request(messages: Messages, options: ChatOptions, *, stream: bool) -> ChatRequest:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    fields = _checked(options, ChatOptions)
    return ChatRequest.from_payload(fields | {"messages": turns, "stream": stream})


def completion_request(
    prompt: Prompt, options: CompletionOptions, *, stream: bool
) -> CompletionRequest:
    prompt = prompt if isinstance(prompt, str) else list(prompt)
    fields = _checked(options, CompletionOptions)
    return CompletionRequest.from_payload(fields | {"complete": prompt, "stream": stream})


async def transcription_request(
    recording: Recording, options: TranscriptionOptions, limits: Limits
) -> TranscriptionRequest:
    _refuse_unknown(options, TranscriptionOptions)
    request = TranscriptionRequest.from_payload({**options, "transcribe": "-"})
    data = await asyncio.to_thread(_read, recording, limits.audio_bytes + 1)
    return request.model_copy(update={"audio": await audio.pack(data, limits)})


def _read(recording: Recording, most_bytes: int) -> bytes:
    if isinstance(recording, bytes | bytearray | memoryview):
        return bytes(recording)
    if isinstance(recording, str | os.PathLike):
        with Path(recording).open("rb") as file:
            return file.read(most_bytes)
    data = bytearray()
    while block := recording.read(most_bytes - len(data)):  # a pipe may give less at a time
        data += block
    return bytes(data)


def _refuse_unknown(options: Mapping[str, object], known: Any) -> None:
    if unknown := sorted(options.keys() - known.__optional_keys__):
        raise TypeError(f"Unknown option {unknown[0]!r}; tokenroom.{known.__name__} lists them.")


def _checked(options: _GenerationOptions, known: Any) -> dict[str, Any]:
    """Return the options as fields of a request. The wire would ignore a misspelt one."""
    _refuse_unknown(options, known)
    if unknown := sorted({*(options.get("engine_options") or ())} - {*EngineOptions.model_fields}):
        raise TypeError(f"Unknown engine option {unknown[0]!r}; docs/dialects.md lists them.")
    biases = {str(token): bias for token, bias in (options.get("logit_bias") or {}).items()}
    return {**options, "logit_bias": biases}
