"""Translates requests to the bodies of Ollama's /api/chat and /api/generate, and events back."""

from typing import Any

import orjson

from tokenroom_boxagent.engines import logprobs
from tokenroom_boxagent.output.json_path import at, count, items, parse_or_none, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, ToolCall
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT, Generation

_SAME_OPTIONS = {"temperature", "stop", "top_p", "top_k", "min_p", "seed"} | {
    f"{kind}_penalty" for kind in ("presence", "frequency", "repeat")
}


def completion_body(request: CompletionRequest, ctx: int) -> dict[str, Any]:
    body = _shared_fields(request, ctx) | {"prompt": request.prompt}
    if request.suffix is None:
        return body | {"raw": True}
    # The model's template places the suffix. Without one, it would make a chat of the prompt.
    return body | {"prompt": request.prompt or " ", "suffix": request.suffix or "\n"}


def _shared_fields(request: Generation[Any], ctx: int) -> dict[str, Any]:
    options = request.model_dump(include=_SAME_OPTIONS, exclude_none=True)
    if more := request.engine_options:
        options |= more.model_dump(include=set(more.switches))
    # Ollama would slide its window for ever, and a different num_ctx would reload the model.
    limit = ctx if request.max_tokens == REST_OF_CONTEXT else request.max_tokens
    options |= {name: n for name, n in (("num_predict", limit), ("num_ctx", ctx)) if n}
    body: dict[str, Any] = {"options": options, "truncate": False}
    if request.response_format and request.wants_json:
        body["format"] = at(request.response_format.json_schema, "schema") or "json"
    if request.logprobs:
        body |= {"logprobs": True, "top_logprobs": request.top_logprobs or 0}
    return body


def body_for(request: ChatRequest, ctx: int, efforts: tuple[str, ...] = ()) -> dict[str, Any]:
    names = {c.id: c.function.name for turn in request.messages for c in turn.tool_calls or ()}
    body = _shared_fields(request, ctx)
    body["messages"] = [_message(turn, names) for turn in request.messages]
    if request.tool_choice not in (None, "auto", "none"):
        message = "Ollama cannot be made to call a tool. Set `tool_choice` to 'auto'."
        raise BadRequestError(message, {"param": "tool_choice"})
    if request.tools and request.tool_choice != "none":
        body["tools"] = [tool.to_payload() for tool in request.tools]
    if effort := request.reasoning_effort:
        body["think"] = effort != "none" and (effort if effort in efforts else True)
    return body


def _message(turn: ChatMessage, tool_names: dict[str, str]) -> dict[str, Any]:
    optional = {
        "images": [url.partition(",")[2] for url in turn.images],
        "tool_calls": [_call(call) for call in turn.tool_calls or ()],
        "tool_name": tool_names.get(turn.tool_call_id or ""),
        "thinking": turn.reasoning_content,
    }
    content = "\n".join(turn.texts)
    return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = parse_or_none(call.function.arguments.encode() or b"{}")
    if not isinstance(arguments, dict):
        message = f"The arguments of an earlier {call.function.name!r} call are not a JSON object."
        raise BadRequestError(message, {"param": "messages"})
    return {"function": {"name": call.function.name, "arguments": arguments}}


def add_chat_event(answer: PartialAnswer, request: ChatRequest, event: Any) -> None:
    answer.add_text("", text(event, "message", "thinking"))
    for call in items(event, "message", "tool_calls"):
        arguments = orjson.dumps(at(call, "function", "arguments") or {}).decode()
        answer.add_call(None, text(call, "id"), text(call, "function", "name"), arguments)
    add_text_event(answer, request, event)


def add_text_event(answer: PartialText, request: Generation[Any], event: Any) -> None:
    content = text(event, "message", "content") or text(event, "response")
    if content and request.logprobs:
        answer.add_scored_text(content, logprobs.read(at(event, "logprobs"), request))
    else:
        answer.add_text(content)
    if at(event, "done"):
        answer.finish_reason = text(event, "done_reason") or None
        prompt, completion = count(event, "prompt_eval_count"), count(event, "eval_count")
        answer.usage = Usage(prompt_tokens=prompt, completion_tokens=completion)
