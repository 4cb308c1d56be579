"""Checks whether a backend can answer, for `/health` and the home page."""

from dataclasses import dataclass

from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend


@dataclass(frozen=True)
class Health:
    models: list[ModelInfo]
    problem: str | None = None
    reachable: bool = True


async def check_health(backend: Backend, needs_model: bool) -> Health:
    """Ask for the models. With `needs_model`, it is a problem if none of them is ready."""
    try:
        models = await backend.models()
    except TokenroomError as error:
        return Health([], error.message, reachable=False)
    if needs_model and not any(model.available for model in models):
        return Health(models, "No model is ready yet.")
    return Health(models)
