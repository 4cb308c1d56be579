"""Which model a name means."""

import contextlib
import math
import time

from tokenroom_common.aliases import Aliases
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits

_LATEST = ":latest"


class ModelResolver:
    def __init__(self, backend: Backend, aliases: Aliases, limits: Limits) -> None:
        self.aliases = aliases
        self._backend = backend
        self._limits = limits
        self._listed_at = -math.inf
        self._seen_at: dict[str, float] = {}

    async def models(self) -> list[ModelInfo]:
        models = await self._backend.models()
        now = self._listed_at = time.monotonic()
        # A model whose box is away for a moment must not be mistaken for a pattern's.
        recent = {m: at for m, at in self._seen_at.items() if now - at < self._limits.deadline_s}
        self._seen_at = recent | {model.model: now for model in models}
        return models

    def has_listed(self, model: str) -> bool:
        return model in self._seen_at

    async def resolve(self, name: str, *, latest: bool) -> str:
        """With `latest`, a name that nobody has may gain or lose Ollama's default tag."""
        if name in self.aliases.targets:
            return self.aliases.targets[name]
        patterned = self.aliases.by_pattern(name)
        if patterned is None and not latest:
            return name
        if time.monotonic() - self._listed_at >= self._limits.heartbeat_s:
            with contextlib.suppress(TokenroomError):  # the request itself can wait out a fault
                await self.models()
        if name in self._seen_at:
            return name
        twin = name.removesuffix(_LATEST) if name.endswith(_LATEST) else name + _LATEST
        if latest and (twin in self._seen_at or twin in self.aliases.targets):
            return self.aliases.targets.get(twin, twin)
        return patterned or (latest and self.aliases.by_pattern(twin)) or name
