"""The adapters for llama-server with one model, and for its router with several."""

import asyncio
import re
import time
from http import HTTPStatus
from typing import Any

from tokenroom_boxagent.engines.base import EngineModel, EngineSnapshot, LoadedModel, Vectors
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.openai import OpenAIEngine, context_in
from tokenroom_boxagent.engines.thinking import COMMON_EFFORTS
from tokenroom_boxagent.output.json_path import at, count, items, text
from tokenroom_protocol.errors import BadRequestError, ContextExceededError, ModelError
from tokenroom_protocol.identity import LABEL_CHARS, ModelIdentity
from tokenroom_protocol.jobs import Continues
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import ChatRequest

_SERVING_STATES = ("loaded", "sleeping")
_POLL_S = 0.1
_THINKS = re.compile(r"think>|\[THINK\]|thinking\b|_THINKING|reasoning_(?:effort|content)")
_DOWNLOAD_FLAG = re.compile(r"--.*(hf|url|docker)")
_MOST_CHARS_PER_TOKEN = 64
# Without this, the router would load a model for any question about it, and evict another.
_NO_LOAD = "?autoload=false"


class LlamaServer(OpenAIEngine):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, ENGINE_KINDS["llamacpp"])

    async def models(self) -> list[EngineModel]:
        entries, props = await self._model_list(), await self.endpoint.get("/props")
        return [_model_of(entry, props) for name, entry in entries.items() if name]

    async def is_set_to_embed(self, model: EngineModel) -> bool:
        body = {"model": model.name, "input": "Hi"}
        return bool(items(await self._post("/v1/embeddings", body), "data"))

    async def continues(self, model: EngineModel) -> set[Continues]:
        # It depends on the build and the template, so we look at the prompts that they make.
        if not await self.leaves_open(model, "content"):
            return set()
        reasons = await self.leaves_open(model, "reasoning_content")
        return {Continues.TEXT, Continues.JSON} | ({Continues.REASONING} if reasons else set())

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        return text(await self._post("/apply-template", self._chat_body(model, request)), "prompt")

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        try:
            return await self._embed(model, texts, {})
        except ContextExceededError as error:
            if not truncate or error.ctx < 2:
                raise
            most = error.ctx - 1  # with some poolings, a text that fills the context is refused
        truncated = [await self._truncate(model, content, most) or content for content in texts]
        return await self._embed(model, texts, {"input": truncated})

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        if any(turn.images for turn in request.messages):
            return None  # only the projector knows what an image costs
        props = await self._get("/props", model.name)
        if props is None or at(props, "is_sleeping"):  # the routes below would wake it
            return None
        if prompt := await self.render(model, request):
            return len(await self._tokens(model, prompt)) or None
        return None

    def _chat_body(self, model: EngineModel, request: ChatRequest) -> dict[str, Any]:
        body = super()._chat_body(model, request)
        if "thinking" in (model.capabilities or ()):
            body["reasoning_format"] = "auto"  # whatever it was started with
        return body

    async def _truncate(self, model: EngineModel, content: str, most: int) -> list[int]:
        """Return the first tokens of a text, and the end marker that the model pools on."""
        tokens = await self._tokens(model, content[: most * _MOST_CHARS_PER_TOKEN])
        if len(tokens) <= most:
            return tokens
        markers = await self._tokens(model, "")
        ending = tokens[-1:] if tokens[-1:] == markers[-1:] else []
        return tokens[: most - len(ending)] + ending

    async def _tokens(self, model: EngineModel, content: str) -> list[int]:
        body = {"model": model.name, "content": content, "add_special": True}
        return items(await self._post("/tokenize", body), "tokens")

    async def _get(self, route: str, name: str) -> Any:
        return await self.endpoint.get(route + _NO_LOAD, params={"model": name})

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        return await self.endpoint.post(route + _NO_LOAD, body, optional=True)


class LlamaRouter(LlamaServer):
    query = _NO_LOAD

    async def models(self) -> list[EngineModel]:
        return [
            _model_of(entry, await self._get("/props", name))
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
        response = await self.endpoint.fetch("GET", "/props" + _NO_LOAD, params={"model": name})
        return response.status != HTTPStatus.INTERNAL_SERVER_ERROR  # 503 while it loads


def _state(entry: Any) -> str:
    return text(entry, "status", "value") or "unloaded"


def _model_of(entry: Any, props: Any) -> EngineModel:
    """Return the model that an entry of the model list and its /props describe."""
    name, width = text(entry, "id"), count(entry, "meta", "n_embd")
    tools = at(props, "chat_template_caps", "supports_tools")
    template = text(props, "chat_template")
    thinks = bool(_THINKS.search(template))
    supports = {"tools": tools, "vision": at(props, "modalities", "vision"), "thinking": thinks}
    return EngineModel(
        name,
        ctx=count(props, "default_generation_settings", "n_ctx") or context_in(entry),
        slots=count(props, "total_slots"),
        capabilities=None if tools is None else tuple(filter(supports.get, supports)),
        efforts=COMMON_EFFORTS if "<|channel|>" in template else (),  # gpt-oss always thinks
        thinks_by_default=thinks,
        identity=ModelIdentity(label=shorten(name, LABEL_CHARS), width=width) if width else None,
    )
