"""What every kind of work has: a request, a result, and the deltas that may come between."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pydantic import Field, field_validator

from tokenroom_protocol.limits import Limits
from tokenroom_protocol.wire import NAME_CHARS, CamelWire, Name, Natural, Number, Text, Wire

BYTES_PER_TOKEN = 4
"""For estimates, where no engine has counted."""


class Logprob(Wire):
    """A token, and the natural logarithm of the probability that the model gave it."""

    token: Text
    logprob: Number | None = None
    """None only for the first token of an echoed prompt, which nothing predicts."""
    utf8: list[Natural] | None = Field(default=None, alias="bytes")
    """Its bytes, which may be only a part of a character."""
    id: Natural | None = None


class TokenLogprob(Logprob):
    """A token of an answer, and the likeliest tokens in its place."""

    top_logprobs: list[Logprob] = []


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a streamed answer. The first one also names who answers."""

    content: str = ""
    reasoning: str = ""
    model: str = ""
    node: str = ""
    gpu: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()
    hosted: str | None = None
    fallback_for: str | None = None
    """This and `hosted` are as in a `Result`."""

    # These two avoid pydantic, because they run for every token in every role.
    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        if "reasoning" not in payload and "model" not in payload and "logprobs" not in payload:
            return cls(text if isinstance(text := payload.get("content"), str) else "")
        texts = {n: v for n in _DELTA_FIELDS if isinstance(v := payload.get(n), str)}
        entries = payload.get("logprobs")
        logprobs = map(TokenLogprob.from_payload, entries if isinstance(entries, list) else ())
        return cls(**texts, logprobs=tuple(logprobs))

    def to_payload(self) -> dict[str, Any]:
        is_plain = not (self.reasoning or self.logprobs or self.model or self.node or self.gpu)
        if self.content and is_plain:
            return {"content": self.content}
        payload = {name: value for name in _DELTA_FIELDS if (value := getattr(self, name))}
        if self.logprobs:
            payload["logprobs"] = [entry.to_payload() for entry in self.logprobs]
        return payload


_DELTA_FIELDS = ("content", "reasoning", "model", "node", "gpu", "hosted")

OnDelta = Callable[[Delta], None]


class Usage(Wire):
    """The tokens that a request read and wrote."""

    prompt_tokens: Natural = 0
    completion_tokens: Natural = 0
    total_tokens: Natural = 0
    cached_tokens: Natural | None = None
    reasoning_tokens: Natural | None = None


class Result(CamelWire):
    """The fields that every result has: who answered, and how long it took."""

    model: str = ""
    node: str = ""
    gpu: str = Field(default="", coerce_numbers_to_str=True)
    usage: Usage = Usage()
    attempts: Natural = 1
    elapsed_ms: Natural = 0
    queue_ms: Natural = 0
    first_token_ms: Natural | None = None
    hosted: Name | None = None
    """The vendor, such as `openai`, if the request left the house."""
    fallback_for: Name | None = None
    """The model that was asked for, if `model` answered in its place. The asking side sets it."""

    @field_validator("elapsed_ms", mode="before")
    @classmethod
    def _whole_milliseconds(cls, value: object) -> object:
        return round(value) if isinstance(value, float) else value

    def as_delta(self) -> Delta:
        """Return all the text that a stream of this result would have carried."""
        return Delta()

    def check_size(self, limits: Limits) -> None:
        """Raise an error that says how to ask for less, if this result cannot fit one frame."""


AnyResult = TypeVar("AnyResult", bound=Result)


class Continues(StrEnum):
    """The kinds of half-written chat answer that a card can continue."""

    TEXT = "text"
    REASONING = "reasoning"
    JSON = "json"


class Demand(NamedTuple):
    """What one request asks of a card, beside its features."""

    capabilities: frozenset[str] = frozenset()
    prompt_tokens: int = 0
    """An estimate of all that the engine will read."""
    context_tokens: int = 0
    """An estimate of the longest part of that which must fit the context at once."""
    max_tokens: int | None = None
    continues: frozenset[Continues] | None = None
    """What a card needs to finish a half-written answer. None means that no card can."""

    def can_be_continued_by(self, abilities: Collection[str], *, has_reasoning: bool) -> bool:
        if self.continues is None or (has_reasoning and Continues.REASONING not in abilities):
            return False
        return self.continues.issubset(abilities)


class PromptPart(NamedTuple):
    """A stretch of a prompt, such as one turn of a chat."""

    text: str
    marker: tuple[str, ...] = ()
    """Whatever else sets it apart, such as its role and its images."""
    is_preamble: bool = False
    """Whether many unrelated requests may start with it, as with a system prompt."""


class Work(Wire, Generic[AnyResult]):
    """The base class of every request that a card can answer."""

    model: Name | None = None
    keep_alive_s: Number | None = Field(default=None, alias="keepAliveS")
    """For how long a library model stays loaded after it. Below 0: until its card is needed."""
    requester: Name | None = Field(default=None, exclude=True)
    """On whose behalf a gateway asks. Requesters take turns, and share no cached content."""
    trace_id: Name | None = Field(default=None, exclude=True)
    """The unique `requestId` to send it under, so that all roles log it by the same id."""

    @field_validator("requester", "trace_id", mode="before")
    @classmethod
    def _ignore_foreign_values(cls, name: object) -> object:
        # A program of the base protocol may use these field names for something else.
        return name[:NAME_CHARS] or None if isinstance(name, str) else None

    @property
    def streams(self) -> bool:
        """Whether the answer is to come in deltas."""
        return False

    @property
    def features(self) -> frozenset[str]:
        """The options in it that only some engines honour."""
        return frozenset()

    def demand(self) -> Demand:
        return Demand()

    def prompt_parts(self) -> Iterator[PromptPart]:
        """Yield the prompt in order, if an engine caches it and so reads it faster next time."""
        return iter(())
