"""Scores documents on a card. Every engine's scores come back alike: in order, and from 0 to 1."""

import math

from tokenroom_boxagent.engines.base import Engine, Scores
from tokenroom_boxagent.serving.batches import in_batches
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.rerank import RerankRequest, RerankResult


async def serve(run: Run[RerankResult], request: RerankRequest) -> RerankResult:
    model, scores, tokens = run.card.engine_model, list[float](), 0

    async def rerank(engine: Engine, documents: list[str]) -> Scores:
        return await engine.rerank(model, request.query, documents)

    async for batch in in_batches(run, request.documents, rerank, truncate=request.truncate):
        scores += map(_sigmoid if model.scores_are_logits else float, batch.values)
        tokens += batch.tokens
    tokens = tokens or request.demand().prompt_tokens
    return RerankResult(scores=scores, usage=Usage(prompt_tokens=tokens, total_tokens=tokens))


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # in this form it cannot overflow
