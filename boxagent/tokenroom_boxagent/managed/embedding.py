"""Whether a model is started for embeddings, and with which flags."""

from dataclasses import dataclass
from typing import Self

from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import EMBEDDING_CTX
from tokenroom_boxagent.files.gguf_header import ModelShape
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.options import ModelOptions

_CTX_STEP = 256  # llama-server rounds the context up to this, but not the batch


@dataclass(frozen=True)
class EmbeddingSetup:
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
        reads_in_parts = shape.causal and pooling == "last"
        if not reads_in_parts and (options.batch_size or options.ubatch_size):
            raise BadRequestError(
                f"{pin.model!r} reads each text in one batch, so --ctx sets its batch sizes. "
                "Drop --batch-size and --ubatch-size."
            )
        ctx = -(-(ctx or EMBEDDING_CTX) // _CTX_STEP) * _CTX_STEP
        return cls(pooling, min(ctx, shape.trained_ctx or ctx), reads_in_parts)

    @property
    def flags(self) -> list[str]:
        return ["--embeddings", "--pooling", self.pooling]

    def batch_flags(self, ctx: int) -> list[str]:
        return [] if self.reads_in_parts else ["--batch-size", str(ctx), "--ubatch-size", str(ctx)]
