"""What bridges and boxes tell each other about jobs."""

import zlib
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from tokenroom_protocol.answer import Delta
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.wire import CamelWire, Flag, Name, Natural, Text


class Continues(StrEnum):
    """The kinds of half-written answer that a card can go on with."""

    TEXT = "text"
    REASONING = "reasoning"
    JSON = "json"


class Continuation(CamelWire):
    """The text that the reader already has."""

    content: Text = ""
    reasoning: Text = ""


def needs_to_continue(has_reasoning: bool, response_type: str | None) -> set[str]:
    needs = {Continues.TEXT: True, Continues.REASONING: has_reasoning}
    needs[Continues.JSON] = response_type not in (None, "text")
    return {kind for kind in needs if needs[kind]}


class TextSum:
    """A checksum of an answer so far. A chunk fits only after the text whose sum it names."""

    __slots__ = ("_content", "_reasoning")

    def __init__(self) -> None:
        self._content = self._reasoning = 0

    def add(self, text: Delta | Continuation) -> None:
        self._content = zlib.crc32(text.content.encode(), self._content)
        if text.reasoning:
            self._reasoning = zlib.crc32(text.reasoning.encode(), self._reasoning)

    @property
    def value(self) -> int:
        return self._content ^ self._reasoning


class JobInfo(CamelWire):
    """Kept by the box: with the request, it is all that another bridge needs to adopt the job."""

    reply_to: Name | None = None
    request_id: Text
    attempt: Natural
    deadline_ms: Natural
    """What is left of the deadline."""
    chunk_deadline_ms: Natural
    """What the deadline is set to by each chunk."""
    first_seq: Natural = 0
    continues: Continuation | None = None
    written_by: ModelIdentity | None = None
    """The model that wrote `continues`. A different one must not go on with it."""


class Dispatch(CamelWire):
    """The fields of an `llm_request` beside the chat request itself."""

    target_instance: Text | None = None
    gpu: Text | None = None
    job: JobInfo | None = None
    term: Natural = 0
    batches: Flag | None = None
    """Whether the sender reads several chunks from one frame."""
    done: Annotated[list[Text], Field(fail_fast=True)] | None = None
    """Earlier attempts whose responses have arrived."""


class HeldJob(CamelWire):
    """A job that a box holds and whose end no bridge has acknowledged."""

    request: dict[str, Any]
    gpu: Text
    job: JobInfo


Digests = Annotated[list[Name], Field(fail_fast=True)]


class BridgeBeat(CamelWire):
    """What bridges tell each other. Requests are named by a digest of their key."""

    active: bool
    term: Natural
    holds: Digests | None = None
    done: Digests = []
    lacks: Digests = []
