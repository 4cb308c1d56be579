"""Holds the large parts of messages as raw JSON, and validates them only when they are read.

Validating takes time, and most peers that see a broadcast have no use for it.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import orjson

from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError, ModelError, TokenroomError
from tokenroom_protocol.frames import Payload
from tokenroom_protocol.item_counts import check_item_counts
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.wire import Wire
from tokenroom_protocol.work.base import Work
from tokenroom_protocol.work.kinds import CHAT, KINDS, WorkKind

# What a held request costs beyond its text, so that a byte limit also bounds tiny requests.
_BOOKKEEPING_BYTES = 1024

AnyWire = TypeVar("AnyWire", bound=Wire)


@dataclass(slots=True)
class Raw:
    """Fields that have not been validated yet."""

    fields: Payload

    @classmethod
    def of(cls, model: Wire) -> Self:
        return cls(model.to_payload())

    def read(self, model: type[AnyWire]) -> AnyWire:
        """Validate the fields, or raise BadRequestError."""
        return model.from_payload(self.fields)


@dataclass(slots=True)
class RawWork:
    """A request of any kind of work that has not been validated yet."""

    fields: Payload

    @classmethod
    def of(cls, work: Work[Any]) -> Self:
        return cls(work.to_payload())

    @property
    def kind(self) -> WorkKind:
        for kind in KINDS:
            if self.fields.get(kind.field) is not None:
                return kind
        return CHAT

    @property
    def model(self) -> str | None:
        return str(name) if (name := self.fields.get("model")) else None

    def read(self) -> Work[Any]:
        """Validate the request, or raise BadRequestError."""
        return self.kind.request.from_payload(self.fields)

    def with_options(self, model: str | None, *, stream: bool) -> "RawWork":
        return RawWork(self.fields | {"model": model, "stream": stream})

    def has_same_input(self, other: "RawWork") -> bool:
        name = self.kind.field
        return self.fields.get(name) == other.fields.get(name)

    def digest(self) -> bytes:
        return hashlib.sha256(orjson.dumps(self.fields)).digest()

    def size(self, limits: Limits, spare_bytes: int = 0) -> int:
        """Return the bytes that holding it costs. Raise BadRequestError if no frame can hold it.

        `spare_bytes` is room for fields that will be added.
        """
        try:
            data = orjson.dumps(self.fields)
        except TypeError as error:
            raise BadRequestError(f"The request cannot be written as JSON: {error}.") from None
        if (size := len(data) + spare_bytes) > limits.payload_bytes:
            raise BadRequestError(
                f"The request has {size} bytes but only {limits.payload_bytes} fit "
                "(limit frame_bytes, less envelope_bytes). Send less at once."
            )
        if size > 2 * min(limits.request_tools, limits.request_items):  # each takes two bytes
            check_item_counts(self.fields, limits)
        # The frame around it adds one level.
        json_text.check_depth([self.fields], data + b"[", limits.json_depth)
        return size + _BOOKKEEPING_BYTES


@dataclass(slots=True)
class RawOutcome:
    """A result or an error. Only the side that asked knows the type of the result."""

    fields: Payload

    @classmethod
    def of(cls, outcome: Wire | TokenroomError, **more: str) -> Self:
        return cls(outcome.to_payload() | more | {"ok": not isinstance(outcome, TokenroomError)})

    @property
    def ok(self) -> bool:
        return self.fields.get("ok") is True

    def read(self, result: type[AnyWire]) -> AnyWire | TokenroomError:
        if not self.ok:
            return TokenroomError.from_payload(self.fields)
        try:
            return result.from_payload(self.fields)
        except BadRequestError as error:
            return ModelError(f"The answer is malformed. {error.message}")

    def size(self) -> int:
        return len(orjson.dumps(self.fields))
