"""Decides whether a model is started as an embedding model or a reranker, and how."""

import math
from dataclasses import dataclass
from typing import Self

from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.engines.base import EMBEDDING_CTX
from tokenroom_boxagent.files.gguf_header import ModelShape
from tokenroom_boxagent.managed.fit import CTX_STEP
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.options import ModelOptions


@dataclass(frozen=True)
class EmbeddingSetup:
    pooling: str
    ctx: int
    splits_input: bool

    @classmethod
    def plan(
        cls, pin: Pin, options: ModelOptions, shape: ModelShape, ctx: int | None
    ) -> Self | None:
        """Return the settings for a model that only reads, or None for a chat model."""
        looks_like_one = shape.pooling is not None or not shape.causal
        if not (looks_like_one if options.embeds is None else options.embeds):
            return None
        pooling = options.pooling or shape.pooling or "mean"
        if pin.draft:
            raise BadRequestError(f"{pin.model!r} writes no text and drafts nothing. Drop --draft.")
        splits_input = shape.causal and pooling == "last"
        if not splits_input and (options.batch_size or options.ubatch_size):
            raise BadRequestError(
                f"{pin.model!r} reads each text in one batch, so --ctx sets its batch sizes. "
                "Drop --batch-size and --ubatch-size."
            )
        # llama-server would round the context up, but not the batch that must hold it.
        ctx = math.ceil((ctx or EMBEDDING_CTX) / CTX_STEP) * CTX_STEP
        return cls(pooling, min(ctx, shape.trained_ctx or ctx), splits_input)
