"""What bridges and boxes tell each other about jobs, the requests that a bridge has accepted."""

import zlib
from functools import cached_property
from typing import Annotated

import orjson
from pydantic import Field

from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.wire import CamelWire, Name, Natural, Text
from tokenroom_protocol.work.base import Delta, TokenLogprob


class Continuation(CamelWire):
    """The text that the client already has, which another card is to continue."""

    content: Text = ""
    reasoning: Text = ""
    logprobs: Annotated[list[TokenLogprob], Field(fail_fast=True)] | None = None


class ReceivedText(Continuation):
    """The part of a stream that its client has. With it, any bridge can have the rest written."""

    chunks: Annotated[Natural, Field(gt=0)]
    attempt: Natural = 1
    """The attempt that wrote the last chunk."""
    model: Name | None = None
    written_by: ModelIdentity | None = None

    @cached_property
    def size(self) -> int:
        return len(orjson.dumps(self.to_payload()))


def begins_with(whole: Delta | Continuation, start: Continuation) -> bool:
    return whole.content.startswith(start.content) and whole.reasoning.startswith(start.reasoning)


class TextChecksum:
    """A running checksum of an answer. Each chunk carries that of the text before it."""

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
    """What a box keeps about a job. With the request, it lets another bridge adopt the job."""

    reply_to: Name | None = None
    request_id: Text
    requester: Text | None = None
    """The client's caller, or empty if it names none. Lines share content only within one."""
    member: Name | None = None
    """The member who asked."""
    attempt: Natural
    deadline_ms: Natural
    """The time left until the deadline."""
    chunk_deadline_ms: Natural
    """The time left again after any progress of a stream."""
    first_seq: Natural = 0
    continues: Continuation | None = None
    written_by: ModelIdentity | None = None
    """The model that wrote `continues`. A different model must not continue it."""


class Dispatch(CamelWire):
    """What a bridge adds to a request when it sends it to a box."""

    gpu: Text | None = None
    job: JobInfo | None = None
    term: Natural = 0
    done: Annotated[list[Text], Field(fail_fast=True)] | None = None
    """Acknowledges the responses of these earlier attempts."""


NO_DISPATCH = Dispatch()
"""For a request that no bridge has sent."""

Digests = Annotated[list[Name], Field(fail_fast=True)]


class BridgeStatus(CamelWire):
    """What a bridge tells the others in its heartbeat. The lists name jobs by a digest."""

    active: bool
    term: Natural
    patience_ms: Natural | None = None
    """How long it waits for a silent bridge. One that says so beats four times as often."""
    holds: Digests | None = None
    """From the active bridge: all its jobs. From a standby: empty, to mark its reply to that."""
    done: Digests = []
    """The jobs that have just ended. From a standby: those whose answers it has just repeated."""
    lacks: Digests = []
    """From a standby: the jobs in `holds` of which it has no copy."""
