"""Embedding: turns texts into vectors."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.wire import Flag, Integer, Text
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Demand, Result, Work

MOST_TEXTS = 2048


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

    def check_size(self, limits: Limits) -> None:
        fitting = limits.payload_bytes // (max(map(len, self.embeddings)) + len('"",'))
        if len(self.embeddings) > fitting:
            raise BadRequestError(
                f"Only {fitting} of these vectors fit one answer (limit frame_bytes). "
                "Send fewer texts at once.",
                {"param": "embed"},
            )


class EmbedRequest(Work[EmbedResult]):
    """Texts to turn into vectors."""

    texts: Annotated[
        list[Text], Field(alias="embed", min_length=1, max_length=MOST_TEXTS, fail_fast=True)
    ]
    dimensions: Annotated[Integer, Field(gt=0)] | None = None
    """Keep only this many of each vector's numbers, and scale it to length 1 again."""
    truncate: Flag = False
    """Cut a text that exceeds the context, rather than refuse it."""

    def demand(self) -> Demand:
        sizes = [len(text) / BYTES_PER_TOKEN for text in self.texts]
        return Demand(prompt_tokens=int(sum(sizes)), context_tokens=int(max(sizes)))


def pack_vector(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
