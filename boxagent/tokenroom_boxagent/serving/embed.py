"""Embeds texts on a card. Every engine's vectors come back alike: in order, and of length 1."""

import math
import time
from collections.abc import Iterator

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.base import Vectors
from tokenroom_boxagent.engines.engine_errors import EngineDownError, PoolFullError
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.errors import BadRequestError, ContextExceededError, ModelError
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.work.base import BYTES_PER_TOKEN, Usage
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult, pack_vector

# The engine's JSON for one batch must fit a frame, and other requests get a turn in between.
_BATCH_TEXTS = 32
_BATCH_CHARS = 256 * 1024
_MOST_DIMENSIONS = 32 * 1024
_MOST_CUTS = 12
_CUT_MARGIN = 0.95


async def serve(run: Run[EmbedResult], request: EmbedRequest) -> EmbedResult:
    card = run.card
    if card.engine_model.lacks("embedding"):
        raise BadRequestError(
            f"The model {card.model!r} is a chat model and makes no embeddings. "
            "Use an embedding model, or pin this one with `tokenroom load --embedding`.",
            {"param": "model"},
        )
    if "" in request.texts:  # engines variously refuse it, skip it or embed their own markers
        raise BadRequestError(
            f"Text {request.texts.index('')} is empty, so it has no embedding. Leave it out.",
            {"param": "embed"},
        )
    packed: list[str] = []
    tokens, identity = 0, card.identity
    for texts in _batches(request.texts):
        for vectors in await _embed_batch(run, texts, request.truncate):
            packed += [pack_vector(_normalized(row, request.dimensions)) for row in vectors.rows]
            tokens += vectors.tokens
            _check_same_model(card, identity, vectors)
    tokens = tokens or sum(len(text.encode()) // BYTES_PER_TOKEN + 1 for text in request.texts)
    usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbedResult(embeddings=packed, usage=usage, identity=identity)


def _check_same_model(card: Card, began_with: ModelIdentity | None, vectors: Vectors) -> None:
    """Raise if the model has changed. An attached engine's operator can swap it at any time."""
    if began_with is None:
        return
    changed = "The engine now serves a different model under this name."
    if card.identity and card.identity.differs_from(began_with):
        raise EngineDownError(changed)
    if began_with.dimensions and any(len(row) != began_with.dimensions for row in vectors.rows):
        card.give_up_on_engine(changed)  # the next warm-up identifies the new model
        raise EngineDownError(changed)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for text in texts:
        if len(batch) == _BATCH_TEXTS or (batch and sum(map(len, [*batch, text])) > _BATCH_CHARS):
            yield batch
            batch = []
        batch.append(text)
    yield batch


async def _embed_batch(run: Run[EmbedResult], texts: list[str], truncate: bool) -> list[Vectors]:
    """Embed the texts in one call, or one by one if they overflow the pool or the context."""
    gate = run.card.traffic.pool_gate
    try:
        async with gate.shared():
            return [await _call_engine(run, texts, truncate)]
    except PoolFullError:
        turn = gate.exclusive()
    except ContextExceededError:
        if not truncate:
            raise
        turn = gate.shared()
    async with turn:
        return [await _embed_one(run, text, truncate) for text in texts]


async def _embed_one(run: Run[EmbedResult], text: str, truncate: bool) -> Vectors:
    """Embed one text. An engine that cannot truncate it gets ever shorter ones."""
    for cuts in range(_MOST_CUTS if truncate else 0):
        try:
            return await _call_engine(run, [text], truncate)
        except ContextExceededError as error:
            share = error.ctx / max(error.prompt_tokens, 1) if error.ctx else 0.5
            text = text[: max(int(len(text) * min(share, 1) * _CUT_MARGIN ** (cuts + 1)), 1)]
    return await _call_engine(run, [text], truncate)


async def _call_engine(run: Run[EmbedResult], texts: list[str], truncate: bool) -> Vectors:
    progress = PartialAnswer(lambda _: None, run.card.limits)  # so that a hung engine is noticed
    async with run.calling_engine(progress) as engine:
        vectors = await engine.embed(run.card.engine_model, texts, truncate=truncate)
        progress.last_token_at = time.monotonic()
    return vectors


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
