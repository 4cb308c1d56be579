"""The one chat request that every dialect translates to and every engine from."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, field_validator

from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS, Flag, Integer, Name, Natural, Number, Text, Wire

DEFAULT_MAX_TOKENS = 512
DEFAULT_TEMPERATURE = 0.7
REST_OF_CONTEXT = -1
BYTES_PER_TOKEN = 4
_TOKENS_PER_TURN = 5
_TOKENS_PER_IMAGE = 800

# What a held request costs beyond its text, so that a byte limit also bounds tiny ones.
_BOOKKEEPING_BYTES = 1024


class FunctionCall(Wire):
    name: Name
    arguments: Text = "{}"
    """A JSON object, as text."""

    @field_validator("arguments", mode="before")
    @classmethod
    def _object_as_text(cls, value: object) -> object:
        return orjson.dumps(value).decode() if isinstance(value, dict) else value


class ToolCall(Wire):
    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Wire):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    """A list only when there are images among the parts."""
    name: Text | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: Text | None = None
    reasoning_content: Text | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _plain_content(cls, content: object) -> object:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("should be a string or a list of parts")
        parts = [_content_part(part) for part in content]
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        return parts


def _content_part(part: object) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            # An engine would fetch any other address, from inside the box's network.
            if not url.startswith("data:image/"):
                raise ValueError("an image must be a data:image/... URL; boxes fetch no address")
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "text" | "image_url" as kind}:
            raise ValueError(f"a part of type {kind!r} needs its `{kind}`")
        case {"type": str(kind)}:
            raise ValueError(f"parts of type {shorten(kind, 40)!r} cannot be served")
    raise ValueError("each part should be an object with a `type`")


class Function(Wire):
    name: Name
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: Flag | None = None


class Tool(Wire):
    type: Literal["function"] = "function"
    function: Function


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class Ask(Wire):
    """What every kind of request has."""

    model: Name | None = None
    requester: Name | None = Field(default=None, exclude=True)
    """Who a peer asks for. Waiting requests take turns by it. It travels no further than that."""
    trace_id: Name | None = Field(default=None, exclude=True)
    """The `requestId` to send it under, for an asker that logs it. It must be unique."""

    @field_validator("requester", "trace_id", mode="before")
    @classmethod
    def _ours_or_none(cls, name: object) -> object:
        """A program of the base protocol may mean something else by the field."""
        return name[:NAME_CHARS] or None if isinstance(name, str) else None


class ChatRequest(Ask):
    """An option left at None is filled in last, by the box."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    stream: Flag = False
    max_tokens: Integer | None = None
    temperature: Annotated[Number, Field(ge=0)] | None = None
    stop: Annotated[list[Text], Field(fail_fast=True)] | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: Flag | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    top_k: Integer | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repeat_penalty: Number | None = None
    seed: Integer | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Name | None = None

    @field_validator("model", mode="before")
    @classmethod
    def _empty_is_unnamed(cls, model: object) -> object:
        return None if model == "" else model

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_tokens")
    @classmethod
    def _some_tokens(cls, count: int | None) -> int | None:
        if count is not None and count < 1 and count != REST_OF_CONTEXT:
            raise ValueError("should be at least 1, or -1 for the rest of the context")
        return count

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_tool_choice(cls, choice: object) -> object:
        match choice:
            case "auto" | "none" | "required":
                return choice
            case {"function": {"name": str(name)}}:
                return {"type": "function", "function": {"name": name}}
        raise ValueError("should be 'auto', 'none', 'required' or a function with a name")


class Resume(Wire):
    seq: Natural | None = Field(default=None, alias="resumeFrom")
    """The first chunk that the sender lacks; None makes the request a new one."""

    @classmethod
    def seq_in(cls, payload: Mapping[str, Any]) -> int | None:
        seq = payload.get("resumeFrom")
        return (
            seq if seq is None or (type(seq) is int and not seq) else cls.from_payload(payload).seq
        )


def estimate_tokens(request: ChatRequest) -> int:
    """The prompt's size where no engine has counted it."""
    size = sum(len(orjson.dumps(tool.to_payload())) for tool in request.tools or ())
    tokens = _TOKENS_PER_TURN * len(request.messages)
    for turn in request.messages:
        parts = turn.content if isinstance(turn.content, list) else [{"text": turn.content}]
        texts = [str(part["text"]) for part in parts if "text" in part]
        tokens += _TOKENS_PER_IMAGE * (len(parts) - len(texts))
        texts += [call.function.name + call.function.arguments for call in turn.tool_calls or ()]
        size += sum(len(text.encode()) for text in texts)
    return tokens + size // BYTES_PER_TOKEN


def pool_demand(prompt: float, max_tokens: int | None, pool: int, usual_output: float = 0) -> int:
    """The part of a shared context to keep for a request. Most stop far short of their limit."""
    output = max(2 * usual_output, min(pool / 16, DEFAULT_MAX_TOKENS))
    if max_tokens is not None and max_tokens != REST_OF_CONTEXT:
        output = min(output, max_tokens)
    return min(round(prompt + output), pool)


def weigh(payload: Mapping[str, Any], limits: Limits) -> int:
    """The bytes that holding a request costs. Refuses one that could not travel on."""
    try:
        data = orjson.dumps(payload)
    except TypeError as error:
        raise BadRequestError(f"The request cannot be written as JSON: {error}.") from None
    if len(data) > limits.payload_bytes:
        raise BadRequestError(
            f"The request has {len(data)} bytes but only {limits.payload_bytes} fit "
            "(limit frame_bytes, less envelope_bytes). Send less at once."
        )
    json_text.check_depth([payload], data + b"[", limits.json_depth)  # the frame is one level more
    return len(data) + _BOOKKEEPING_BYTES


def check_request_id(request_id: str, limits: Limits) -> None:
    if len(orjson.dumps(request_id)) > limits.request_id_bytes:
        raise BadRequestError(
            f"`requestId` is too long (limit request_id_bytes: {limits.request_id_bytes}).",
            {"param": "requestId"},
        )
