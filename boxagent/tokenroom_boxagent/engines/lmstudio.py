"""The adapter for LM Studio. It chats through OpenAI's API, and loads models through its own."""

from typing import Any

from tokenroom_boxagent.engines import base
from tokenroom_boxagent.engines.base import EMBEDS, EngineModel, EngineSnapshot, LoadedModel
from tokenroom_boxagent.engines.engine_errors import EngineDownError, unloaded
from tokenroom_boxagent.engines.openai import OpenAIEngine
from tokenroom_boxagent.engines.thinking import COMMON_EFFORTS
from tokenroom_boxagent.output.json_path import at, count, items, text
from tokenroom_protocol.options import EFFORTS


class LMStudio(OpenAIEngine, base.SharedEngine):
    async def models(self) -> list[EngineModel]:
        return [
            _model_of(entry, instance)
            for entry in (await self._model_list()).values()
            if (instance := at(entry, "loaded_instances", 0))
        ]

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot:
        entries = await self._model_list()
        loaded = [LoadedModel(model.name, model.ctx) for model in await self.models()]
        sizes = {key: count(entry, "size_bytes") for key, entry in entries.items()}
        return EngineSnapshot(loaded, sizes, capacity=None)

    async def load(self, name: str, ctx: int | None) -> None:
        settings = {"context_length": ctx} if ctx else {}
        await self.endpoint.post("/api/v1/models/load", {"model": name, **settings})

    async def unload(self, name: str) -> None:
        if instance := await self._instance_id(name):
            await self.endpoint.post("/api/v1/models/unload", {"instance_id": instance})

    async def _loaded_name(self, model: EngineModel) -> str:
        if instance := await self._instance_id(model.name):
            return instance
        raise unloaded(model.name)

    async def _instance_id(self, key: str) -> str:
        return text((await self._model_list()).get(key), "loaded_instances", 0, "id")

    async def _model_list(self) -> dict[str, Any]:
        entries = at(await self.endpoint.get("/api/v1/models", needs_key=True), "models")
        if not isinstance(entries, list):
            raise EngineDownError(f"{self.endpoint.name} lacks the API of LM Studio 0.4.")
        return {text(e, "key"): e for e in entries if text(e, "type") in ("llm", "embedding")}


def _model_of(entry: Any, instance: Any) -> EngineModel:
    reasoning = at(entry, "capabilities", "reasoning")
    # It offers tools to every model, also to those that were not trained for them.
    supports = {"tools": True, "vision": at(entry, "capabilities", "vision"), "thinking": reasoning}
    embeds = text(entry, "type") == "embedding"
    allowed = items(reasoning, "allowed_options")  # empty for many a model that does think
    efforts = tuple(effort for effort in EFFORTS if effort in allowed) or COMMON_EFFORTS
    return EngineModel(
        text(entry, "key"),
        ctx=count(instance, "config", "context_length"),
        size=count(entry, "size_bytes"),
        slots=count(instance, "config", "parallel"),
        capabilities=EMBEDS if embeds else tuple(filter(supports.get, supports)),
        efforts=("none", *efforts) if "off" in allowed or not allowed else efforts,
        thinks_by_default=text(reasoning, "default") not in ("", "off"),
    )
