"""Describes models as Anthropic does, and splits their list into pages."""

from collections.abc import Mapping

from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.cards import ModelInfo

_CAPABILITIES = {"image_input": "vision", "thinking": "thinking", "tool_use": "tools"}


def model_object(model: ModelInfo) -> Json:
    capabilities = None
    if model.capabilities is not None:
        capabilities = {
            theirs: {"supported": ours in model.capabilities}
            for theirs, ours in _CAPABILITIES.items()
        }
    return {
        "type": "model",
        "id": model.model,
        "display_name": model.model,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": model.ctx or None,
        "max_tokens": model.ctx or None,
        "capabilities": capabilities,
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
