"""Tells different models apart, so that one name does not quietly stand for two of them."""

import math
from array import array
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field

from tokenroom_protocol.wire import CamelWire, Natural, Number, Text

LABEL_CHARS = 120
MOST_HOLDERS = 8
"""How many `Holder`s one order may name. A signed command has a size limit."""

_SAMPLE_NUMBERS = 32
# Engines and hardware round differently, so one model's samples are close but not equal.
_LEAST_SAMPLE_COSINE = 0.95
_SCORE_SLACK = 0.3
RANK_POOLING = "rank"

_Word = Annotated[Text, Field(max_length=64)]


class ModelIdentity(CamelWire):
    """What is known about the model on a card. Each engine reveals only some of these fields.

    Two identities differ only in a field that both have. So an unknown model matches any other.
    """

    label: Annotated[Text, Field(max_length=LABEL_CHARS)] | None = None
    """The file's name, or the engine's name for the model. It is shown, and never compared."""
    quant: _Word | None = None
    """Such as Q4_K_M. It too is only shown."""

    # Chat models. These are the same in every quant.
    architecture: _Word | None = None
    layers: Natural | None = None
    width: Natural | None = None
    feed_forward: Natural | None = None
    heads: Natural | None = None
    experts: Natural | None = None
    norm_digest: _Word | None = None
    """A digest of the output norm's weights. Training changes them, and quantising does not."""

    # Embedding models and rerankers. Another quant gives other numbers, so it is another model.
    sha256: _Word | None = None
    pooling: _Word | None = None
    dimensions: Natural | None = None
    sample: Annotated[Text, Field(pattern=r"^([0-9a-f]{2}){1,32}$")] | None = None
    """The start of its vector for a fixed text, as signed bytes in hex."""
    sample_scores: Annotated[tuple[Number, ...], Field(max_length=8)] | None = None
    """A reranker's scores for some fixed texts, as logits."""

    @property
    def is_exclusive(self) -> bool:
        """Whether no other model may share its name, because their numbers cannot be compared."""
        return bool(self.sha256 or self.dimensions or self.sample_scores)

    @property
    def output_name(self) -> str:
        """What an exclusive model gives, for messages."""
        return "scores" if self.pooling == RANK_POOLING else "vectors"

    def differs_from(self, other: "ModelIdentity") -> bool:
        """Return whether the two are known to be different models."""
        if self == other:
            return False
        if UNKNOWN not in (self, other) and self._purpose() != other._purpose():
            return True
        mine, theirs = self._exact_fields(), other._exact_fields()
        if self.sha256 and other.sha256:
            # The files decide. Until an engine runs, dimensions are only what the header claims.
            mine.pop("dimensions", None)
        if any(theirs.get(name, value) != value for name, value in mine.items()):
            return True
        pairs = zip(self.sample_scores or (), other.sample_scores or (), strict=False)
        if not (self.sha256 and other.sha256) and any(abs(a - b) > _SCORE_SLACK for a, b in pairs):
            return True
        return bool(self.sample and other.sample and not _are_close(self.sample, other.sample))

    def completed_by(self, other: "ModelIdentity") -> Self:
        """Return this identity, with its unknown fields taken from the other."""
        return self.model_copy(update={n: v for n, v in other if getattr(self, n) is None})

    def describe(self) -> str:
        """Return a phrase for messages, such as `e5.gguf (384 dimensions, file 1a2b3c4d)`."""
        facts = [
            self.dimensions and f"{self.dimensions} dimensions",
            self.pooling and f"{self.pooling} pooling",
            self.sha256 and f"file {self.sha256[:8]}",
            self.architecture,
            self.layers and f"{self.layers} layers",
            self.width and f"width {self.width}",
            self.norm_digest and f"weights {self.norm_digest[:8]}",
        ]
        known = ", ".join(fact for fact in facts if fact)
        return (self.label or "a model") + (f" ({known})" if known else "")

    def _purpose(self) -> str | None:
        return self.output_name if self.is_exclusive else None

    def _exact_fields(self) -> dict[str, object]:
        inexact = ("label", "quant", "sample", "sample_scores")
        return {name: value for name, value in self if value is not None and name not in inexact}


UNKNOWN = ModelIdentity()


class Holder(CamelWire):
    """A card that holds some model name, and which model that is."""

    node: Text
    gpu: Text
    identity: ModelIdentity

    def describe(self) -> str:
        return f"{self.identity.describe()} on card {self.gpu} of {self.node!r}"


def sample_of(vector: Sequence[float]) -> str | None:
    """Return the `sample` for an engine's vector, or None if its numbers are of no use."""
    start = vector[:_SAMPLE_NUMBERS]
    is_finite = all(isinstance(n, int | float) and math.isfinite(n) for n in start)
    if not is_finite or not (peak := max(map(abs, start))):
        return None
    return array("b", [round(number / peak * 127) for number in start]).tobytes().hex()


def _are_close(one: str, other: str) -> bool:
    a, b = array("b", bytes.fromhex(one)), array("b", bytes.fromhex(other))
    product = sum(x * y for x, y in zip(a, b, strict=False))
    return product >= _LEAST_SAMPLE_COSINE * math.hypot(*a) * math.hypot(*b)
