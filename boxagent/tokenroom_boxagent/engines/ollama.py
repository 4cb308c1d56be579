"""The adapter for Ollama. It uses Ollama's own API, because /v1 truncates prompts and reloads.

A "runner" is an entry of /api/ps: a process of Ollama's that holds one model's weights.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil

from tokenroom_boxagent.engines import base, engine_errors, ollama_chat
from tokenroom_boxagent.engines.base import EngineModel, EngineSnapshot, LoadedModel, Vectors
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.sse import LineSplitter
from tokenroom_boxagent.engines.thinking import COMMON_EFFORTS
from tokenroom_boxagent.files.fingerprint import sizes_in
from tokenroom_boxagent.files.gguf_header import ModelShape, shape_of
from tokenroom_boxagent.files.quant_names import quant_of
from tokenroom_boxagent.output.json_path import at, count, items, parse, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_common.hostnames import is_loopback
from tokenroom_protocol.identity import LABEL_CHARS, UNKNOWN, ModelIdentity
from tokenroom_protocol.options import EFFORTS
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Continues
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import Generation

# `keep_alive: -1` lasts 292 years. Ours lasts 150, which tells our pins from the server's own.
_OUR_KEEP_ALIVE = f"{150 * 365 * 24}h"
_OUR_YEARS = range(100, 200)
_DEFAULT_CAPACITY = 3
_LEAST_DEFAULT_CTX = 4096
_KEPT_DESCRIPTIONS = 256
_POLL_S = 0.05


@dataclass(frozen=True)
class _Description:
    """What /api/show says about a model."""

    model: EngineModel | None
    """None if it can neither chat nor embed."""
    weights_path: str
    shape: ModelShape


class Ollama(base.SharedEngine):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._descriptions: dict[tuple[str, str], _Description] = {}
        self._runner_names: dict[str, str] = {}
        """Each wanted model's runner. Models with the same weights share one, under one name."""

    async def models(self) -> list[EngineModel]:
        return [
            replace(model, ctx=count(entry, "context_length"), loaded_by_other=not _is_ours(entry))
            for name, entry in (await self._loaded()).items()
            if (model := (await self._describe(name, entry)).model)
        ]

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        runner = await self._runner_of(model)
        add_event = partial(ollama_chat.add_chat_event, answer, request)
        await self._stream(request, "/api/chat", _chat_body(model, request, runner), add_event)

    async def complete(
        self, model: EngineModel, request: CompletionRequest, output: PartialText
    ) -> None:
        if request.prompt == "" and request.suffix is None:  # Ollama would only load the model
            output.finish_reason = "stop"
            return
        runner = await self._runner_of(model)
        body = ollama_chat.completion_body(request, count(runner, "context_length"))
        body |= _keep_loaded(runner) | {"model": model.name}
        add_event = partial(ollama_chat.add_text_event, output, request)
        await self._stream(request, "/api/generate", body, add_event)

    async def features(self, model: EngineModel) -> set[str]:
        return {*ENGINE_KINDS["ollama"].features, *model.features}

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        runner = await self._runner_of(model)
        ctx = count(runner, "context_length")
        body = {"model": model.name, "input": texts, "truncate": truncate} | _keep_loaded(runner)
        # Ollama compares the context that was asked for, not the one that it capped it to.
        trained = (await self._describe(model.name, runner)).shape.trained_ctx
        if ctx and (_is_ours(runner) or not ctx == trained <= _LEAST_DEFAULT_CTX):
            body["options"] = {"num_ctx": ctx}
        response = await self._endpoint.fetch("POST", "/api/embed", json=body)
        if response.status != 200:
            raise engine_errors.classify(*response, texts, ctx)
        reply = parse(response.body)
        rows = items(reply, "embeddings")
        return Vectors.checked(rows, len(texts), count(reply, "prompt_eval_count"))

    async def continues(self, model: EngineModel) -> set[Continues]:
        # It depends on the template: some close the last turn and answer afresh.
        return {Continues.TEXT} if await self.leaves_open(model, "content") else set()

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        if (runner := (await self._loaded()).get(model.name)) is None:
            return ""
        body = _chat_body(model, request, runner) | {"stream": False, "_debug_render_only": True}
        reply = await self._endpoint.post("/api/chat", body, optional=True)
        return text(reply, "_debug_info", "rendered_template")

    async def ping(self) -> None:
        await self._endpoint.get("/api/version")

    async def snapshot(self, wanted: list[str]) -> EngineSnapshot:
        tags = {text(e, "name"): e for e in items(await self._endpoint.get("/api/tags"), "models")}
        described = {n: await self._describe(n, tags[n]) for n in wanted if n in tags}
        # List them only once: between two lists, another program could take a runner over.
        runners, runner_names = await self._runners(), dict[str, str]()
        for name, runner in runners.items():
            if described and (path := (await self._describe(name, runner)).weights_path):
                runner_names |= {n: name for n in described if described[n].weights_path == path}
        self._runner_names = runner_names
        running = self._with_aliases(runners)
        hidden = {name for alias, name in runner_names.items() if alias != name} - set(wanted)
        loaded = [_loaded_model(name, running[name]) for name in running if name not in hidden]
        capacity = None
        if any(name not in running for name in wanted):  # it matters only before a load
            capacity = await asyncio.to_thread(_capacity, self._endpoint.url)
        sizes = {name: count(entry, "size") for name, entry in tags.items()}
        kv_bytes = {name: described[name].shape.kv_bytes_per_token for name in described}
        return EngineSnapshot(loaded, sizes, capacity, evicts_when_full=True, kv_bytes=kv_bytes)

    async def load(self, name: str, ctx: int | None) -> None:
        body = {"model": name, "keep_alive": _OUR_KEEP_ALIVE, "shift": False}
        shown, route = await self._show(name), "/api/chat"
        if shown.model and shown.model.embeds:
            route, ctx = "/api/embed", ctx or base.EMBEDDING_CTX
            ctx = min(ctx, shown.shape.trained_ctx or ctx)  # as each request will name it
        await self._endpoint.post(route, body | ({"options": {"num_ctx": ctx}} if ctx else {}))

    async def unload(self, name: str) -> None:
        # Ollama lets running requests finish first, so it need not report them in `is_busy`.
        await self._endpoint.post("/api/chat", {"model": name, "keep_alive": 0})
        while name in await self._loaded():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    async def _stream(
        self,
        request: Generation[Any],
        route: str,
        body: dict[str, Any],
        add_event: Callable[[Any], None],
    ) -> None:
        lines, ctx = (
            LineSplitter(self._endpoint.limits.frame_bytes),
            count(body, "options", "num_ctx"),
        )

        def on_data(data: bytes) -> bool:
            for line in filter(None, lines.feed(data)):
                if at(event := parse(line), "error"):
                    raise engine_errors.classify(200, line, request, ctx)
                add_event(event)
            return False

        response = await self._endpoint.stream(route, body, on_data, ENGINE_KINDS["ollama"])
        if response and response.status != 200:
            raise engine_errors.classify(*response, request, ctx)
        if response:
            on_data(response.body)

    async def _runner_of(self, model: EngineModel) -> Any:
        if (runner := (await self._loaded()).get(model.name)) is None:
            raise engine_errors.unloaded(model.name)
        return runner

    async def _loaded(self) -> dict[str, Any]:
        return self._with_aliases(await self._runners())

    async def _runners(self) -> dict[str, Any]:
        reply = await self._endpoint.get("/api/ps", needs_key=True)
        if not isinstance(reply, dict) or "models" not in reply:
            raise EngineDownError(f"{self._endpoint.name} does not answer like Ollama.")
        return {text(runner, "name"): runner for runner in items(reply, "models")}

    def _with_aliases(self, runners: dict[str, Any]) -> dict[str, Any]:
        """Add each wanted model that shares a runner, under its own name."""
        return runners | {a: runners[n] for a, n in self._runner_names.items() if n in runners}

    async def _describe(self, name: str, entry: Any) -> _Description:
        """Return `_show(name)`, cached by the digest in an entry of /api/ps or /api/tags."""
        if (key := (name, text(entry, "digest"))) not in self._descriptions:
            if len(self._descriptions) >= _KEPT_DESCRIPTIONS:
                self._descriptions.clear()
            self._descriptions[key] = await self._show(name)
        return self._descriptions[key]

    async def _show(self, name: str) -> _Description:
        shown = await self._endpoint.post("/api/show", {"model": name}, optional=True)
        info = found if isinstance(found := at(shown, "model_info"), dict) else {}
        source = re.search(r"^FROM (.+)", text(shown, "modelfile"), re.MULTILINE)
        path = source[1] if source else ""
        if model := _model_of(name, shown, info, path):
            tags = items(await self._endpoint.get("/api/tags"), "models")
            tag = next((tag for tag in tags if text(tag, "name") == name), None)
            model = replace(model, size=count(tag, "size"), modified=_modified(tag))
        return _Description(model, path, shape_of(info))


def _model_of(name: str, shown: Any, info: dict[str, Any], weights_path: str) -> EngineModel | None:
    capabilities = at(shown, "capabilities")
    if not isinstance(capabilities, list):
        return EngineModel(name, identity=_labelled(sizes_in(info), name, info))
    if "completion" in capabilities:
        thinks = "thinking" in capabilities
        return EngineModel(
            name,
            capabilities=tuple(c for c in ("tools", "vision", "thinking") if c in capabilities),
            features=frozenset(["infill"] * ("insert" in capabilities)),
            identity=_labelled(
                sizes_in(info), name, info
            ),  # its names for architectures are its own
            efforts=_efforts(items(shown, "thinking", "values")) if thinks else (),
            thinks_by_default=thinks and at(shown, "thinking", "default") is not False,
        )
    if "embedding" in capabilities:
        digest = re.search(r"sha256[-:]([0-9a-f]{64})", weights_path)  # the file is named after it
        identity = _labelled(ModelIdentity(sha256=digest[1] if digest else None), name, info)
        return EngineModel(name, capabilities=base.EMBEDS, identity=identity)
    return None


def _modified(tag: Any) -> int:
    try:
        return max(int(datetime.fromisoformat(text(tag, "modified_at")).timestamp()), 0)
    except ValueError:
        return 0


def _labelled(identity: ModelIdentity, name: str, info: dict[str, Any]) -> ModelIdentity | None:
    label = ModelIdentity(label=shorten(name, LABEL_CHARS), quant=quant_of(name, info))
    return None if identity == UNKNOWN else identity.completed_by(label)


def _efforts(values: list[Any]) -> tuple[str, ...]:
    """Read the values that later releases list for `think`. Without levels it is on or off."""
    if not values:
        return ("none", *COMMON_EFFORTS)
    levels = tuple(effort for effort in EFFORTS if effort in values)
    return ("none", *levels) if levels and False in values else levels


def _loaded_model(name: str, runner: Any) -> LoadedModel:
    is_alias = text(runner, "name") != name
    return LoadedModel(
        name,
        ctx=count(runner, "context_length"),
        size=count(runner, "size"),
        on_gpu=count(runner, "size_vram") / max(count(runner, "size"), 1),
        expires=_years_left(runner) < _OUR_YEARS.start,
        pinned_by_other=_years_left(runner) >= _OUR_YEARS.stop
        or (is_alias and not _is_ours(runner)),
    )


def _chat_body(model: EngineModel, request: ChatRequest, runner: Any) -> dict[str, Any]:
    body = ollama_chat.body_for(request, count(runner, "context_length"), model.efforts)
    return body | _keep_loaded(runner) | {"model": model.name}


def _keep_loaded(runner: Any) -> dict[str, Any]:
    """Return the fields that keep a request from changing how the model is loaded."""
    if _is_ours(runner):
        return {"shift": False}  # on another program's model, this could cause a reload
    # Should the model be reloaded all the same, its pin stays.
    return {"keep_alive": -1} if _years_left(runner) >= _OUR_YEARS.stop else {}


def _is_ours(runner: Any) -> bool:
    return _years_left(runner) in _OUR_YEARS


def _years_left(runner: Any) -> int:
    year = text(runner, "expires_at")[:4]
    return int(year) - time.gmtime().tm_year if year.isdecimal() else 0


def _capacity(url: str) -> int | None:
    """Return how many models a local Ollama holds at once. Only its environment says that."""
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
