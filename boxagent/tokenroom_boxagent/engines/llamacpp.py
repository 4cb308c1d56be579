"""The adapter for llama-server."""

import re
from http import HTTPStatus
from typing import Any

from tokenroom_boxagent.engines.base import (
    EMBEDS,
    RERANKS,
    EngineModel,
    Vectors,
)
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.llama_infill import InfillStream
from tokenroom_boxagent.engines.llama_scorer import Scorer
from tokenroom_boxagent.engines.openai import OpenAIEngine, context_in
from tokenroom_boxagent.engines.rewording import Body, without
from tokenroom_boxagent.engines.thinking import COMMON_EFFORTS
from tokenroom_boxagent.files.quant_names import quant_of
from tokenroom_boxagent.output.json_path import at, count, items, parse_or_none, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.errors import BadRequestError, ContextExceededError
from tokenroom_protocol.identity import LABEL_CHARS, ModelIdentity
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.base import Continues, Usage
from tokenroom_protocol.work.chat import ChatRequest, with_begun_answer
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT, Generation
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult

_THINKS = re.compile(r"think>|\[THINK\]|thinking\b|_THINKING|reasoning_(?:effort|content)")
_MOST_CHARS_PER_TOKEN = 64
_SIGN = "~"  # which no model writes by itself after _SIGN_PROMPT
_SIGN_PROMPT = "The quick brown"
# Without this, the router would load a model for any question about it, and evict another.
NO_LOAD = "?autoload=false"


class LlamaServer(OpenAIEngine):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, ENGINE_KINDS["llamacpp"])
        self._checked_grammar = ""

    async def models(self) -> list[EngineModel]:
        entries, props = await self._model_list(), await self.endpoint.get("/props")
        return [model_of(entry, props) for name, entry in entries.items() if name]

    async def started_as(self, model: EngineModel) -> tuple[str, ...] | None:
        # In this order, because a reranker also answers a request for embeddings.
        body = {"model": model.name, "query": "Hi", "documents": ["Hi"]}
        if items(await self._post("/v1/rerank", body), "results"):
            return RERANKS
        reply = await self._post("/v1/embeddings", {"model": model.name, "input": "Hi"})
        return EMBEDS if items(reply, "data") else None

    async def features(self, model: EngineModel) -> set[str]:
        if model.capabilities in (EMBEDS, RERANKS):
            return set(self.kind.features)
        # No route tells whether the model has the tokens for filling in the middle.
        body = {"model": model.name, "input_prefix": "a", "input_suffix": "b", "n_predict": 1}
        fills = await self._post("/infill", body) is not None
        return {*self.kind.features, *["infill"] * fills}

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        await self._check_grammar(model, request.grammar)
        await super().chat(model, request, answer)
        if not answer.unscored or any(turn.images for turn in request.messages):
            return
        if answer.reasoning:  # only the template knows how the reasoning ends
            whole = with_begun_answer(request, answer.scored + answer.unscored, answer.reasoning)
            prompt = await self.render(model, whole)
        else:
            prompt = await self.render(model, request) + answer.scored + answer.unscored
        await self._scorer(model, request).score_rest(answer, prompt, add_special=True)

    async def complete(
        self, model: EngineModel, request: CompletionRequest, output: PartialText
    ) -> None:
        await self._check_grammar(model, request.grammar)
        if request.echo:
            await self._scorer(model, request).echo(output, request.prompt)
        prompt, is_text = request.prompt, isinstance(request.prompt, str)
        if request.max_tokens == 0 and request.echo:
            output.finish_reason, output.usage = "length", Usage(prompt_tokens=output.tokens)
        elif request.suffix is None:
            await super().complete(model, request, output)
        else:
            infill, body = InfillStream(output, request), self._completion_body(model, request)
            await self._stream(model, request, "/infill", infill.body(body), output, infill.add)
            prompt, is_text = infill.prompt, False  # which has its BOS already
        if output.unscored:
            if not isinstance(prompt, str):
                prompt = (await self.tokenize(model, TokenizeRequest(tokenize=prompt))).text
            whole = ("" if request.echo else prompt) + output.scored + output.unscored
            await self._scorer(model, request).score_rest(output, whole, add_special=is_text)

    async def tokenize(self, model: EngineModel, request: TokenizeRequest) -> TokenizeResult:
        if not isinstance(request.content, str):
            reply = await self._post(
                "/detokenize", {"model": model.name, "tokens": request.content}
            )
            if reply is None:
                message = "These are not all token ids of this model. Use those of its /tokenize."
                raise BadRequestError(message, {"param": "tokens"})
            return TokenizeResult(text=text(reply, "content"))
        body = without(request.to_payload(), "tokenize") | {"content": request.content}
        reply = await self.endpoint.post("/tokenize" + NO_LOAD, body | {"model": model.name})
        if not request.with_pieces:
            return TokenizeResult(tokens=items(reply, "tokens"))
        return TokenizeResult(
            tokens=[count(token, "id") for token in items(reply, "tokens")],
            pieces=[items(t, "piece") or text(t, "piece") for t in items(reply, "tokens")],
        )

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

    def _completion_body(self, model: EngineModel, request: CompletionRequest) -> Body:
        body = without(super()._completion_body(model, request), "echo", "response_format")
        if request.response_format and request.wants_json:  # this route reads only its own field
            schema = at(request.response_format.json_schema, "schema")
            body["json_schema"] = schema or {"type": "object"}
        return body

    def _body(self, model: EngineModel, request: Generation[Any], fields: Body) -> Body:
        body = super()._body(model, request, fields)
        if request.engine_options:
            body |= request.engine_options.to_payload()
        if request.max_tokens == REST_OF_CONTEXT:
            body.pop("max_tokens", None)  # it has no limit of its own
        if request.logprobs:
            body["n_probs"] = request.top_logprobs or 1  # 0 would switch them off
            body["top_logprobs" if "messages" in body else "logprobs"] = body["n_probs"]
            if body.get("tools"):  # beside tools, it refuses OpenAI's names for them
                body = without(body, "logprobs", "top_logprobs")
        return body

    def _scorer(self, model: EngineModel, request: Generation[Any]) -> Scorer:
        async def post(route: str, body: Body) -> Any:
            return await self.endpoint.post(route + NO_LOAD, body | {"model": model.name})

        return Scorer(post, request, model.ctx)

    async def _check_grammar(self, model: EngineModel, grammar: str | None) -> None:
        """Refuse a grammar that the engine cannot parse. Some builds would write without it.

        We put a sign before its root. If the engine has parsed it, it must write that sign.
        """
        if not grammar or grammar == self._checked_grammar:
            return
        renamed = re.sub(r"(?<![\w-])root(?![\w-])", "rootAfterSign", grammar)
        signed = f'{renamed}\nroot ::= "{_SIGN}" rootAfterSign\n'
        probe = {"prompt": _SIGN_PROMPT, "grammar": signed}
        body = probe | {"model": model.name, "n_predict": 1, "temperature": 0}
        response = await self.endpoint.fetch("POST", "/completion" + NO_LOAD, json=body)
        reply = parse_or_none(response.body)
        was_ignored = at(reply, "generation_settings") and _SIGN not in text(reply, "content")
        if response.status == HTTPStatus.BAD_REQUEST or was_ignored:
            raise BadRequestError(
                "The engine cannot parse `grammar`. Write it in GBNF, with a rule `root ::= ...`.",
                {"param": "grammar"},
            )
        if response.status == HTTPStatus.OK:
            self._checked_grammar = grammar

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
        return await self.endpoint.get(route + NO_LOAD, params={"model": name})

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        return await self.endpoint.post(route + NO_LOAD, body, optional=True)


def model_of(entry: Any, props: Any) -> EngineModel:
    """Return the model that an entry of the model list and its /props describe."""
    name, width = text(entry, "id"), count(entry, "meta", "n_embd")
    tools = at(props, "chat_template_caps", "supports_tools")
    template = text(props, "chat_template")
    thinks = template_thinks(template)
    supports = {"tools": tools, "vision": at(props, "modalities", "vision"), "thinking": thinks}
    return EngineModel(
        name,
        ctx=count(props, "default_generation_settings", "n_ctx") or context_in(entry),
        slots=count(props, "total_slots"),
        capabilities=None if tools is None else tuple(filter(supports.get, supports)),
        efforts=COMMON_EFFORTS if "<|channel|>" in template else (),  # gpt-oss always thinks
        thinks_by_default=thinks,
        size=count(entry, "meta", "size"),
        identity=ModelIdentity(
            label=shorten(name, LABEL_CHARS), quant=quant_of(name, {}), width=width
        )
        if width
        else None,
    )


def template_thinks(template: str) -> bool:
    return bool(_THINKS.search(template))
