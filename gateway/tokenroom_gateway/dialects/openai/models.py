"""Describes models as OpenAI does, with the context under every name that clients read."""

from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.cards import ModelInfo


def model_object(model: ModelInfo) -> Json:
    return {
        "id": model.model,
        "object": "model",
        "created": model.modified or 0,
        "owned_by": "tokenroom",
        "state": model.shown_state,
        "available": model.available,
        "context_length": model.ctx,
        "context_window": model.ctx,
        "max_model_len": model.ctx,
        "capabilities": model.capabilities,
        "features": model.features,
    }


def model_list(models: list[ModelInfo]) -> Json:
    return {"object": "list", "data": [model_object(model) for model in models]}
