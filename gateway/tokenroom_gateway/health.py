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

    def problem(self, *, needs_model: bool) -> str | None:
        """Return why it is unhealthy, if it is. A sleeping model counts: a request wakes it."""
        if self.error or not needs_model or any(model.can_answer for model in self.models):
            return self.error
        if rests := sorted({model.rest for model in self.models if model.rest}):
            return f"No model is ready: the cards are {' or '.join(rests)}."
        return "No model is ready yet."


async def check_health(backend: Backend) -> Health:
    try:
        return Health(await backend.models())
    except TokenroomError as error:
        return Health([], error.message)
