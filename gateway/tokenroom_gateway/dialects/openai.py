"""OpenAI's model list, chat completions and error objects."""

import secrets
import time
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway import desk, failures
from tokenroom_gateway.reply import ChatReply
from tokenroom_protocol.answer import ChatResult, Delta, Usage
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import BadRequestError, ContextExceededError, TokenroomError
from tokenroom_protocol.request import REST_OF_CONTEXT, ChatRequest
from tokenroom_protocol.wire import Flag, Wire

Json = dict[str, Any]

# Fields that would change the answer but that we cannot honour, with their harmless values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
_OTHER_NAMES = {"max_completion_tokens": "max_tokens", "repetition_penalty": "repeat_penalty"}
_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {
    "model_unavailable": "model_not_found",
    "model_not_loaded": "model_not_found",
    "no_model_loaded": "model_not_found",
    "context_exceeded": "context_length_exceeded",
}


class _StreamOptions(Wire):
    include_usage: Flag = False


class _Extras(Wire):
    stream_options: _StreamOptions = _StreamOptions()


def json_response(body: object, status: int = 200, headers: Json | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def model_list(models: list[ModelInfo]) -> Response:
    entries = [
        {
            "id": model.model,
            "object": "model",
            "created": 0,
            "owned_by": "tokenroom",
            "available": model.available,
            "context_length": model.ctx,
            "context_window": model.ctx,
            "max_model_len": model.ctx,
        }
        for model in models
    ]
    return json_response({"object": "list", "data": entries})


def read_request(body: Json) -> tuple[ChatRequest, "CompletionWriter"]:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise BadRequestError(f"`{name}` is not supported. Leave it out.", {"param": name})
    fields = {name: value for name, value in body.items() if value is not None}
    fields |= {ours: fields[other] for other, ours in _OTHER_NAMES.items() if other in fields}
    # The wire's default of 512 would cut off reasoning and tool arguments.
    request = ChatRequest.from_payload({"max_tokens": REST_OF_CONTEXT} | fields)
    return request, CompletionWriter(_Extras.from_payload(fields).stream_options.include_usage)


def error_response(error: TokenroomError) -> Response:
    return json_response(_error(error), failures.status_of(error), failures.headers_of(error))


def _error(error: TokenroomError) -> Json:
    status = failures.status_of(error)
    message, param = error.message, error.details.get("param")
    if isinstance(error, ContextExceededError):
        # Coding agents shorten their history only when they see exactly this wording.
        message, param = (
            f"This model's maximum context length is {error.ctx} tokens. However, your messages "
            f"resulted in {error.prompt_tokens} tokens. Please reduce the length of the messages.",
            "messages",
        )
    # On a 5xx, `invalid_request_error` would stop litellm from retrying.
    kind = "server_error" if status >= 500 else _TYPE_BY_STATUS.get(status, "invalid_request_error")
    code = _CODES.get(error.code, error.code)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class CompletionWriter:
    stream_type = "text/event-stream; charset=utf-8"

    def __init__(self, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._head: Json = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    def whole(self, result: ChatResult) -> Response:
        message = result.to_message()
        if result.tool_calls and not result.content:
            message["content"] = None
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(result)}
        body = {"object": "chat.completion", "model": result.model, "choices": [choice]}
        return json_response(self._head | body | {"usage": _usage(result.usage)})

    def refusal(self, error: TokenroomError) -> Response:
        return error_response(error)

    def opening(self, model: str) -> bytes:
        self._head |= {"object": "chat.completion.chunk", "model": model}
        return self._chunk({"role": "assistant", "content": ""})

    def piece(self, delta: Delta) -> bytes:
        if delta.model:
            self._head["model"] = delta.model
        fields = {"content": delta.content, "reasoning_content": delta.reasoning}
        return self._chunk({name: text for name, text in fields.items() if text})

    def nothing(self) -> bytes:
        return self._chunk({})

    def closing(self, result: ChatResult) -> bytes:
        events = [
            self._chunk({"tool_calls": [call.to_payload() | {"index": index}]})
            for index, call in enumerate(result.tool_calls)
        ]
        events.append(self._chunk({}, _finish_reason(result)))
        if self._include_usage:
            events.append(_event(self._head | {"choices": [], "usage": _usage(result.usage)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def failure(self, error: TokenroomError) -> bytes:
        return _event(_error(error))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return _event(self._head | {"choices": [choice]})


def _event(data: Json) -> bytes:
    # Clients that cut lines with a general splitter would cut at these three too.
    text = orjson.dumps(data)
    if not text.isascii():
        for char in "\x85\u2028\u2029":
            text = text.replace(char.encode(), b"\\u%04x" % ord(char))
    return b"data: " + text + b"\n\n"


def _finish_reason(result: ChatResult) -> str:
    return result.finish_reason or ("tool_calls" if result.tool_calls else "stop")


def _usage(usage: Usage) -> Json:
    counts = usage.to_payload()
    if (cached := counts.pop("cached_tokens", None)) is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    if (reasoning := counts.pop("reasoning_tokens", None)) is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    return counts


async def _models(request: Request) -> Response:
    return model_list(await desk.backend_of(request).models())


async def _chat_completions(request: Request) -> Response:
    chat, writer = read_request(await desk.body_of(request))
    return ChatReply(desk.backend_of(request), chat, writer, desk.limits_of(request))


ROUTES = [
    Route("/v1/chat/completions", _chat_completions, methods=["POST"]),
    Route("/v1/models", _models),
]
