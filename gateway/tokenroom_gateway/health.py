"""Checks whether a backend can answer, for `/health` and the home page."""

from dataclasses import dataclass

from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend


@dataclass(frozen=True)
class Health:
    models: list[ModelInfo]
    error: str | None = None
    """Why the backend did not answer, if it did not."""


async def check_health(backend: Backend) -> Health:
    try:
        return Health(await backend.models())
    except TokenroomError as error:
        return Health([], error.message)
