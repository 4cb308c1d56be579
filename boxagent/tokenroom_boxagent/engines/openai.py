"""The adapter for engines that speak OpenAI's API, and Jina's for reranking."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Any, ClassVar

from tokenroom_boxagent.engines import engine_errors, speech
from tokenroom_boxagent.engines.base import (
    EMBEDS,
    GREETING,
    TRANSCRIBES,
    Engine,
    EngineModel,
    Scores,
    Speech,
    Vectors,
)
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import EngineKind, ModelListRoute
from tokenroom_boxagent.engines.openai_events import add_chat_event, add_completion_event
from tokenroom_boxagent.engines.rewording import Body, without
from tokenroom_boxagent.engines.sse import EventParser
from tokenroom_boxagent.output.json_path import at, count, items, parse, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.errors import ModelError, SetupError
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Continues
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT, Generation
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult
from tokenroom_protocol.work.transcription import TranscriptionRequest

_SERVED_TYPES = (None, "llm", "embedding")
_HEARING = "automatic-speech-recognition"  # the `task` in the model list of speaches
_ASSUMED_CTX = 32768
_WITH_USAGE = {"include_usage": True}
_NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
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
    """Added to the path of each request for a model."""

    @property
    def hosted(self) -> str | None:
        return self.kind.hosted

    async def models(self) -> list[EngineModel]:
        if self.model_names:
            return [EngineModel(name) for name in self.model_names]
        listed = await self._model_list()
        contexts = {name: context_in(entry) for name, entry in listed.items()}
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
        made_for = dict.fromkeys(embedders, EMBEDS)
        made_for |= {name: TRANSCRIBES for name in listed if at(listed[name], "task") == _HEARING}
        return [
            EngineModel(name, ctx, capabilities=made_for.get(name))
            for name, ctx in contexts.items()
            if name
        ]

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        route, body = f"{self.kind.prefix}/chat/completions", self._chat_body(model, request)
        add_event = partial(add_chat_event, answer, request)
        await self._stream(model, request, route, body, answer, add_event)

    async def complete(
        self, model: EngineModel, request: CompletionRequest, output: PartialText
    ) -> None:
        route, body = f"{self.kind.prefix}/completions", self._completion_body(model, request)
        add_event = partial(add_completion_event, output, request)
        try:
            await self._stream(model, request, route, body, output, add_event)
        except ModelError as error:
            if error.engine_status not in _NO_SUCH_ROUTE:
                raise
            raise unsupported(model.name, ["completion"]) from None

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        return await self._embed(model, texts, self.kind.truncate_fields if truncate else {})

    async def rerank(self, model: EngineModel, query: str, documents: list[str]) -> Scores:
        body = {"query": query, "documents": documents, "top_n": len(documents)}
        reply = await self._post_texts(model, "rerank", body, [query + text for text in documents])
        entries = sorted(items(reply, "results"), key=lambda entry: count(entry, "index"))
        values = [at(entry, "relevance_score") for entry in entries]
        if len(values) != len(documents) or not all(type(v) in (int, float) for v in values):
            raise ModelError("The engine did not send one score for each document.")
        tokens = count(reply, "usage", "prompt_tokens") or count(reply, "usage", "total_tokens")
        return Scores(values, tokens)

    async def transcribe(
        self, model: EngineModel, request: TranscriptionRequest, sound: bytes
    ) -> Speech:
        is_verbose = request.timestamps or "segment_timestamps" in model.features
        fields = [
            ("model", await self._loaded_name(model)),
            ("response_format", "verbose_json" if is_verbose else "json"),
            ("temperature", f"{request.temperature:f}"),
            ("prompt", request.prompt),
            ("language", "" if request.translate else request.language or ""),
        ]
        if request.timestamps == "word":
            fields += [("timestamp_granularities[]", unit) for unit in ("segment", "word")]
        route = (
            f"{self.kind.prefix}/audio/{'translations' if request.translate else 'transcriptions'}"
        )
        given = [(name, value) for name, value in fields if value]
        try:
            reply = await speech.post_sound(self.endpoint, route, given, sound, self.kind.headers)
        except ModelError as error:
            if request.translate and error.engine_status in _NO_SUCH_ROUTE:
                raise unsupported(model.name, ["translation"]) from None
            raise
        heard = speech.read_speech(reply)
        # For a translation, some engines name the language that they wrote.
        return replace(heard, language=None) if request.translate else heard

    async def try_transcribing(self, model: EngineModel) -> set[str]:
        """Ask for less and less detail, because many engines and models give no timestamps."""
        features, model = {"multilingual", "translation"}, replace(model, features=frozenset())
        for unit in ("word", "segment"):
            request = speech.TRIAL.model_copy(update={"timestamps": unit})
            with contextlib.suppress(ModelError):
                heard = await self.transcribe(model, request, b"")
                timed = {"segment_timestamps": heard.segments, "word_timestamps": heard.words}
                return features | {name for name in timed if timed[name] is not None}
        await self.transcribe(model, speech.TRIAL, b"")
        return features

    async def tokenize(self, model: EngineModel, request: TokenizeRequest) -> TokenizeResult:
        """Use the routes of vLLM and SGLang."""
        if not isinstance(request.content, str):
            body = {"model": model.name, "tokens": request.content}
            reply = await self.endpoint.post("/detokenize", body | {"skip_special_tokens": False})
            return TokenizeResult(text=text(reply, "prompt") or text(reply, "text"))
        if request.with_pieces or not request.parse_special:
            raise unsupported(
                model.name, ["with_pieces" if request.with_pieces else "parse_special"]
            )
        prompt = {"prompt": request.content, "add_special_tokens": request.add_special}
        reply = await self.endpoint.post("/tokenize", prompt | {"model": model.name})
        return TokenizeResult(tokens=items(reply, "tokens"))

    async def features(self, model: EngineModel) -> set[str]:
        return set(self.kind.features)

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

    async def _stream(
        self,
        model: EngineModel,
        request: Generation[Any],
        route: str,
        body: Body,
        output: PartialText,
        add_event: Callable[[bytes], bool],
    ) -> None:
        """Post the body, and pass each event to `add_event`, which returns False for an error."""
        body = body | {"model": await self._loaded_name(model)}
        events = EventParser(self.endpoint.limits.frame_bytes)

        def on_data(data: bytes) -> bool:
            for event in events.feed(data):
                if event == b"[DONE]":
                    if output.finish_reason:
                        return True
                elif event and not add_event(event):
                    raise engine_errors.classify_generation(200, event, request, model.ctx)
            return False

        reply = await self.endpoint.stream(route + self.query, body, on_data, self.kind)
        if reply and not (reply.status == 200 and add_event(reply.body)):
            raise engine_errors.classify_generation(*reply, request, model.ctx)

    async def _post_texts(self, model: EngineModel, path: str, body: Body, texts: list[str]) -> Any:
        """Return the reply to a request that only reads. `texts` are what must fit the context."""
        route = f"{self.kind.prefix}/{path}{self.query}"
        body = body | {"model": await self._loaded_name(model)}
        response = await self.endpoint.fetch("POST", route, json=body, headers=self.kind.headers)
        if response.status != 200 or at(reply := parse(response.body), "error"):
            raise engine_errors.classify(*response, texts, model.ctx)
        return reply

    async def _embed(self, model: EngineModel, texts: list[str], extra: dict[str, Any]) -> Vectors:
        body = {"input": texts, **extra, "encoding_format": "float"}
        reply = await self._post_texts(model, "embeddings", body, texts)
        entries = sorted(items(reply, "data"), key=lambda entry: count(entry, "index"))
        rows = [at(entry, "embedding") for entry in entries]
        return Vectors.checked(rows, len(texts), count(reply, "usage", "prompt_tokens"))

    async def _tokenize(self, model: EngineModel, request: ChatRequest) -> Any:
        if not self.kind.tokenizes_chats:
            return None
        body = {k: v for k, v in self._chat_body(model, request).items() if k in _PROMPT_FIELDS}
        return await self.endpoint.post("/tokenize", body, optional=True)

    def _chat_body(self, model: EngineModel, request: ChatRequest) -> Body:
        fields = request.to_payload()
        variables = fields.pop("chat_template_kwargs", None)
        if effort := fields.pop("reasoning_effort", None):
            fields = self.kind.set_thinking(fields, effort)
        if variables and self.kind.takes_template_variables:
            fields["chat_template_kwargs"] = variables | fields.get("chat_template_kwargs", {})
        if not request.logprobs:
            fields.pop("top_logprobs", None)  # OpenAI refuses it alone
        if request.messages[-1].role == "assistant":
            fields |= self.kind.continue_fields
        if request.max_tokens == REST_OF_CONTEXT and not self.kind.needs_max_tokens:
            del fields["max_tokens"]
        body = self._body(model, request, fields)
        return {self.kind.chat_renames.get(field, field): value for field, value in body.items()}

    def _completion_body(self, model: EngineModel, request: CompletionRequest) -> Body:
        """Return the body. It always has a limit, because this route's own is 16 tokens."""
        fields = without(request.to_payload(), "complete", "files", "top_logprobs")
        if request.logprobs:
            fields["logprobs"] = request.top_logprobs or 0
        return self._body(model, request, fields | {"prompt": request.prompt})

    def _body(self, model: EngineModel, request: Generation[Any], fields: Body) -> Body:
        options = fields.pop("engine_options", {})
        options = {name: options[name] for name in options if name in self.kind.features}
        if fields.get("max_tokens") == REST_OF_CONTEXT:
            fields["max_tokens"] = _rest_of_context(model.ctx or _ASSUMED_CTX, request)
        for reword in self.kind.rewordings:
            fields = reword(fields)
        body = {self.kind.renames.get(name, name): v for name, v in (fields | options).items()}
        # Always streamed: a closed connection reliably stops only a streaming engine.
        return body | {"model": model.name, "stream": True, "stream_options": _WITH_USAGE}


def context_in(entry: Any) -> int:
    """Return the context size in an entry of a model list, or 0 if it has none."""
    sizes = [count(entry, "meta", "n_ctx"), *(count(entry, field) for field in _CONTEXT_FIELDS)]
    return next(filter(None, sizes), 0)


def _rest_of_context(ctx: int, request: Generation[Any]) -> int:
    # An estimate may be too high, and must not cut an answer short.
    left = ctx - request.demand().prompt_tokens // 2
    return left if left > 0 else ctx
