"""Tells which engine answers at an address, with requests that load nothing."""

import asyncio
from dataclasses import replace
from typing import Any

from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS, EngineKind
from tokenroom_boxagent.engines.json_path import at, items, text
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.limits import Limits

_LOOK_S = 1


async def detect(endpoint: Endpoint) -> EngineKind:
    """An engine that we cannot name but that lists models is of the kind `openai`."""
    prefix, listing = "/v1", await endpoint.get("/v1/models", needs_key=True)
    if not _is_listing(listing):
        prefix, listing = "", await endpoint.get("/models")
    entry = at(listing, "data", 0)
    for kind in ENGINE_KINDS.values():
        if kind.owned_by == text(entry, "owned_by"):
            return kind if kind.prefix == "" else replace(kind, prefix=prefix)
    for kind in ENGINE_KINDS.values():
        if kind.sign and kind.sign[1] in await endpoint.get_bytes(kind.sign[0]):
            return kind
    if not _is_listing(listing):
        raise EngineDownError(f"{endpoint.name} has no OpenAI model list at /v1/models.")
    # MLX has no mark of its own: it lists repositories and paths, with a date and no owner.
    if entry and all(_is_like_mlx(other) for other in items(listing, "data")):
        return ENGINE_KINDS["mlx"]
    return replace(ENGINE_KINDS["openai"], prefix=prefix)


def _is_listing(listing: Any) -> bool:
    return isinstance(at(listing, "data"), list)


def _is_like_mlx(entry: Any) -> bool:
    return "/" in text(entry, "id") and at(entry, "created") and not at(entry, "owned_by")


def usual_ports() -> list[int]:
    return sorted({port for kind in ENGINE_KINDS.values() for port in kind.ports})


async def find_local_engines(limits: Limits) -> list[tuple[EngineKind, str]]:
    """The engines on their usual loopback ports, with their addresses. Attaches none."""

    async def look(port: int) -> tuple[EngineKind, str] | None:
        url = f"http://127.0.0.1:{port}"
        try:
            async with Endpoint(url, None, limits) as endpoint, asyncio.timeout(_LOOK_S):
                kind = await detect(endpoint)
        except (TokenroomError, TimeoutError):
            return None
        return None if kind.port is None else (kind, url)

    return [found for found in await asyncio.gather(*map(look, usual_ports())) if found]
