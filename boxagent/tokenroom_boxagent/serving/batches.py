"""Sends many texts to an embedding model or a reranker in batches, and cuts long ones."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.engines.engine_errors import EngineDownError, PoolFullError
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.serving.run import Run
from tokenroom_protocol.errors import ContextExceededError

# The engine's JSON for one batch must fit a frame, and other requests get a turn in between.
_BATCH_TEXTS = 32
_BATCH_CHARS = 256 * 1024
_MOST_CUTS = 12
_CUT_MARGIN = 0.95
MODEL_CHANGED = "The engine now serves a different model under this name."

Reply = TypeVar("Reply")
_Call = Callable[[Engine, list[str]], Awaitable[Reply]]


async def in_batches(
    run: Run[Any], texts: list[str], call: _Call[Reply], *, truncate: bool
) -> AsyncIterator[Reply]:
    """Yield the engine's replies, in the order of the texts and all from the same model."""
    began_with = run.card.identity
    for batch in _batches(texts):
        for reply in await _send_batch(run, batch, call, truncate):
            # An attached engine's operator can swap the model at any time.
            if began_with and run.card.identity and run.card.identity.differs_from(began_with):
                raise EngineDownError(MODEL_CHANGED)
            yield reply


def _batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for text in texts:
        if len(batch) == _BATCH_TEXTS or (batch and sum(map(len, [*batch, text])) > _BATCH_CHARS):
            yield batch
            batch = []
        batch.append(text)
    yield batch


async def _send_batch(
    run: Run[Any], texts: list[str], call: _Call[Reply], truncate: bool
) -> list[Reply]:
    """Send the texts in one call, or one by one if they overflow the pool or the context."""
    gate = run.card.traffic.pool_gate
    try:
        async with gate.shared():
            return [await _call_engine(run, texts, call)]
    except PoolFullError:
        turn = gate.exclusive()
    except ContextExceededError:
        if not truncate:
            raise
        turn = gate.shared()
    async with turn:
        return [await _send_one(run, text, call, truncate) for text in texts]


async def _send_one(run: Run[Any], text: str, call: _Call[Reply], truncate: bool) -> Reply:
    """Send one text. An engine that cannot truncate it gets ever shorter ones."""
    for cuts in range(_MOST_CUTS if truncate else 0):
        try:
            return await _call_engine(run, [text], call)
        except ContextExceededError as error:
            share = error.ctx / max(error.prompt_tokens, 1) if error.ctx else 0.5
            text = text[: max(int(len(text) * min(share, 1) * _CUT_MARGIN ** (cuts + 1)), 1)]
    return await _call_engine(run, [text], call)


async def _call_engine(run: Run[Any], texts: list[str], call: _Call[Reply]) -> Reply:
    progress = PartialText(lambda _: None, run.card.limits)  # so that a hung engine is noticed
    async with run.calling_engine(progress) as engine:
        reply = await call(engine, texts)
        progress.last_token_at = time.monotonic()
    return reply
