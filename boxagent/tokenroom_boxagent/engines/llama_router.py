"""The adapter for llama-server's router, which holds several models."""

import asyncio
import re
import time
from http import HTTPStatus
from typing import Any

from tokenroom_boxagent.engines.base import EngineModel, EngineSnapshot, LoadedModel
from tokenroom_boxagent.engines.llamacpp import NO_LOAD, LlamaServer, model_of
from tokenroom_boxagent.output.json_path import at, count, items, text
from tokenroom_protocol.errors import BadRequestError, ModelError

_SERVING_STATES = ("loaded", "sleeping")
_POLL_S = 0.1
_DOWNLOAD_FLAG = re.compile(r"--.*(hf|url|docker)")


class LlamaRouter(LlamaServer):
    query = NO_LOAD

    async def models(self) -> list[EngineModel]:
        return [
            model_of(entry, await self._get("/props", name))
            for name, entry in (await self._model_list()).items()
            if _state(entry) in _SERVING_STATES
        ]

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot:
        entries, props = await self._model_list(), await self.endpoint.get("/props")
        loaded = [
            LoadedModel(
                name,
                ctx=count(entry, "meta", "n_ctx"),
                pinned_by_other="load-on-startup = true" in text(entry, "status", "preset"),
            )
            for name, entry in entries.items()
            if _state(entry) != "unloaded"
        ]
        capacity = count(props, "max_instances") or None
        return EngineSnapshot(loaded, dict.fromkeys(entries, 0), capacity)

    async def is_busy(self, name: str) -> bool:
        if _state((await self._model_list()).get(name)) != "loaded":
            return False  # and /slots would wake it
        return any(at(slot, "is_processing") for slot in items(await self._get("/slots", name)))

    async def load(self, name: str, ctx: int | None) -> None:
        if ctx is not None:
            raise BadRequestError("The router takes the context from its presets. Drop --ctx.")
        await self.endpoint.post("/models/load", {"model": name})  # it replies before it loads
        heard_at, wait_s = time.monotonic(), self.endpoint.limits.engine_listen_s
        while _state(entry := (await self._model_list()).get(name)) not in _SERVING_STATES:
            if _state(entry) == "unloaded":
                code = at(entry, "status", "exit_code")
                raise ModelError(
                    f"The router's server for it exited with code {code}; see its log."
                )
            if await self._may_be_alive(name, entry):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > wait_s:
                await self.unload(name)
                raise ModelError(
                    f"The router's server for it ended or does not listen (limit engine_listen_s: "
                    f"{wait_s:g}); see its log."
                )
            await asyncio.sleep(_POLL_S)

    async def unload(self, name: str) -> None:
        await self.endpoint.post("/models/unload", {"model": name})
        while _state((await self._model_list()).get(name)) != "unloaded":  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _may_be_alive(self, name: str, entry: Any) -> bool:
        """Check on a `loading` model's server. The router can miss one that fails at once."""
        if any(_DOWNLOAD_FLAG.match(str(word)) for word in items(entry, "status", "args")):
            return True  # a server listens only after its downloads
        response = await self.endpoint.fetch("GET", "/props" + NO_LOAD, params={"model": name})
        return response.status != HTTPStatus.INTERNAL_SERVER_ERROR  # 503 while it loads


def _state(entry: Any) -> str:
    return text(entry, "status", "value") or "unloaded"
