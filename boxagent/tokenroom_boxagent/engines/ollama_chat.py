"""Translates to and from Ollama's /api/chat."""

from typing import Any

import orjson

from tokenroom_boxagent.engines.json_path import at, count, items, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatMessage, ChatRequest, ToolCall

_SAME_OPTIONS = {"temperature", "stop", "top_p", "top_k", "min_p", "seed"} | {
    f"{kind}_penalty" for kind in ("presence", "frequency", "repeat")
}


def body_for(request: ChatRequest, ctx: int, levels: tuple[str, ...] = ()) -> dict[str, Any]:
    options = request.model_dump(include=_SAME_OPTIONS, exclude_none=True)
    # Ollama would slide its window for ever, and a different num_ctx would reload the model.
    limit = ctx if request.max_tokens == REST_OF_CONTEXT else request.max_tokens
    options |= {name: n for name, n in (("num_predict", limit), ("num_ctx", ctx)) if n}
    names = {c.id: c.function.name for turn in request.messages for c in turn.tool_calls or ()}
    body: dict[str, Any] = {
        "messages": [_message(turn, names) for turn in request.messages],
        "options": options,
        "truncate": False,
    }
    if request.tool_choice not in (None, "auto", "none"):
        raise BadRequestError("Ollama cannot be made to call a tool.", {"param": "tool_choice"})
    if request.tools and request.tool_choice != "none":
        body["tools"] = [tool.to_payload() for tool in request.tools]
    if request.response_format and request.response_format.type != "text":
        body["format"] = at(request.response_format.json_schema, "schema") or "json"
    if effort := request.reasoning_effort:
        body["think"] = effort != "none" and (effort if effort in levels else True)
    return body


def _message(turn: ChatMessage, tool_names: dict[str, str]) -> dict[str, Any]:
    parts: list[dict[str, Any]]
    parts = turn.content if isinstance(turn.content, list) else [{"text": turn.content}]
    optional = {
        "images": [p["image_url"]["url"].partition(",")[2] for p in parts if "image_url" in p],
        "tool_calls": [_call(call) for call in turn.tool_calls or ()],
        "tool_name": tool_names.get(turn.tool_call_id or ""),
        "thinking": turn.reasoning_content,
    }
    content = "\n".join(part["text"] for part in parts if "text" in part)
    return {"role": turn.role, "content": content} | {k: v for k, v in optional.items() if v}


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json_text.parse(call.function.arguments.encode() or b"{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        message = f"The arguments of the earlier call to {call.function.name!r} are no JSON object."
        raise BadRequestError(message, {"param": "messages"})
    return {"function": {"name": call.function.name, "arguments": arguments}}


def take_line(line: Any, draft: PartialAnswer) -> None:
    draft.add_text(text(line, "message", "content"), text(line, "message", "thinking"))
    for call in items(line, "message", "tool_calls"):
        arguments = orjson.dumps(at(call, "function", "arguments") or {}).decode()
        draft.add_call(None, text(call, "id"), text(call, "function", "name"), arguments)
    if at(line, "done"):
        draft.finish_reason = text(line, "done_reason") or None
        prompt, completion = count(line, "prompt_eval_count"), count(line, "eval_count")
        draft.usage = Usage(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )
