"""Chat: the one request that every dialect translates to and every engine from, and its result."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, field_validator

from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import Flag, Integer, Name, Number, Text, Wire
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Delta, Demand, PromptPart, Result, Work

DEFAULT_MAX_TOKENS = 512
DEFAULT_TEMPERATURE = 0.7
REST_OF_CONTEXT = -1
_TOKENS_PER_TURN = 5
_TOKENS_PER_IMAGE = 800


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


class ChatMessage(Wire):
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

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, str):
            return [self.content]
        return [part["text"] for part in self.content if part["type"] == "text"]

    @property
    def images(self) -> list[str]:
        """The `data:` URLs of its images."""
        if isinstance(self.content, str):
            return []
        return [part["image_url"]["url"] for part in self.content if part["type"] != "text"]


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


class ChatResult(Result):
    """A whole answer."""

    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`; None from a box that does not say."""

    def as_delta(self) -> Delta:
        return Delta(self.content, self.reasoning or "")

    def to_message(self) -> dict[str, Any]:
        """Return this answer as the assistant's turn, to append to `messages`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.to_payload() for call in self.tool_calls]
        return message


class ChatRequest(Work[ChatResult]):
    """A conversation to answer. The box fills in the options that are left at None."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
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

    @property
    def streams(self) -> bool:
        return self.stream

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    def demand(self) -> Demand:
        tokens = estimate_tokens(self)
        tools = ["tools"] if self.tools and self.tool_choice != "none" else []
        vision = ["vision"] if any(turn.images for turn in self.messages) else []
        return Demand(frozenset(tools + vision), tokens, tokens, self.max_tokens, self.wants_json)

    def prompt_parts(self) -> Iterator[PromptPart]:
        if self.tools:
            tools = orjson.dumps([tool.to_payload() for tool in self.tools]).decode()
            yield PromptPart(tools, is_preamble=True)
        for turn in self.messages:
            text = "".join([*turn.texts, *map(repr, turn.tool_calls or ())])
            yield PromptPart(text, (turn.role, *turn.images), is_preamble=turn.role == "system")


def estimate_tokens(request: ChatRequest) -> int:
    """Estimate the size of a prompt that no engine has counted."""
    size = sum(len(orjson.dumps(tool.to_payload())) for tool in request.tools or ())
    tokens = _TOKENS_PER_TURN * len(request.messages)
    for turn in request.messages:
        tokens += _TOKENS_PER_IMAGE * len(turn.images)
        calls = [call.function.name + call.function.arguments for call in turn.tool_calls or ()]
        size += sum(len(text.encode()) for text in turn.texts + calls)
    return tokens + size // BYTES_PER_TOKEN


def pool_demand(prompt: float, max_tokens: int | None, pool: int, usual_output: float = 0) -> int:
    """Return how many tokens of a shared context to reserve for a request.

    Most answers stop far short of `max_tokens`, so not all of that is reserved.
    """
    output = max(2 * usual_output, min(pool / 16, DEFAULT_MAX_TOKENS))
    if max_tokens is not None and max_tokens != REST_OF_CONTEXT:
        output = min(output, max_tokens)
    return min(round(prompt + output), pool)
