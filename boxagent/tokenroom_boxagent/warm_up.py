"""Finds out what a freshly loaded model is, and whether it really works."""

from dataclasses import replace

from tokenroom_boxagent.engines.base import EMBEDS, GREETING, Engine, EngineModel
from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.draft import Draft
from tokenroom_protocol.errors import ModelError, TokenroomError
from tokenroom_protocol.limits import Limits


async def warm_up(
    engine: Engine, model: EngineModel, embedding: bool | None, limits: Limits
) -> EngineModel:
    """`embedding` is the operator's word on what kind of model it is, if there is one."""
    if embedding:
        model = replace(model, capabilities=EMBEDS)
    if model.hands_off:
        return model
    if embedding is None and not model.embeds and await engine.is_set_to_embed(model):
        return replace(model, capabilities=EMBEDS)
    try:
        await greet(engine, model, limits)
    except ModelError:
        # Most engines do not say which of their models embed, but those refuse a chat.
        as_embedder = replace(model, capabilities=EMBEDS)
        undecided = embedding is None and model.capabilities is None
        if undecided and await can_greet(engine, as_embedder, limits):
            return as_embedder
        raise
    if model.embeds:
        return model
    return replace(
        model,
        continues=frozenset(await engine.continues(model)),
        opens_thinking=await _when_it_opens_thinking(engine, model, limits),
    )


async def _when_it_opens_thinking(
    engine: Engine, model: EngineModel, limits: Limits
) -> frozenset[bool | None]:
    """It matters only if the engine then passes the reasoning off as content."""
    opened = {}
    for wanted, effort in ((None, None), (True, "medium"), (False, "none")):
        request = GREETING.model_copy(update={"reasoning_effort": effort})
        if markers.ends_in_thinking(await engine.render(model, request)):
            opened[wanted] = request
    if not opened:
        return frozenset()
    await engine.chat(model, next(iter(opened.values())), draft := Draft(lambda _: None, limits))
    return frozenset(opened if draft.got_content else ())


async def greet(engine: Engine, model: EngineModel, limits: Limits) -> None:
    """Asks for one token, or one vector."""
    if model.embeds:
        await engine.embed(model, ["Hi"], truncate=False)
    else:
        await engine.chat(model, GREETING, draft := Draft(lambda _: None, limits))
        draft.check_finished()


async def can_greet(engine: Engine, model: EngineModel, limits: Limits) -> bool:
    try:
        await greet(engine, model, limits)
    except TokenroomError:
        return False
    return True
