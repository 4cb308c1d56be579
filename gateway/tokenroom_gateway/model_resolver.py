"""Resolves the model name in a request, through aliases, patterns and Ollama's default tag."""

import contextlib
import math
import time
from collections.abc import Collection

from tokenroom_common.aliases import Aliases
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Backend
from tokenroom_protocol.limits import Limits

_LATEST = ":latest"


class ModelResolver:
    def __init__(
        self, backend: Backend, aliases: Aliases, limits: Limits, agents: Collection[str] = ()
    ) -> None:
        self._agents = agents
        self._aliases = aliases
        self._backend = backend
        self._limits = limits
        self._listed_at = -math.inf
        self._seen_at: dict[str, float] = {}
        self._listed: dict[str, ModelInfo] = {}

    async def list_models(self) -> dict[str, ModelInfo]:
        """Return the backend's models by name, and remember their names."""
        models = self._listed = {model.model: model for model in await self._backend.models()}
        now = self._listed_at = time.monotonic()
        # Keep recent names, or an alias pattern would match a model whose box is briefly offline.
        recent = {m: at for m, at in self._seen_at.items() if now - at < self._limits.deadline_s}
        self._seen_at = recent | dict.fromkeys(models, now)
        return models

    def has_listed(self, model: str) -> bool:
        return model in self._seen_at

    def _is_model(self, name: str) -> bool:
        """An agent, or a model with a fallback, counts however long it is away."""
        return name in self._seen_at or name in self._aliases.fallbacks or name in self._agents

    async def seems_to_lack(self, model: str | None, capability: str) -> bool:
        """Return whether the model is listed without a capability. None stands for any model."""
        await self._refresh()
        meant = [info for name, info in self._listed.items() if model in (None, name)]
        return any(m.capabilities is not None and not m.can(capability) for m in meant)

    async def _refresh(self) -> None:
        if time.monotonic() - self._listed_at >= self._limits.heartbeat_s:
            with contextlib.suppress(TokenroomError):  # the request itself can wait out an outage
                await self.list_models()

    async def resolve(self, name: str, tag_optional: bool) -> str:
        """Return the model for a name. With `tag_optional`, it may gain or lose `:latest`."""
        if name in self._aliases.targets:
            return self._aliases.targets[name]
        by_pattern = self._aliases.by_pattern(name)
        if by_pattern is None and not tag_optional:
            return name
        await self._refresh()
        if self._is_model(name):
            return name
        retagged = name.removesuffix(_LATEST) if name.endswith(_LATEST) else name + _LATEST
        if tag_optional and (self._is_model(retagged) or retagged in self._aliases.targets):
            return self._aliases.targets.get(retagged, retagged)
        return by_pattern or (tag_optional and self._aliases.by_pattern(retagged)) or name
