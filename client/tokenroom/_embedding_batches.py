"""Splits an embedding request into batches that fit a frame and can run on several cards."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult

_BATCH_TEXTS = 64

_Embed = Callable[[EmbedRequest], Awaitable[EmbedResult]]


async def in_batches(request: EmbedRequest, embed: _Embed) -> EmbedResult:
    """Return the vectors of all texts, made by one and the same model."""
    results = await _embed_all(request, embed, request.trace_id)
    if _two_models_in(results):  # the operator replaced the model between two batches
        trace_id = request.trace_id and f"{request.trace_id}.again"
        results = await _embed_all(request, embed, trace_id)
    if clash := _two_models_in(results):
        places = " and ".join(f"card {result.gpu} of {result.node!r}" for result in clash)
        raise ModelError(
            f"Different embedding models answered as {results[0].model!r}, on {places}. Their "
            "vectors cannot be mixed. Give each model a name of its own; see `tokenroom status`."
        )
    tokens = sum(result.usage.prompt_tokens for result in results)
    return results[0].model_copy(
        update={
            "embeddings": [vector for result in results for vector in result.embeddings],
            "usage": Usage(prompt_tokens=tokens, total_tokens=tokens),
            "attempts": max(result.attempts for result in results),
            "elapsed_ms": max(result.elapsed_ms for result in results),
        }
    )


async def _embed_all(
    request: EmbedRequest, embed: _Embed, base_id: str | None
) -> list[EmbedResult]:
    def batch(start: int) -> EmbedRequest:
        texts = request.texts[start : start + _BATCH_TEXTS]
        trace_id = f"{base_id}.{start}" if base_id and start else base_id
        return request.model_copy(update={"texts": texts, "trace_id": trace_id})

    starts = range(0, len(request.texts), _BATCH_TEXTS)
    tasks = [asyncio.ensure_future(embed(batch(start))) for start in starts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _two_models_in(results: list[EmbedResult]) -> tuple[EmbedResult, EmbedResult] | None:
    for a, b in itertools.combinations(results, 2):
        if (a.model, a.dimensions) != (b.model, b.dimensions) or (
            a.identity and b.identity and a.identity.differs_from(b.identity)
        ):
            return a, b
    return None
