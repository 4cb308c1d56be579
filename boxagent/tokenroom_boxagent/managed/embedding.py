"""Whether a model is started for embeddings, and with which flags."""

from dataclasses import dataclass
from typing import Self

from tokenroom_boxagent.engines.base import EMBEDDING_CTX
from tokenroom_boxagent.files.header import ModelShape
from tokenroom_boxagent.pins import Pin
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.options import ModelOptions

_CTX_STEP = 256  # llama-server rounds the context up to this, but not the batch


@dataclass(frozen=True)
class Embedding:
    pooling: str
    ctx: int
    reads_in_parts: bool

    @classmethod
    def plan(
        cls, pin: Pin, options: ModelOptions, shape: ModelShape, ctx: int | None
    ) -> Self | None:
        """None for a chat model."""
        looks_like_one = shape.pooling is not None or not shape.causal
        if not (looks_like_one if options.embeds is None else options.embeds):
            return None
        pooling = options.pooling or shape.pooling or "mean"
        if pooling == "rank":
            raise BadRequestError(
                f"{pin.model!r} is a reranker, which is not served. Use an embedding model."
            )
        if pin.draft:
            raise BadRequestError(
                f"{pin.model!r} makes embeddings and drafts nothing. Drop --draft."
            )
        ctx = -(-(ctx or EMBEDDING_CTX) // _CTX_STEP) * _CTX_STEP
        ctx = min(ctx, shape.trained_ctx or ctx)
        return cls(pooling, ctx, reads_in_parts=shape.causal and pooling == "last")

    @property
    def flags(self) -> list[str]:
        batch = str(self.ctx)
        sizes = [] if self.reads_in_parts else ["--batch-size", batch, "--ubatch-size", batch]
        return ["--embeddings", "--pooling", self.pooling, *sizes]
