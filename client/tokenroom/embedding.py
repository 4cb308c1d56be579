"""Cuts an embedding request into batches, whose vectors fit a frame and which cards can share."""

import asyncio
from collections.abc import Awaitable, Callable

from tokenroom_protocol.answer import EmbedResult, Usage
from tokenroom_protocol.work import EmbedRequest

_BATCH_TEXTS = 64


async def in_batches(
    request: EmbedRequest, embed: Callable[[EmbedRequest], Awaitable[EmbedResult]]
) -> EmbedResult:
    def batch(start: int) -> EmbedRequest:
        texts, whole = request.texts[start : start + _BATCH_TEXTS], request.trace_id
        trace_id = f"{whole}.{start}" if whole and start else whole
        return request.model_copy(update={"texts": texts, "trace_id": trace_id})

    starts = range(0, len(request.texts), _BATCH_TEXTS)
    tasks = [asyncio.ensure_future(embed(batch(start))) for start in starts]
    try:
        results = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    tokens = sum(result.usage.prompt_tokens for result in results)
    return results[0].model_copy(
        update={
            "embeddings": [vector for result in results for vector in result.embeddings],
            "usage": Usage(prompt_tokens=tokens, total_tokens=tokens),
            "attempts": max(result.attempts for result in results),
            "elapsed_ms": max(result.elapsed_ms for result in results),
        }
    )
