"""Engines that speak OpenAI's chat completions."""

from typing import Any

import orjson

from tokenroom_boxagent.engines import engine_errors, json_path
from tokenroom_boxagent.engines.base import EMBEDS, GREETING, EngineModel, Vectors, not_resident
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import EngineKind, ModelListRoute
from tokenroom_boxagent.engines.json_path import at, count, items, text
from tokenroom_boxagent.engines.sse import Events
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.jobs import Continues
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatRequest, estimate_tokens

_SERVED = (None, "llm", "embedding")
_ASSUMED_CTX = 32768
_PROMPT_FIELDS = {"model", "messages", "tools", "chat_template_kwargs"}
_PROMPT_FIELDS |= {"continue_final_message", "add_generation_prompt"}
_CONTEXT_FIELDS = (
    ("meta", "n_ctx"),
    ("max_model_len",),
    ("context_length",),
    ("context_window",),
    ("max_input_tokens",),
)


class OpenAIEngine:
    def __init__(
        self,
        endpoint: Endpoint,
        kind: EngineKind,
        *,
        named: tuple[str, ...] = (),
        query: dict[str, str] | None = None,
    ) -> None:
        """With `named`, those are its models, whatever it lists."""
        self._endpoint = endpoint
        self._kind = kind
        self._named = named
        self._query = query

    async def models(self) -> list[EngineModel]:
        if self._named:
            return [EngineModel(name) for name in self._named]
        sizes = {text(entry, "id"): listed_context(entry) for entry in await self._listed()}
        if self._kind.loads_on_demand and len(sizes) > 1:
            raise SetupError(
                f"{self._kind.title} would load any of its models for anyone. Choose one: "
                f"--engine '{self._endpoint.url}?model=NAME'. It has {shorten(', '.join(sizes))}."
            )
        embedders: dict[str, int] = {}
        if self._kind.loaded:
            embedders = await self._read(self._kind.loaded, ("embedding",))
            loaded = await self._read(self._kind.loaded)
            sizes = {name: ctx or sizes.get(name, 0) for name, ctx in loaded.items()}
        if self._kind.contexts:
            told = await self._read(self._kind.contexts)
            sizes = {name: ctx or told.get(name, 0) for name, ctx in sizes.items()}
        return [
            EngineModel(name, ctx, capabilities=EMBEDS if name in embedders else None)
            for name, ctx in sizes.items()
            if name
        ]

    async def is_set_to_embed(self, model: EngineModel) -> bool:
        return False

    async def continues(self, model: EngineModel) -> set[Continues]:
        if self._kind.continue_flags is None or await self._is_gpt_oss(model):
            return set()
        return {Continues.TEXT}

    async def _is_gpt_oss(self, model: EngineModel) -> bool:
        """Its prompts are in the Harmony format, in which these engines start a new turn.

        It may be served under any name, so its configuration and its template are asked too.
        """
        route = self._kind.model_type_route
        return (
            "gpt-oss" in model.name.lower()
            or (
                route is not None and at(await self._endpoint.get(route), "model_type") == "gpt_oss"
            )
            or "<|start|>user<|message|>" in await self.render(model, GREETING)
        )

    async def ping(self) -> None:
        if self._kind.answers_while_busy:
            await self._endpoint.get(f"{self._kind.prefix}/models")

    async def _listed(self) -> list[Any]:
        route = f"{self._kind.prefix}/models"
        listing = await self._endpoint.get(route, needs_key=True)
        if not isinstance(at(listing, "data"), list):
            raise EngineDownError(f"{self._endpoint.name} has no OpenAI model list at {route}.")
        return items(listing, "data")

    async def _read(
        self, listing: ModelListRoute, types: tuple[str | None, ...] = _SERVED
    ) -> dict[str, int]:
        """The models that a listing names, with their contexts."""
        return {
            text(entry, listing.name): count(entry, *listing.ctx)
            for entry in items(await self._endpoint.get(listing.route), listing.entries)
            if at(entry, "type") in types and at(entry, "loaded") is not False
        }

    async def _name_if_loaded(self, model: EngineModel) -> str | None:
        """Asked just before each request, of engines that would load the model for it."""
        if self._kind.loaded and model.name not in await self._read(self._kind.loaded):
            return None
        return model.name

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        cutting = self._kind.truncate_flags if truncate else {}
        return await self._embed(model, texts, {"input": texts, **cutting})

    async def _embed(self, model: EngineModel, texts: list[str], body: dict[str, Any]) -> Vectors:
        if (name := await self._name_if_loaded(model)) is None:
            raise not_resident(model)
        body = body | {"model": name, "encoding_format": "float"}
        route, headers = f"{self._kind.prefix}/embeddings", self._kind.headers
        async with self._endpoint.request(
            "POST", route, body, params=self._query, headers=headers
        ) as response:
            whole = await self._endpoint.read(response)
        if response.status != 200 or at(answer := json_path.event(whole), "error"):
            raise engine_errors.classify(response.status, whole, texts, model.ctx)
        entries = sorted(items(answer, "data"), key=lambda entry: count(entry, "index"))
        rows = [at(entry, "embedding") for entry in entries]
        return Vectors.checked(rows, len(texts), count(answer, "usage", "prompt_tokens"))

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        return count(await self._tokenize(model, request), "count") or None

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        if not (tokens := items(await self._tokenize(model, request), "tokens")):
            return ""
        body = {"model": model.name, "tokens": tokens}
        return text(await self._endpoint.post("/detokenize", body, optional=True), "prompt")

    async def _tokenize(self, model: EngineModel, request: ChatRequest) -> Any:
        if not self._kind.counts_chats:
            return None
        body = {k: v for k, v in self._body(model, request).items() if k in _PROMPT_FIELDS}
        return await self._endpoint.post("/tokenize", body, optional=True)

    def _body(self, model: EngineModel, request: ChatRequest) -> dict[str, Any]:
        fields = request.to_payload()
        if effort := fields.pop("reasoning_effort", None):
            fields = self._kind.thinking_switch(fields, effort)
        if request.max_tokens == REST_OF_CONTEXT:
            del fields["max_tokens"]
            if self._kind.needs_max_tokens:
                fields["max_tokens"] = _rest_of_context(model, request)
        for reword in self._kind.rewordings:
            fields = reword(fields)
        body = {self._kind.renames.get(field, field): value for field, value in fields.items()}
        # Always streamed: a closed connection reliably stops only a streaming engine.
        body |= {"model": model.name, "stream": True, "stream_options": {"include_usage": True}}
        if request.messages[-1].role == "assistant":
            body |= self._kind.continue_flags or {}
        return body

    async def chat(self, model: EngineModel, request: ChatRequest, draft: PartialAnswer) -> None:
        if (name := await self._name_if_loaded(model)) is None:
            raise not_resident(model)
        body = self._body(model, request) | {"model": name}
        events = Events(self._endpoint.limits.frame_bytes)

        def take(data: bytes) -> bool:
            for event in events.feed(data):
                if event == b"[DONE]" and draft.finish_reason:
                    return True
                if event not in (b"", b"[DONE]") and not _take(event, "delta", draft):
                    raise engine_errors.of_chat(200, event, request, model.ctx)
            return False

        route = f"{self._kind.prefix}/chat/completions"
        whole = await self._endpoint.stream(route, body, take, self._query, self._kind)
        if whole and (whole.status != 200 or not _take(whole.body, "message", draft)):
            raise engine_errors.of_chat(whole.status, whole.body, request, model.ctx)


def listed_context(entry: Any) -> int:
    """Returns the context size in an entry of a model list, or 0 if it has none."""
    return next(filter(None, (count(entry, *field) for field in _CONTEXT_FIELDS)), 0)


def _rest_of_context(model: EngineModel, request: ChatRequest) -> int:
    ctx = model.ctx or _ASSUMED_CTX
    # An estimate may be too high, and must not cut an answer short.
    room = ctx - estimate_tokens(request) // 2
    return room if room > 0 else ctx


def _plain_token(event: Any) -> str | None:
    """Nearly every event is one, so it is looked for first."""
    try:
        choice = event["choices"][0]
        (field, word), *more = choice["delta"].items()
        if more or choice.get("finish_reason") or event.get("usage") or "error" in event:
            return None
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    return word if field == "content" and isinstance(word, str) else None


def _take(data: bytes, holder: str, draft: PartialAnswer) -> bool:
    """Adds a chunk, or a whole completion, to the draft. False if it is an error instead."""
    event = json_path.event(data)
    if word := _plain_token(event):
        draft.add_text(word, "")
        return True
    if at(event, "error") or at(event, "object") == "error":
        return False
    choice = at(event, "choices", 0)
    delta = at(choice, holder)
    draft.add_text(
        text(delta, "content")
        or "".join(text(part, "text") for part in items(delta, "content"))
        or text(delta, "refusal"),
        text(delta, "reasoning_content") or text(delta, "reasoning"),
    )
    for position, call in enumerate(items(delta, "tool_calls")):
        index = position if holder == "message" else at(call, "index")
        arguments = at(call, "function", "arguments")
        draft.add_call(
            index if isinstance(index, int) else None,
            text(call, "id"),
            text(call, "function", "name"),
            orjson.dumps(arguments).decode() if isinstance(arguments, dict) else text(arguments),
        )
    draft.finish_reason = text(choice, "finish_reason") or draft.finish_reason
    if usage := at(event, "usage"):
        prompt, completion = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        draft.usage = Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens"),
            reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens") or None,
        )
    return True
