"""The library: the models that a room may load when they are asked for.

The operator signs it, every box stores it, and the bridge plans by it. docs/library.md has the
rules.
"""

import hashlib
from enum import StrEnum
from typing import Annotated, Self

import orjson
from pydantic import Field, model_validator

from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.weights import Weights
from tokenroom_protocol.wire import Amount, CamelWire, Flag, Name, Natural, Number, Text

FIRST_BOX_VERSION = 3
"""Older boxes know nothing of the library."""
MOST_ENTRIES = 512
CAUSE_CHARS = 600
OUTDATED = "libraryOutdated"
"""A flag in a box's refusal: the library has changed since the editor read it."""
_DOCUMENT_CHARS = 4 * 1024 * 1024

Copies = Annotated[Natural, Field(le=1024)]
IdleSeconds = Annotated[Number, Field(ge=0, le=2**31)]


class Traits(CamelWire):
    """What a model's files say about it, so that it can be listed and placed before any load."""

    capabilities: list[Name] = []
    features: list[Name] = []
    least_bytes: Natural = 0
    """A guess at the memory that it needs. A box that has the files asks its engine instead."""
    identity: ModelIdentity | None = None


class Inspection(CamelWire):
    """What a box has found out about a source."""

    weights: Weights
    draft: Weights | None = None
    traits: Traits = Traits()


class Entry(Inspection):
    """One model of the library."""

    model: Name
    copies: Copies = 0
    """How many copies stay loaded. With 0 it is loaded when it is asked for."""
    idle_s: IdleSeconds | None = None
    """After how long without a request it is unloaded. None: only when its card is needed."""
    ctx: Amount | None = None
    slots: Amount | None = None
    allow_spill: Flag = False
    options: ModelOptions | None = None
    added: Natural = 0
    """In seconds since 1970."""

    @property
    def all_weights(self) -> list[Weights]:
        return [self.weights, self.draft] if self.draft else [self.weights]

    def loads_like(self, other: "Entry | None") -> bool:
        """Return whether an engine that runs this entry also serves the other."""
        policy = {"copies", "idle_s", "added"}
        return bool(other and self.model_dump(exclude=policy) == other.model_dump(exclude=policy))


class Library(CamelWire):
    version: Natural = 0
    """It grows with each change. A box takes only a higher one than it has."""
    entries: Annotated[list[Entry], Field(max_length=MOST_ENTRIES, fail_fast=True)] = []

    @model_validator(mode="after")
    def _has_each_name_once(self) -> Self:
        if len(self.by_name) < len(self.entries):
            raise ValueError("a name is there twice")
        return self

    @property
    def by_name(self) -> dict[str, Entry]:
        return {entry.model: entry for entry in self.entries}


class SignedLibrary(CamelWire):
    """A library as it travels and is stored, with the operator's signature."""

    document: Annotated[Text, Field(max_length=_DOCUMENT_CHARS)]
    """A `Library` as JSON text, so that nobody can reorder what was signed."""
    signature: Name | None = None

    @classmethod
    def unsigned(cls, library: Library) -> Self:
        return cls.from_payload({"document": orjson.dumps(library.to_payload()).decode()})

    @property
    def signed_bytes(self) -> bytes:
        return b"tokenroom library 1\n" + self.document.encode()

    @property
    def digest(self) -> str:
        """Its short name. It covers the signature, so a copy with a spoilt one is another."""
        return hashlib.sha256(self.signed_bytes + f"{self.signature}".encode()).hexdigest()[:32]

    def read(self) -> Library:
        """Return the library, or raise BadRequestError. This does not check the signature."""
        try:
            return Library.from_payload(json_text.parse(self.document.encode()))
        except ValueError:
            raise BadRequestError("The library should be JSON text.") from None


class Place(CamelWire):
    """A GPU or a share of the CPU that has no pin, so library models may use it."""

    gpu: Name
    is_cpu: Flag = False
    capacity_mib: Natural = 0
    """The memory that library models may take together."""
    most_models: Natural = 1
    is_claimed: Flag = False
    """Whether the box is changing what is on it, so that a step would be ignored."""
    needs_mib: dict[str, Natural] = {}
    """For each model that fits when it is alone: how much of the capacity it takes."""


class Failure(CamelWire):
    """A load or a fetch that failed, and that the box will not try again just yet."""

    model: Name
    gpu: Name | None = None
    """None if it failed for the whole box, as a download does."""
    cause: Annotated[Text, Field(max_length=CAUSE_CHARS)]


class LibraryReport(CamelWire):
    """What a box with a library adds to its heartbeat."""

    version: Natural
    digest: Name
    places: Annotated[list[Place], Field(max_length=256, fail_fast=True)] = []
    on_disk: list[Name] = []
    """The models whose files it has."""
    fetching: list[Name] = []
    failures: list[Failure] = []
    last_step: Name | None = None
    """The id of the last step that it has received. This report shows that step's effect."""


class StepAction(StrEnum):
    FETCH = "fetch"
    LOAD = "load"
    UNLOAD = "unload"


class Step(CamelWire):
    """What the planner asks of a box. It can name only a model of the library, and a place."""

    id: Name
    term: Natural
    digest: Name
    """Of the library that it was planned for."""
    action: StepAction
    model: Name
    gpu: Name | None = None
    evict: Annotated[list[Name], Field(max_length=MOST_ENTRIES)] = []
    """The models that give way to a load."""


class KeepLoaded(CamelWire):
    """A client's wish for a library model, without a request to it."""

    model: Name
    seconds: Number | None = None
    """As a request's `keep_alive_s`. With 0 it is unloaded, and with any other value loaded."""
