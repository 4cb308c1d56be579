"""Describes models as Anthropic does, and splits their list into pages."""

from collections.abc import Mapping

from tokenroom_gateway.dialects.encoding import modified_at
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.cards import ModelInfo

_NO = {"supported": False}
_YES = {"supported": True}


def model_object(model: ModelInfo) -> Json:
    return {
        "type": "model",
        "id": model.model,
        "display_name": model.model,
        "created_at": modified_at(model),
        "lifecycle": "active",
        "state": model.shown_state,
        "max_input_tokens": model.ctx or None,
        "max_tokens": model.ctx or None,
        "capabilities": None if model.capabilities is None else _capabilities(model),
    }


def _capabilities(model: ModelInfo) -> Json:
    thinks = {"supported": model.can("thinking")}
    kinds = dict.fromkeys(("adaptive", "between_tools", "enabled"), thinks) | {"disabled": _YES}
    return {
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "pdf_input"), _NO),
        "context_management": {
            "supported": True,
            "clear_thinking_20251015": _YES,
            "clear_tool_uses_20250919": _NO,
            "compact_20260112": _NO,
        },
        "effort": thinks | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), thinks),
        "image_input": {"supported": model.can("vision")},
        "server_tools": _NO | {"code_execution": _NO, "web_search": _NO},
        "structured_outputs": {"supported": model.can("chat")},
        "thinking": thinks | {"types": kinds},
        "tool_use": {"supported": model.can("tools")},
    }


def model_page(models: list[ModelInfo], query: Mapping[str, str]) -> Json:
    after, before, limit = query.get("after_id"), query.get("before_id"), query.get("limit", "1000")
    if not (limit.isdecimal() and len(limit) <= 4 and int(limit)):
        raise JsonField(limit, "limit").invalid("should be a whole number from 1 to 9999")
    rest = sorted(
        (m for m in models if (not after or m.model > after) and (not before or m.model < before)),
        key=lambda model: model.model,
    )
    page = rest[-int(limit) :] if before else rest[: int(limit)]
    return {
        "data": [model_object(model) for model in page],
        "has_more": len(page) < len(rest),
        "first_id": page[0].model if page else None,
        "last_id": page[-1].model if page else None,
    }
