"""What chats and completions share: the options for writing text, and the text that results."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, field_validator

from tokenroom_protocol.wire import Flag, Integer, Natural, Number, Text, Wire
from tokenroom_protocol.work.base import Delta, Result, TokenLogprob, Work
from tokenroom_protocol.work.engine_options import EngineOptions

DEFAULT_MAX_TOKENS = 512
DEFAULT_TEMPERATURE = 0.7
REST_OF_CONTEXT = -1
MOST_TOP_LOGPROBS = 20


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None


class CompletionResult(Result):
    """The text that a model wrote."""

    content: str = ""
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`; None from a box that does not say."""
    logprobs: list[TokenLogprob] | None = None
    """One entry for each token of `content`, if they were asked for."""

    @property
    def phases_ms(self) -> tuple[int, int]:
        """How long the model read and how long it wrote. Never 0, as clients divide by them."""
        first_token_ms = self.queue_ms if self.first_token_ms is None else self.first_token_ms
        return max(first_token_ms - self.queue_ms, 1), max(self.elapsed_ms - first_token_ms, 1)

    def as_delta(self) -> Delta:
        return Delta(self.content, logprobs=tuple(self.logprobs or ()))


AnyCompletion = TypeVar("AnyCompletion", bound=CompletionResult)


class Generation(Work[AnyCompletion]):
    """A request to write text. The box fills in the options that are left at None."""

    least_max_tokens: ClassVar[int] = 1

    stream: Flag = False
    max_tokens: Integer | None = None
    temperature: Annotated[Number, Field(ge=0)] | None = None
    stop: Annotated[list[Text], Field(fail_fast=True)] | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    top_k: Integer | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repeat_penalty: Number | None = None
    seed: Integer | None = None
    response_format: ResponseFormat | None = None
    logprobs: Flag | None = None
    top_logprobs: Annotated[Natural, Field(le=MOST_TOP_LOGPROBS)] | None = None
    logit_bias: dict[Text, Number] | None = None
    """By token id. llama.cpp also takes a text, for each of its tokens."""
    grammar: Text | None = None
    """In llama.cpp's GBNF."""
    engine_options: EngineOptions | None = None

    @field_validator("model", "logprobs", "logit_bias", "grammar", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: object) -> object:
        return None if value in ("", [], {}) or value is False else value

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_tokens")
    @classmethod
    def _some_tokens(cls, count: int | None) -> int | None:
        if count is not None and count < cls.least_max_tokens and count != REST_OF_CONTEXT:
            least = cls.least_max_tokens
            raise ValueError(f"should be at least {least}, or -1 for the rest of the context")
        return count

    @property
    def streams(self) -> bool:
        return self.stream

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    @property
    def features(self) -> frozenset[str]:
        if not (self.logprobs or self.logit_bias or self.grammar or self.engine_options):
            return frozenset()
        used = [name for name in ("logprobs", "logit_bias", "grammar") if getattr(self, name)]
        return frozenset(used).union(self.engine_options.switches if self.engine_options else ())


def pool_demand(prompt: float, max_tokens: int | None, pool: int, usual_output: float = 0) -> int:
    """Return how many tokens of a shared context to reserve for a request.

    Most answers stop far short of `max_tokens`, so not all of that is reserved.
    """
    output = max(2 * usual_output, min(pool / 16, DEFAULT_MAX_TOKENS))
    if max_tokens is not None and max_tokens != REST_OF_CONTEXT:
        output = min(output, max_tokens)
    return min(round(prompt + output), pool)
