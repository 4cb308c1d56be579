"""What answers a request: the one delta, and one result for each kind of request."""

import base64
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from pydantic import field_validator

from tokenroom_protocol.errors import BadRequestError, ModelError, TokenroomError
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.request import ToolCall
from tokenroom_protocol.wire import CamelWire, Natural, Wire


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a streamed answer. The first one also names who answers."""

    content: str = ""
    reasoning: str = ""
    model: str = ""
    node: str = ""
    gpu: str = ""

    # By hand, not pydantic: this runs for every token in every role.
    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        if "reasoning" not in payload and "model" not in payload:
            return cls(text if isinstance(text := payload.get("content"), str) else "")
        return cls(*(v if isinstance(v := payload.get(n), str) else "" for n in _DELTA_FIELDS))

    def to_payload(self) -> dict[str, Any]:
        if self.content and not (self.reasoning or self.model or self.node or self.gpu):
            return {"content": self.content}
        return {name: value for name in _DELTA_FIELDS if (value := getattr(self, name))}


_DELTA_FIELDS = ("content", "reasoning", "model", "node", "gpu")


class Usage(Wire):
    prompt_tokens: Natural = 0
    completion_tokens: Natural = 0
    total_tokens: Natural = 0
    cached_tokens: Natural | None = None
    reasoning_tokens: Natural | None = None


class Result(CamelWire):
    """Who answered, and what it took."""

    model: str = ""
    node: str = ""
    gpu: str = ""
    usage: Usage = Usage()
    attempts: Natural = 1
    elapsed_ms: Natural = 0
    queue_ms: Natural = 0
    first_token_ms: Natural | None = None

    @field_validator("elapsed_ms", mode="before")
    @classmethod
    def _whole_milliseconds(cls, value: object) -> object:
        return round(value) if isinstance(value, float) else value

    @field_validator("gpu", mode="before")
    @classmethod
    def _gpu_as_text(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value


class ChatResult(Result):
    """A whole answer."""

    content: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`; None from a box that does not say."""

    def to_message(self) -> dict[str, Any]:
        """This answer as the assistant's turn, to append to `messages`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["tool_calls"] = [call.to_payload() for call in self.tool_calls]
        return message


class EmbedResult(Result):
    """One vector for each text, in their order."""

    embeddings: list[str]
    """Each is little-endian float32 in base64."""
    identity: ModelIdentity | None = None
    """The model that made them, if its box says."""

    @property
    def dimensions(self) -> int:
        """How many numbers each vector has."""
        return len(self.embeddings[0].rstrip("=")) * 3 // 16 if self.embeddings else 0

    @property
    def vectors(self) -> list[list[float]]:
        packed = map(base64.b64decode, self.embeddings)
        return [list(struct.unpack_from(f"<{len(data) // 4}f", data)) for data in packed]


def pack_vector(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class CountResult(Result):
    """The count is `usage.prompt_tokens`."""

    estimated: bool = False
    """True if the engine cannot count without generating."""


AnyResult = TypeVar("AnyResult", bound=Result)


def read_response(payload: Mapping[str, Any], kind: type[AnyResult]) -> AnyResult | TokenroomError:
    if payload.get("ok") is not True:
        return TokenroomError.from_payload(payload)
    try:
        return kind.from_payload(payload)
    except BadRequestError as error:
        return ModelError(f"The answer is malformed. {error.message}")
