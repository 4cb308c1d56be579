"""Ollama, through its own API: its /v1 truncates prompts and reloads models."""

import asyncio
import contextlib
import re
import time
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil

from tokenroom_boxagent.engines import engine_errors, ollama_chat
from tokenroom_boxagent.engines.base import (
    EMBEDDING_CTX,
    EMBEDS,
    EngineModel,
    EngineSnapshot,
    LoadedModel,
    Vectors,
    leaves_open,
    not_resident,
)
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.json_path import at, count, event, items, text
from tokenroom_boxagent.engines.sse import Lines
from tokenroom_boxagent.engines.thinking import COMMON_LEVELS
from tokenroom_boxagent.files.fingerprint import sizes_in
from tokenroom_boxagent.files.gguf_header import ModelShape, shape_of
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_common.hostnames import is_loopback
from tokenroom_protocol.identity import LABEL_CHARS, UNKNOWN, ModelIdentity
from tokenroom_protocol.jobs import Continues
from tokenroom_protocol.options import EFFORTS
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import ChatRequest

# `keep_alive: -1` lasts 292 years. Ours lasts 150, which tells our pins from the server's own.
_OUR_KEEP_ALIVE = f"{150 * 365 * 24}h"
_OUR_YEARS = range(100, 200)
_DEFAULT_CAPACITY = 3
_LEAST_DEFAULT_CTX = 4096
_KEPT_DESCRIPTIONS = 256
_POLL_S = 0.05


class Ollama:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._descriptions: dict[str, Any] = {}
        self._known_as: dict[str, str] = {}
        """Models with the same weights share a runner, which /api/ps lists under one name."""

    async def models(self) -> list[EngineModel]:
        found = []
        for name, entry in (await self._running()).items():
            shown = await self._describe(name, text(entry, "digest"))
            able = shown["capabilities"]
            model = EngineModel(
                name,
                count(entry, "context_length"),
                loaded_by_other=not _is_ours(entry),
                identity=shown["identity"],
            )
            if not isinstance(able, list):
                found.append(model)
            elif "completion" in able:
                found.append(_as_chat_model(model, able, shown["thinking"]))
            elif "embedding" in able:
                found.append(replace(model, capabilities=EMBEDS))
        return found

    async def chat(self, model: EngineModel, request: ChatRequest, draft: PartialAnswer) -> None:
        entry = (await self._running()).get(model.name)
        if entry is None:
            raise not_resident(model)
        ctx = count(entry, "context_length")
        body = _body(model, request, entry)
        async with self._endpoint.request("POST", "/api/chat", body) as response:
            if response.status != 200:
                raise engine_errors.classify(
                    response.status, await self._endpoint.read(response), request, ctx
                )
            lines = Lines(self._endpoint.limits.frame_bytes)
            async for data in response.content.iter_any():
                for line in filter(None, lines.feed(data)):
                    if at(parsed := event(line), "error"):
                        raise engine_errors.classify(response.status, line, request, ctx)
                    ollama_chat.take_line(parsed, draft)

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        entry = (await self._running()).get(model.name)
        if entry is None:
            raise not_resident(model)
        ctx = count(entry, "context_length")
        body = {"model": model.name, "input": texts, "truncate": truncate} | _as_loaded(entry)
        # Ollama compares the context that was asked for, not the one that it capped it to.
        trained = (await self._describe(model.name, text(entry, "digest")))["trained_ctx"]
        if ctx and (_is_ours(entry) or not ctx == trained <= _LEAST_DEFAULT_CTX):
            body["options"] = {"num_ctx": ctx}
        async with self._endpoint.request("POST", "/api/embed", body) as response:
            whole = await self._endpoint.read(response)
        if response.status != 200:
            raise engine_errors.classify(response.status, whole, texts, ctx)
        answer = event(whole)
        return Vectors.checked(
            items(answer, "embeddings"), len(texts), count(answer, "prompt_eval_count")
        )

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        return None  # it counts only what it evaluates

    async def is_set_to_embed(self, model: EngineModel) -> bool:
        return False

    async def continues(self, model: EngineModel) -> set[Continues]:
        """It depends on the template: some close the last turn and answer afresh."""
        return {Continues.TEXT} if await leaves_open(self, model, "content") else set()

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        if (entry := (await self._running()).get(model.name)) is None:
            return ""
        probe = _body(model, request, entry) | {"stream": False, "_debug_render_only": True}
        rendered = await self._endpoint.post("/api/chat", probe, optional=True)
        return text(rendered, "_debug_info", "rendered_template")

    async def ping(self) -> None:
        await self._endpoint.get("/api/version")

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot:
        tags = {text(e, "name"): e for e in items(await self._endpoint.get("/api/tags"), "models")}
        weights = {n: await self._weights(n, tags[n]) for n in wanted if n in tags}
        # One look: between two, another program could take a runner over under its own name.
        runners, known_as = await self._runners(), dict[str, str]()
        for name, entry in runners.items():
            own = await self._weights(name, entry) if weights else ""
            known_as |= {other: name for other in weights if own and weights[other] == own}
        self._known_as = known_as
        running = self._with_twins(runners)
        hidden = {name for other, name in self._known_as.items() if other != name} - set(wanted)
        residents = [
            LoadedModel(
                name,
                ctx=count(entry, "context_length"),
                size=count(entry, "size"),
                on_gpu=count(entry, "size_vram") / max(count(entry, "size"), 1),
                expires=_years_left(entry) < _OUR_YEARS.start,
                pinned_by_other=_years_left(entry) >= _OUR_YEARS.stop
                or (text(entry, "name") != name and not _is_ours(entry)),
            )
            for name, entry in running.items()
            if name not in hidden
        ]
        capacity = None
        if any(name not in running for name in wanted):  # it matters only before a load
            capacity = await asyncio.to_thread(_capacity, self._endpoint.url)
        sizes = {name: count(entry, "size") for name, entry in tags.items()}
        shown = {name: await self._describe(name, text(tags[name], "digest")) for name in weights}
        kv_bytes = {name: shown[name]["kv_bytes"] for name in shown}
        return EngineSnapshot(residents, sizes, capacity, evicts_unasked=True, kv_bytes=kv_bytes)

    async def is_busy(self, name: str) -> bool:
        return False  # it does not say, but it lets running requests finish before it unloads

    async def load(self, name: str, ctx: int | None) -> None:
        body = {"model": name, "keep_alive": _OUR_KEEP_ALIVE, "shift": False}
        shown = await self._endpoint.post("/api/show", {"model": name}, optional=True)
        able, route = items(shown, "capabilities"), "/api/chat"
        if "embedding" in able and "completion" not in able:
            route, ctx = "/api/embed", ctx or EMBEDDING_CTX
            ctx = min(ctx, _shape(shown).trained_ctx or ctx)  # as each request will name it
        await self._endpoint.post(route, body | ({"options": {"num_ctx": ctx}} if ctx else {}))

    async def unload(self, name: str) -> None:
        await self._endpoint.post("/api/chat", {"model": name, "keep_alive": 0})
        while name in await self._running():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _running(self) -> dict[str, Any]:
        return self._with_twins(await self._runners())

    async def _runners(self) -> dict[str, Any]:
        listing = await self._endpoint.get("/api/ps", needs_key=True)
        if not isinstance(listing, dict) or "models" not in listing:
            raise EngineDownError(f"{self._endpoint.name} does not answer like Ollama.")
        return {text(entry, "name"): entry for entry in items(listing, "models")}

    def _with_twins(self, runners: dict[str, Any]) -> dict[str, Any]:
        return runners | {alias: runners[n] for alias, n in self._known_as.items() if n in runners}

    async def _describe(self, name: str, digest: str) -> Any:
        if (key := f"{name}@{digest}") not in self._descriptions:
            if len(self._descriptions) >= _KEPT_DESCRIPTIONS:
                self._descriptions.clear()
            shown = await self._endpoint.post("/api/show", {"model": name}, optional=True)
            shape = _shape(shown)
            source = re.search(r"^FROM (.+)", text(shown, "modelfile"), re.MULTILINE)
            self._descriptions[key] = {
                "capabilities": at(shown, "capabilities"),
                "thinking": at(shown, "thinking"),
                "weights": source and source[1],
                "identity": _identity(name, shown, source[1] if source else ""),
                "kv_bytes": shape.kv_bytes_per_token,
                "trained_ctx": shape.trained_ctx,
            }
        return self._descriptions[key]

    async def _weights(self, name: str, entry: Any) -> str:
        return text(await self._describe(name, text(entry, "digest")), "weights")


def _as_chat_model(model: EngineModel, able: list[Any], thinking: Any) -> EngineModel:
    """Later releases describe a model's `thinking`. Without named levels it is a mere switch."""
    values = items(thinking, "values")
    named = tuple(level for level in EFFORTS if level in values)
    efforts = ("none",) * (False in values) + named if named else ()
    if "thinking" not in able:
        efforts = ()
    elif not values:
        efforts = ("none", *COMMON_LEVELS)
    return replace(
        model,
        capabilities=tuple(skill for skill in ("tools", "vision", "thinking") if skill in able),
        efforts=efforts,
        thinks_unasked="thinking" in able and at(thinking, "default") is not False,
    )


def _body(model: EngineModel, request: ChatRequest, entry: Any) -> dict[str, Any]:
    body = ollama_chat.body_for(request, count(entry, "context_length"), model.efforts)
    return body | _as_loaded(entry) | {"model": model.name}


def _shape(shown: Any) -> ModelShape:
    info = at(shown, "model_info")
    return shape_of(info if isinstance(info, dict) else {})


def _identity(name: str, shown: Any, blob_path: str) -> ModelIdentity | None:
    """Ollama names a blob after its SHA-256. Its names for architectures are its own, so unused."""
    able, info = items(shown, "capabilities"), at(shown, "model_info")
    if "embedding" in able and "completion" not in able:
        digest = re.search(r"sha256[-:]([0-9a-f]{64})", blob_path)
        known = ModelIdentity(sha256=digest[1] if digest else None)
    else:
        known = sizes_in(info if isinstance(info, dict) else {})
    label = ModelIdentity(label=shorten(name, LABEL_CHARS))
    return None if known == UNKNOWN else known.completed_by(label)


def _is_ours(entry: Any) -> bool:
    return _years_left(entry) in _OUR_YEARS


def _as_loaded(entry: Any) -> dict[str, Any]:
    """A new `shift` could reload another program's model. If it reloads anyway, its pin stays."""
    if _is_ours(entry):
        return {"shift": False}
    return {"keep_alive": -1} if _years_left(entry) >= _OUR_YEARS.stop else {}


def _years_left(entry: Any) -> int:
    year = text(entry, "expires_at")[:4]
    return int(year) - time.gmtime().tm_year if year.isdecimal() else 0


def _capacity(url: str) -> int | None:
    """No route tells how many models Ollama holds at once, but its process may, if it is ours."""
    parts = urlsplit(url)
    if not is_loopback(parts.hostname or ""):
        return None
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error, OSError):
            if process.info["name"] == "ollama" and any(
                c.status == psutil.CONN_LISTEN and c.laddr and c.laddr.port == parts.port
                for c in process.net_connections("tcp")
            ):
                limit = process.environ().get("OLLAMA_MAX_LOADED_MODELS", "").strip("\"' ")
                return (int(limit) if limit.isdecimal() else 0) or _DEFAULT_CAPACITY
    return None
