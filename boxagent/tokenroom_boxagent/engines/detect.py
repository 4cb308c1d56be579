"""Finds out which kind of engine answers at an address, with requests that load nothing."""

import asyncio
from dataclasses import replace
from typing import Any

from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS, EngineKind
from tokenroom_boxagent.output.json_path import at, text
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.limits import Limits

_PROBE_S = 1


async def detect(endpoint: Endpoint) -> EngineKind:
    """Return the engine's kind. An unknown one that lists models is of the kind `openai`."""
    prefix, models = "/v1", at(await endpoint.get("/v1/models", needs_key=True), "data")
    if not isinstance(models, list):
        prefix, models = "", at(await endpoint.get("/models"), "data")
    for kind in ENGINE_KINDS.values():
        if kind.owned_by == text(models, 0, "owned_by"):
            return kind if kind.prefix == "" else replace(kind, prefix=prefix)
    for kind in ENGINE_KINDS.values():
        if kind.signature and kind.signature[1] in await endpoint.get_bytes(kind.signature[0]):
            return kind
    if not isinstance(models, list):
        raise EngineDownError(f"{endpoint.name} has no OpenAI model list at /v1/models.")
    # MLX has no mark of its own: it lists repositories and paths, with a date and no owner.
    if models and all(map(_is_like_mlx, models)):
        return ENGINE_KINDS["mlx"]
    return replace(ENGINE_KINDS["openai"], prefix=prefix)


def _is_like_mlx(entry: Any) -> bool:
    return "/" in text(entry, "id") and at(entry, "created") and not at(entry, "owned_by")


def usual_ports() -> list[int]:
    return sorted({port for kind in ENGINE_KINDS.values() for port in kind.ports})


async def find_local_engines(limits: Limits) -> list[tuple[EngineKind, str]]:
    """Return the kind and address of each engine that answers on a usual loopback port."""

    async def probe(port: int) -> tuple[EngineKind, str] | None:
        url = f"http://127.0.0.1:{port}"
        try:
            async with Endpoint(url, None, limits) as endpoint, asyncio.timeout(_PROBE_S):
                kind = await detect(endpoint)
        except (TokenroomError, TimeoutError):
            return None
        return None if kind.port is None else (kind, url)

    return [found for found in await asyncio.gather(*map(probe, usual_ports())) if found]
