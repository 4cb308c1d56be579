"""Completion: continues a raw prompt, or fills the gap between a prompt and a suffix."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from tokenroom_protocol.wire import Flag, Text, Wire
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Continues, Demand, PromptPart
from tokenroom_protocol.work.generation import CompletionResult, Generation
from tokenroom_protocol.work.tokenize import TokenIds, text_or_token_ids


class ContextFile(Wire):
    """Another file of the project that is being edited."""

    filename: Text = ""
    text: Text


class CompletionRequest(Generation[CompletionResult]):
    """A prompt that goes to the model as it is, without a chat template."""

    least_max_tokens: ClassVar[int] = 0  # editors send 0 to fill the engine's prompt cache

    prompt: str | TokenIds = Field(alias="complete")
    suffix: Text | None = None
    """The text after the gap. With it, even if it is empty, the model fills in the middle."""
    files: Annotated[list[ContextFile], Field(fail_fast=True)] | None = None
    """More context for filling in the middle."""
    echo: Flag | None = None
    """Whether the result starts with the prompt and its logprobs."""

    _check_prompt = field_validator("prompt", mode="before")(text_or_token_ids)

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.suffix is not None and (self.echo or not isinstance(self.prompt, str)):
            raise ValueError("a `suffix` needs a prompt in text, and rules out `echo`")
        if self.echo and not self.logprobs:
            raise ValueError("`echo` is for the prompt's logprobs, so it needs `logprobs`")
        return self

    @property
    def features(self) -> frozenset[str]:
        used = {
            "infill": self.suffix is not None,
            "tokenize": not isinstance(self.prompt, str),
            "echo": self.echo,
            "response_format": self.wants_json,
        }
        return super().features.union(filter(used.get, used))

    def demand(self) -> Demand:
        texts = [self.suffix or "", *(file.text for file in self.files or ())]
        if isinstance(self.prompt, str):
            tokens = sum(len(text.encode()) for text in [self.prompt, *texts]) // BYTES_PER_TOKEN
        else:
            tokens = len(self.prompt)
        # Any engine can go on from a longer prompt, but it would start a constraint afresh.
        is_plain = not (self.grammar or self.wants_json or self.echo)
        continues = frozenset[Continues]() if is_plain else None
        return Demand(frozenset(), tokens, tokens, self.max_tokens, continues)

    def prompt_parts(self) -> Iterator[PromptPart]:
        for file in self.files or ():
            yield PromptPart(file.text, (file.filename,))
        yield PromptPart(str(self.prompt))
