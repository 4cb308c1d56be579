"""The operator's options for a model, as commands, pins and settings hold them."""

from collections.abc import Callable
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from tokenroom_protocol.wire import Flag, Integer, Number, Wire

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


def effort_named(word: str) -> str | None:
    """Return the one of EFFORTS that a client's word means. None leaves it to the pin."""
    word = word.strip().lower()
    if word in ("auto", "default"):
        return None
    if word in ("off", "false", "no", "disable", "disabled", "0"):
        return "none"
    return word if word in EFFORTS else "medium"


def _switch_as_effort(value: object) -> object:
    if value is True or value == "on":
        return "medium"
    return "none" if value is False or value == "off" else value


def _on_or_off(value: object) -> object:
    if isinstance(value, bool):
        return value
    if value not in ("on", "off"):
        raise ValueError("should be on or off")
    return value == "on"


_Switch = Annotated[bool, BeforeValidator(_on_or_off)]
_BatchSize = Annotated[Integer, Field(ge=32, le=65536)]


class _Strict(Wire):
    model_config = ConfigDict(extra="forbid")  # an option that is not understood must not be lost


class Sampling(_Strict):
    """Values for requests that leave them out."""

    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    top_k: Integer | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repeat_penalty: Number | None = None
    max_tokens: Annotated[Integer, Field(gt=0)] | None = None


class Tuning(_Strict):
    """How a managed llama-server is started. What is left out gets the box's default."""

    threads: Annotated[Integer, Field(gt=0, le=1024)] | None = None
    batch_size: _BatchSize | None = None
    ubatch_size: _BatchSize | None = None
    ngram: _Switch | None = None
    """Whether it speculates that the answer repeats text from the conversation."""
    draft_tokens: Annotated[Integer, Field(gt=0, le=256)] | None = None
    """The most tokens that a draft model proposes at once."""
    flash_attention: _Switch | None = None
    cache_type: Literal["f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"] | None = None
    experts_in_ram: Literal["all"] | Annotated[Integer, Field(gt=0, le=4096)] | None = None
    """For a mixture-of-experts model: all of its experts, or those of this many layers."""

    @property
    def is_set(self) -> bool:
        return bool(self.to_payload())

    @field_validator("experts_in_ram", mode="wrap")
    @classmethod
    def _all_or_layers(cls, value: object, check: Callable[[object], object]) -> object:
        try:
            return check(int(value) if isinstance(value, str) and value.isdecimal() else value)
        except ValueError:
            raise ValueError("should be all, or a number of layers") from None


class ModelOptions(Tuning):
    """How a model is started, and how it answers. docs/answers.md describes the options."""

    embedding: Flag | None = None
    pooling: Literal["mean", "cls", "last", "rank"] | None = None
    thinking: Annotated[Effort, BeforeValidator(_switch_as_effort)] | None = None
    sampling: Sampling | None = None
    thinking_sampling: Sampling | None = None
    optional_tools: Flag | None = None
    opens_thinking: Flag | None = None

    @property
    def embeds(self) -> bool | None:
        """Whether it is an embedding model. None leaves it to the box to find out."""
        return True if self.pooling and self.embedding is None else self.embedding

    @property
    def tuning(self) -> Tuning:
        return Tuning(**{name: getattr(self, name) for name in Tuning.model_fields})

    def over(self, weaker: Self) -> Self:
        """Return these options, with the missing ones taken from `weaker`."""
        merged = weaker.to_payload()
        for name, value in self.to_payload().items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
        return self.model_validate(merged)

    def describe(self) -> str:
        def show(value: object) -> str:
            if isinstance(value, dict):
                return ",".join(f"{name}={number}" for name, number in value.items())
            return str(value).lower()

        return "; ".join(f"{name} {show(value)}" for name, value in self.to_payload().items())
