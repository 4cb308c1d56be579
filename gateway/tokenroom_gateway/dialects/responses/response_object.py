"""Builds a response object, which repeats its request's options in their full form."""

import time

from tokenroom_gateway.dialects.encoding import new_id
from tokenroom_gateway.dialects.responses.tools import ResponseTools
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.work.chat import ChatRequest

_SUMMARIES = ("auto", "concise", "detailed")


def new_response(body: JsonField, chat: ChatRequest, tools: ResponseTools) -> Json:
    """Return the response as it is before its first token."""
    summary, metadata = body["reasoning"]["summary"].value, body["metadata"].value
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": body["model"].text(""),
        "output": [],
        "instructions": body["instructions"].value,
        "previous_response_id": body["previous_response_id"].value or None,
        "store": body["store"].flag(True),
        "background": False,
        "metadata": metadata if isinstance(metadata, dict) else {},
        "max_output_tokens": chat.max_tokens if (chat.max_tokens or 0) > 0 else None,
        "temperature": chat.temperature,
        "top_p": chat.top_p,
        "top_logprobs": chat.top_logprobs or 0,
        "reasoning": {
            "effort": chat.reasoning_effort,
            "summary": summary if summary in _SUMMARIES else None,
        },
        "text": _text(body["text"], chat),
        "tools": tools.served,
        "tool_choice": _tool_choice(body["tool_choice"]),
        "parallel_tool_calls": body["parallel_tool_calls"].flag(True),
        "truncation": "disabled",
        "service_tier": "default",
        **dict.fromkeys(("completed_at", "error", "incomplete_details")),
    }


def _text(field: JsonField, chat: ChatRequest) -> Json:
    form: Json = {"type": "text"}
    if chosen := chat.response_format:
        form = {"type": chosen.type, **(chosen.json_schema or {})}
    return {"format": form, "verbosity": field["verbosity"].value or "medium"}


def _tool_choice(choice: JsonField) -> object:
    if not isinstance(choice.value, dict):
        return choice.value or "auto"
    if choice["type"].value == "allowed_tools":
        allowed = choice["allowed_tools"] or choice
        tools = allowed["tools"].value or []
        return {"type": "allowed_tools", "mode": allowed["mode"].text("auto"), "tools": tools}
    kind = "custom" if choice["type"].value == "custom" else "function"
    named = (choice["function"] or choice).mapping()
    return named | {"type": kind}
