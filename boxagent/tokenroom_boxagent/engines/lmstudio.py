"""LM Studio: OpenAI's API for chat, and its own for what is loaded."""

from typing import Any

from tokenroom_boxagent.engines.base import EMBEDS, EngineModel, EngineSnapshot, LoadedModel
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.json_path import at, count, items, text
from tokenroom_boxagent.engines.openai import OpenAIEngine
from tokenroom_boxagent.engines.thinking import COMMON_LEVELS
from tokenroom_protocol.options import EFFORTS


class LMStudio(OpenAIEngine):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, ENGINE_KINDS["lmstudio"])

    async def models(self) -> list[EngineModel]:
        return [
            EngineModel(
                key,
                ctx=count(instance, "config", "context_length"),
                slots=count(instance, "config", "parallel"),
                capabilities=_capabilities(entry),
                efforts=_efforts(items(entry, "capabilities", "reasoning", "allowed_options")),
                thinks_unasked=text(entry, "capabilities", "reasoning", "default")
                not in ("", "off"),
            )
            for key, entry in (await self._catalogue()).items()
            if (instance := at(entry, "loaded_instances", 0))
        ]

    async def _name_if_loaded(self, model: EngineModel) -> str | None:
        return await self._instance_of(model.name)

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot:
        catalogue = await self._catalogue()
        residents = [LoadedModel(model.name, model.ctx) for model in await self.models()]
        sizes = {key: count(entry, "size_bytes") for key, entry in catalogue.items()}
        return EngineSnapshot(residents, sizes, capacity=None)

    async def is_busy(self, name: str) -> bool:
        return False  # it does not say

    async def load(self, name: str, ctx: int | None) -> None:
        profile = {"context_length": ctx} if ctx else {}
        await self._endpoint.post("/api/v1/models/load", {"model": name, **profile})

    async def unload(self, name: str) -> None:
        if instance := await self._instance_of(name):
            await self._endpoint.post("/api/v1/models/unload", {"instance_id": instance})

    async def _instance_of(self, key: str) -> str | None:
        return text((await self._catalogue()).get(key), "loaded_instances", 0, "id") or None

    async def _catalogue(self) -> dict[str, Any]:
        listing = await self._endpoint.get("/api/v1/models", needs_key=True)
        if not isinstance(at(listing, "models"), list):
            raise EngineDownError(f"{self._endpoint.name} lacks the API of LM Studio 0.4.")
        entries = items(listing, "models")
        return {text(e, "key"): e for e in entries if text(e, "type") in ("llm", "embedding")}


def _capabilities(entry: Any) -> tuple[str, ...]:
    if text(entry, "type") == "embedding":
        return EMBEDS
    able = {
        "tools": True,  # it offers them to every model, also those not trained for them
        "vision": at(entry, "capabilities", "vision"),
        "thinking": at(entry, "capabilities", "reasoning"),
    }
    return tuple(name for name in able if able[name])


def _efforts(allowed: list[Any]) -> tuple[str, ...]:
    """It lists none for many a model that thinks all the same."""
    named = tuple(level for level in EFFORTS if level in allowed)
    return ("none",) * ("off" in allowed or not allowed) + (named or COMMON_LEVELS)
