"""Chat: the one request that every dialect translates to and every engine from, and its result."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, field_validator

from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import Flag, Name, Text, Wire
from tokenroom_protocol.work.base import (
    BYTES_PER_TOKEN,
    Continues,
    Delta,
    Demand,
    PromptPart,
)
from tokenroom_protocol.work.generation import CompletionResult, Generation

_TOKENS_PER_TURN = 5
_TOKENS_PER_IMAGE = 800
_UNTYPED_DATA = ("data:;", "data:application/octet-stream;", "data:binary/octet-stream;")
_TEXT, _JSON = frozenset({Continues.TEXT}), frozenset({Continues.TEXT, Continues.JSON})
# With these, a client could replace the prompt that we have measured, or run a template of its own.
_TEMPLATE_INPUTS = {
    *("chat_template", "messages", "conversation", "tools", "tokenize", "bos_token", "eos_token"),
    *("add_generation_prompt", "continue_final_message"),
}


class FunctionCall(Wire):
    name: Name
    arguments: Text = "{}"
    """A JSON object, as text."""

    @field_validator("name", mode="before")
    @classmethod
    def _some_name(cls, name: object) -> object:
        return "unknown" if name == "" else name  # clients replay a model's broken call

    @field_validator("arguments", mode="before")
    @classmethod
    def _object_as_text(cls, value: object) -> object:
        is_json = isinstance(value, dict | list | int | float)
        return orjson.dumps(value).decode() if is_json else value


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
            if url.startswith(_UNTYPED_DATA):  # the box goes by a picture's content anyway
                url = f"data:image/png;{url.partition(';')[2]}"
            # An engine would fetch any other address, from inside the box's network.
            if not url.startswith("data:image/"):
                raise ValueError("an image must be a data:image/... URL; boxes fetch no address")
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "text" | "image_url" as kind}:
            raise ValueError(f"a part of type {kind!r} needs its `{kind}`")
        case {"type": str(kind)}:
            raise ValueError(f"parts of type {shorten(kind, 40)!r} cannot be served")
    raise ValueError("each part should be an object with a `type`")


def joined(*contents: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return several turns' contents as one turn's."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(str(content) for content in contents if content)
    lists = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents if c]
    return [part for parts in lists for part in parts]


class Function(Wire):
    name: Name
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: Flag | None = None


class Tool(Wire):
    type: Literal["function"] = "function"
    function: Function


class ChatResult(CompletionResult):
    """A whole answer."""

    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)  # `[]` would be deep-copied

    def as_delta(self) -> Delta:
        return Delta(self.content, self.reasoning or "", logprobs=tuple(self.logprobs or ()))

    def to_message(self) -> dict[str, Any]:
        """Return this answer as the assistant's turn, to append to `messages`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.to_payload() for call in self.tool_calls]
        return message


class ChatRequest(Generation[ChatResult]):
    """A conversation to answer."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: Flag | None = None
    reasoning_effort: Name | None = None
    chat_template_kwargs: dict[Name, Any] | None = None
    """Variables for the chat template. An engine that takes none goes without them."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_switches(cls, variables: dict[str, Any] | None) -> dict[str, Any] | None:
        if reserved := sorted(_TEMPLATE_INPUTS.intersection(variables or ())):
            raise ValueError(f"`{reserved[0]}` is the engine's to set; leave it out")
        return variables or None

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
    def forces_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in (None, "auto", "none")

    @property
    def has_images(self) -> bool:
        return any(not isinstance(turn.content, str) and turn.images for turn in self.messages)

    def demand(self) -> Demand:
        tokens = estimate_tokens(self)
        tools = ["tools"] if self.tools and self.tool_choice != "none" else []
        vision = ["vision"] if self.has_images else []
        continues = _JSON if self.wants_json else _TEXT
        # An engine would match a grammar from its start again, in the middle of the answer.
        needed = None if self.grammar else continues
        return Demand(frozenset(tools + vision), tokens, tokens, self.max_tokens, needed)

    def prompt_parts(self) -> Iterator[PromptPart]:
        if self.tools:
            tools = orjson.dumps([tool.to_payload() for tool in self.tools]).decode()
            yield PromptPart(tools, is_preamble=True)
        for turn in self.messages:
            calls = [
                f"{c.id} {c.function.name}({c.function.arguments})" for c in turn.tool_calls or ()
            ]
            text = "".join(turn.texts + calls)
            yield PromptPart(text, (turn.role, *turn.images), is_preamble=turn.role == "system")


def estimate_tokens(request: ChatRequest) -> int:
    """Estimate the size of a prompt that no engine has counted."""
    size, tokens = 0, _TOKENS_PER_TURN * len(request.messages)
    for tool in request.tools or ():
        size += len(orjson.dumps(tool.to_payload()))
    for turn in request.messages:
        if isinstance(content := turn.content, str):
            size += len(content.encode())
        else:
            size += len("".join(turn.texts).encode())
            tokens += _TOKENS_PER_IMAGE * len(turn.images)
        for call in turn.tool_calls or ():
            size += len((call.function.name + call.function.arguments).encode())
    return tokens + size // BYTES_PER_TOKEN


def with_begun_answer(request: ChatRequest, content: str, reasoning: str) -> ChatRequest:
    """Return the request with this text as the assistant's unfinished last turn."""
    *turns, last = request.messages
    # If the caller began the answer itself, extend that turn. Otherwise add one.
    if last.role != "assistant" or not isinstance(last.content, str):
        turns, last = request.messages, ChatMessage(role="assistant")
    reasoning = (last.reasoning_content or "") + reasoning
    answer = ChatMessage(
        role="assistant", content=f"{last.content}{content}", reasoning_content=reasoning or None
    )
    return request.model_copy(update={"messages": [*turns, answer]})
