"""Finds out what a freshly loaded model is, and whether it really works."""

from dataclasses import replace

from tokenroom_boxagent.engines.base import EMBEDS, Engine, EngineModel
from tokenroom_boxagent.engines.draft import Draft
from tokenroom_protocol.errors import ModelError, TokenroomError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.request import ChatRequest, Message

_GREETING = "Hi"
_WARM_UP = ChatRequest(messages=[Message(role="user", content=_GREETING)], max_tokens=1)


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
    return model if model.embeds else await engine.study(model)


async def greet(engine: Engine, model: EngineModel, limits: Limits) -> None:
    """Asks for one token, or one vector."""
    if model.embeds:
        await engine.embed(model, [_GREETING], truncate=False)
    else:
        await engine.chat(model, _WARM_UP, draft := Draft(lambda _: None, limits))
        draft.check_finished()


async def can_greet(engine: Engine, model: EngineModel, limits: Limits) -> bool:
    try:
        await greet(engine, model, limits)
    except TokenroomError:
        return False
    return True
