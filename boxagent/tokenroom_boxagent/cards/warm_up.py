"""Finds out what a freshly loaded model is, and whether it really works."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tokenroom_boxagent.engines.base import (
    EMBEDS,
    GREETING,
    OPTIONAL_KINDS,
    RERANKS,
    TRANSCRIBES,
    Engine,
    EngineModel,
)
from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.errors import ModelError, TokenroomError
from tokenroom_protocol.identity import LABEL_CHARS, RANK_POOLING, ModelIdentity, sample_of
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.kinds import kinds_for

# Boxes compare their numbers for these texts, so they must stay the same in every release.
_SAMPLE_TEXT = "Hi"
_SAMPLE_QUERY = "What do bees make?"
_SAMPLE_DOCUMENTS = ["Bees make honey.", "Bees sting.", "Cows give milk.", "It rains."]
_LEAST_SCORE = 1e-4  # below this, engines' rounding would set one model's logits apart

_Trial = Callable[[Engine, EngineModel], Awaitable[EngineModel]]


async def warm_up(
    engine: Engine, model: EngineModel, embedding: bool | None, limits: Limits
) -> EngineModel:
    """Try the model, and return it with what we learned. `embedding` is the operator's option."""
    if embedding:
        model = replace(model, capabilities=EMBEDS)
    if not model.loaded_by_other:
        model = await _try_out(engine, model, embedding, limits)
    kinds = {kind.name for kind in kinds_for(model.capabilities)} - OPTIONAL_KINDS
    features = await engine.features(model)
    if model.capabilities == TRANSCRIBES:
        features = set(model.features)  # its trial has found them
    elif model.capabilities in _TRIALS:
        features &= {"tokenize"}  # the others are for writing text
    return replace(model, features=frozenset(kinds | features))


async def _try_out(
    engine: Engine, model: EngineModel, embedding: bool | None, limits: Limits
) -> EngineModel:
    started_as = None if embedding is False else await engine.started_as(model)
    if trial := _TRIALS.get(started_as or model.capabilities):
        return await trial(engine, model)
    try:
        await greet(engine, model, limits)
    except ModelError:
        # Most engines do not say what a model is for, but only a chat model answers a chat.
        for trial in _TRIALS.values() if embedding is None and model.capabilities is None else ():
            with contextlib.suppress(TokenroomError):
                return await trial(engine, model)
        raise
    return replace(
        model,
        continues=frozenset(await engine.continues(model)),
        opens_thinking=await _opens_thinking(engine, model, limits),
    )


async def _as_embedder(engine: Engine, model: EngineModel) -> EngineModel:
    """Ask for one vector, which identifies the model on any engine."""
    model = replace(model, capabilities=EMBEDS)
    (vector,) = (await engine.embed(model, [_SAMPLE_TEXT], truncate=False)).rows
    identity = ModelIdentity(
        label=shorten(model.name, LABEL_CHARS),
        sha256=model.identity.sha256 if model.identity else None,
        dimensions=len(vector),
        sample=sample_of(vector),
    )
    return replace(model, identity=identity)


async def _as_reranker(engine: Engine, model: EngineModel) -> EngineModel:
    """Ask for some scores, which identify the model and show which scale its engine uses."""
    model = replace(model, capabilities=RERANKS)
    scores = (await engine.rerank(model, _SAMPLE_QUERY, _SAMPLE_DOCUMENTS)).values
    are_logits = not all(0 <= score <= 1 for score in scores)
    if not are_logits:
        shares = [min(max(score, _LEAST_SCORE), 1 - _LEAST_SCORE) for score in scores]
        scores = [math.log(share / (1 - share)) for share in shares]
    most = -math.log(_LEAST_SCORE)
    identity = ModelIdentity(
        label=shorten(model.name, LABEL_CHARS),
        pooling=RANK_POOLING,
        sample_scores=tuple(round(min(max(score, -most), most), 2) for score in scores),
    )
    return replace(model, identity=identity, scores_are_logits=are_logits)


async def _as_transcriber(engine: Engine, model: EngineModel) -> EngineModel:
    features = frozenset(await engine.try_transcribing(model))
    return replace(model, capabilities=TRANSCRIBES, features=features)


# How to try each kind of model that does not chat, by its capabilities.
_TRIALS: dict[tuple[str, ...] | None, _Trial] = {
    EMBEDS: _as_embedder,
    RERANKS: _as_reranker,
    TRANSCRIBES: _as_transcriber,
}


async def _opens_thinking(
    engine: Engine, model: EngineModel, limits: Limits
) -> frozenset[bool | None]:
    """Return the settings whose prompt opens a thinking tag that the engine does not parse."""
    opened = {}
    for wanted, effort in ((None, None), (True, "medium"), (False, "none")):
        request = GREETING.model_copy(update={"reasoning_effort": effort})
        if markers.ends_in_thinking(await engine.render(model, request)):
            opened[wanted] = request
    if not opened:
        return frozenset()
    answer = PartialAnswer(lambda _: None, limits)
    await engine.chat(model, next(iter(opened.values())), answer)
    return frozenset(opened if answer.got_content else ())


async def greet(engine: Engine, model: EngineModel, limits: Limits) -> None:
    """Ask for one token, or for the least work that another kind of model does."""
    if trial := _TRIALS.get(model.capabilities):
        await trial(engine, model)
    else:
        await engine.chat(model, GREETING, answer := PartialAnswer(lambda _: None, limits))
        answer.check_finished()
