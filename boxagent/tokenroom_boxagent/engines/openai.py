"""The adapter for engines that speak OpenAI's chat completions and embeddings."""

from dataclasses import dataclass
from typing import Any, ClassVar

import orjson

from tokenroom_boxagent.engines import engine_errors
from tokenroom_boxagent.engines.base import EMBEDS, GREETING, Engine, EngineModel, Vectors
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import EngineKind, ModelListRoute
from tokenroom_boxagent.engines.sse import EventParser
from tokenroom_boxagent.output.json_path import at, count, items, parse, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.jobs import Continues
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatRequest, estimate_tokens

_SERVED_TYPES = (None, "llm", "embedding")
_ASSUMED_CTX = 32768
_PROMPT_FIELDS = {"model", "messages", "tools", "chat_template_kwargs"}
_PROMPT_FIELDS |= {"continue_final_message", "add_generation_prompt"}
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


@dataclass
class OpenAIEngine(Engine):
    endpoint: Endpoint
    kind: EngineKind
    model_names: tuple[str, ...] = ()
    """The models that the operator named. If there are any, the engine's list is not read."""
    query: ClassVar[str] = ""
    """Added to the path of each chat and embedding."""

    async def models(self) -> list[EngineModel]:
        if self.model_names:
            return [EngineModel(name) for name in self.model_names]
        contexts = {name: context_in(entry) for name, entry in (await self._model_list()).items()}
        if self.kind.loads_on_demand and len(contexts) > 1:
            raise SetupError(
                f"{self.kind.title} would load any of its models for anyone. Choose one: "
                f"--engine '{self.endpoint.url}?model=NAME'. It has {shorten(', '.join(contexts))}."
            )
        embedders: dict[str, int] = {}
        if self.kind.loaded_list:
            embedders = await self._contexts_at(self.kind.loaded_list, ("embedding",))
            loaded = await self._contexts_at(self.kind.loaded_list)
            contexts = {name: ctx or contexts.get(name, 0) for name, ctx in loaded.items()}
        if self.kind.context_list:
            more = await self._contexts_at(self.kind.context_list)
            contexts = {name: ctx or more.get(name, 0) for name, ctx in contexts.items()}
        return [
            EngineModel(name, ctx, capabilities=EMBEDS if name in embedders else None)
            for name, ctx in contexts.items()
            if name
        ]

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        body = self._chat_body(model, request) | {"model": await self._loaded_name(model)}
        events = EventParser(self.endpoint.limits.frame_bytes)

        def on_data(data: bytes) -> bool:
            for event in events.feed(data):
                if event == b"[DONE]":
                    if answer.finish_reason:
                        return True
                elif event and not _add_event(event, "delta", answer):
                    raise engine_errors.classify_chat(200, event, request, model.ctx)
            return False

        route = f"{self.kind.prefix}/chat/completions{self.query}"
        reply = await self.endpoint.stream(route, body, on_data, self.kind)
        if reply and not (reply.status == 200 and _add_event(reply.body, "message", answer)):
            raise engine_errors.classify_chat(*reply, request, model.ctx)

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        return await self._embed(model, texts, self.kind.truncate_fields if truncate else {})

    async def count_tokens(self, model: EngineModel, request: ChatRequest) -> int | None:
        return count(await self._tokenize(model, request), "count") or None

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        if not (tokens := items(await self._tokenize(model, request), "tokens")):
            return ""
        body = {"model": model.name, "tokens": tokens}
        return text(await self.endpoint.post("/detokenize", body, optional=True), "prompt")

    async def continues(self, model: EngineModel) -> set[Continues]:
        # For gpt-oss, these engines always start a new turn.
        if not self.kind.continue_fields or await self._is_gpt_oss(model):
            return set()
        return {Continues.TEXT}

    async def ping(self) -> None:
        if self.kind.answers_while_busy:
            await self.endpoint.get(f"{self.kind.prefix}/models")

    async def _is_gpt_oss(self, model: EngineModel) -> bool:
        """Check its name, its configuration and its template: it may be served under any name."""
        route = self.kind.model_type_route
        return (
            "gpt-oss" in model.name.lower()
            or (route is not None and at(await self.endpoint.get(route), "model_type") == "gpt_oss")
            or "<|start|>user<|message|>" in await self.render(model, GREETING)
        )

    async def _model_list(self) -> dict[str, Any]:
        route = f"{self.kind.prefix}/models"
        entries = at(await self.endpoint.get(route, needs_key=True), "data")
        if not isinstance(entries, list):
            raise EngineDownError(f"{self.endpoint.name} has no OpenAI model list at {route}.")
        return {text(entry, "id"): entry for entry in entries}

    async def _contexts_at(
        self, route: ModelListRoute, types: tuple[str | None, ...] = _SERVED_TYPES
    ) -> dict[str, int]:
        """Return the context size of each model of these types that a route lists."""
        return {
            text(entry, route.name_field): count(entry, *route.ctx_path)
            for entry in items(await self.endpoint.get(route.path), route.list_field)
            if at(entry, "type") in types and at(entry, "loaded") is not False
        }

    async def _loaded_name(self, model: EngineModel) -> str:
        """Return the name to send. Raise if a request would make the engine load the model."""
        route = self.kind.loaded_list
        if route and model.name not in await self._contexts_at(route):
            raise engine_errors.unloaded(model.name)
        return model.name

    async def _embed(self, model: EngineModel, texts: list[str], extra: dict[str, Any]) -> Vectors:
        name, route = await self._loaded_name(model), f"{self.kind.prefix}/embeddings{self.query}"
        body = {"input": texts, **extra, "model": name, "encoding_format": "float"}
        response = await self.endpoint.fetch("POST", route, json=body, headers=self.kind.headers)
        if response.status != 200 or at(reply := parse(response.body), "error"):
            raise engine_errors.classify(*response, texts, model.ctx)
        entries = sorted(items(reply, "data"), key=lambda entry: count(entry, "index"))
        rows = [at(entry, "embedding") for entry in entries]
        return Vectors.checked(rows, len(texts), count(reply, "usage", "prompt_tokens"))

    async def _tokenize(self, model: EngineModel, request: ChatRequest) -> Any:
        if not self.kind.tokenizes_chats:
            return None
        body = {k: v for k, v in self._chat_body(model, request).items() if k in _PROMPT_FIELDS}
        return await self.endpoint.post("/tokenize", body, optional=True)

    def _chat_body(self, model: EngineModel, request: ChatRequest) -> dict[str, Any]:
        fields = request.to_payload()
        if effort := fields.pop("reasoning_effort", None):
            fields = self.kind.set_thinking(fields, effort)
        if request.max_tokens == REST_OF_CONTEXT:
            del fields["max_tokens"]
            if self.kind.needs_max_tokens:
                fields["max_tokens"] = _rest_of_context(model.ctx or _ASSUMED_CTX, request)
        for reword in self.kind.rewordings:
            fields = reword(fields)
        body = {self.kind.renames.get(field, field): value for field, value in fields.items()}
        # Always streamed: a closed connection reliably stops only a streaming engine.
        body |= {"model": model.name, "stream": True, "stream_options": {"include_usage": True}}
        if request.messages[-1].role == "assistant":
            body |= self.kind.continue_fields
        return body


def context_in(entry: Any) -> int:
    """Return the context size in an entry of a model list, or 0 if it has none."""
    sizes = [count(entry, "meta", "n_ctx"), *(count(entry, field) for field in _CONTEXT_FIELDS)]
    return next(filter(None, sizes), 0)


def _rest_of_context(ctx: int, request: ChatRequest) -> int:
    # An estimate may be too high, and must not cut an answer short.
    left = ctx - estimate_tokens(request) // 2
    return left if left > 0 else ctx


def _plain_token(event: Any) -> str | None:
    """Return the text of an event that has nothing else, as nearly all do. It is the fast path."""
    try:
        choice = event["choices"][0]
        ((field, token),) = choice["delta"].items()
        if choice.get("finish_reason") or event.get("usage") or "error" in event:
            return None
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    return token if field == "content" and isinstance(token, str) else None


def _add_event(data: bytes, field: str, answer: PartialAnswer) -> bool:
    """Add a chunk's `delta` or a completion's `message` to the answer. False means an error."""
    event = parse(data)
    if token := _plain_token(event):
        answer.add_text(token, "")
        return True
    if at(event, "error") or at(event, "object") == "error":
        return False
    choice = at(event, "choices", 0)
    delta = at(choice, field)
    answer.add_text(
        text(delta, "content")
        or "".join(text(part, "text") for part in items(delta, "content"))
        or text(delta, "refusal"),
        text(delta, "reasoning_content") or text(delta, "reasoning"),
    )
    for position, call in enumerate(items(delta, "tool_calls")):
        index = position if field == "message" else at(call, "index")
        arguments = at(call, "function", "arguments")
        answer.add_call(
            index if isinstance(index, int) else None,
            text(call, "id"),
            text(call, "function", "name"),
            orjson.dumps(arguments).decode() if isinstance(arguments, dict) else text(arguments),
        )
    answer.finish_reason = text(choice, "finish_reason") or answer.finish_reason
    if usage := at(event, "usage"):
        answer.usage = Usage(
            prompt_tokens=count(usage, "prompt_tokens"),
            completion_tokens=count(usage, "completion_tokens"),
            cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens"),
            reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens") or None,
        )
    return True
