"""Embeds texts on a card. Every engine's vectors come back alike: in order, and of length 1."""

import math

from tokenroom_boxagent.engines.base import Engine, Vectors
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.serving.batches import MODEL_CHANGED, in_batches
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Usage
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult, pack_vector

_MOST_DIMENSIONS = 32 * 1024


async def serve(run: Run[EmbedResult], request: EmbedRequest) -> EmbedResult:
    card = run.card
    if card.engine_model.lacks("embedding"):
        advice = "To make a chat model embed, pin it with `tokenroom load --embedding`."
        raise unsupported(card.model, ["embed"], advice)
    if "" in request.texts:  # engines variously refuse it, skip it or embed their own markers
        raise BadRequestError(
            f"Text {request.texts.index('')} is empty, so it has no embedding. Leave it out.",
            {"param": "embed"},
        )
    packed: list[str] = []
    tokens, identity = 0, card.identity

    async def embed(engine: Engine, texts: list[str]) -> Vectors:
        return await engine.embed(card.engine_model, texts, truncate=request.truncate)

    async for vectors in in_batches(run, request.texts, embed, truncate=request.truncate):
        packed += [pack_vector(_normalized(row, request.dimensions)) for row in vectors.rows]
        tokens += vectors.tokens
        if identity and any(identity.dimensions not in (None, len(row)) for row in vectors.rows):
            card.give_up_on_engine(MODEL_CHANGED)  # the next warm-up identifies the new model
            raise EngineDownError(MODEL_CHANGED)
    tokens = tokens or sum(len(text.encode()) // BYTES_PER_TOKEN + 1 for text in request.texts)
    usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbedResult(embeddings=packed, usage=usage, identity=identity)


def _normalized(vector: list[float], dimensions: int | None) -> list[float]:
    if dimensions is not None and dimensions > len(vector):
        raise BadRequestError(
            f"The model's vectors have {len(vector)} dimensions. Ask for that many or fewer.",
            {"param": "dimensions"},
        )
    kept = vector[:dimensions]
    try:
        length = math.hypot(*kept)
    except TypeError:  # llama-server writes NaN as null
        length = math.nan
    if not math.isfinite(length) or len(kept) > _MOST_DIMENSIONS:
        raise ModelError("The engine sent a vector that is not a list of finite numbers.")
    return [number / length for number in kept] if length else kept
