"""Finds out what a freshly loaded model is, and whether it really works."""

import contextlib
from dataclasses import replace

from tokenroom_boxagent.engines.base import EMBEDS, GREETING, Engine, EngineModel
from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.errors import ModelError, TokenroomError
from tokenroom_protocol.identity import LABEL_CHARS, ModelIdentity, sample_of
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

# Boxes compare their vectors for this text, so it must stay the same in every release.
_SAMPLE_TEXT = "Hi"


async def warm_up(
    engine: Engine, model: EngineModel, embedding: bool | None, limits: Limits
) -> EngineModel:
    """Try the model, and return it with what we learned. `embedding` is the operator's option."""
    if embedding:
        model = replace(model, capabilities=EMBEDS)
    if model.loaded_by_other:
        return model
    if model.embeds or (embedding is None and await engine.is_set_to_embed(model)):
        return await _as_embedder(engine, model)
    try:
        await greet(engine, model, limits)
    except ModelError:
        # Most engines do not say which of their models embed, but those refuse a chat.
        if embedding is None and model.capabilities is None:
            with contextlib.suppress(TokenroomError):
                return await _as_embedder(engine, model)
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
    """Ask for one token, or one vector."""
    if model.embeds:
        await engine.embed(model, [_SAMPLE_TEXT], truncate=False)
    else:
        await engine.chat(model, GREETING, answer := PartialAnswer(lambda _: None, limits))
        answer.check_finished()
