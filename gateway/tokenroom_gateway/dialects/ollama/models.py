"""Describes models as Ollama does. The details that boxes do not report are empty."""

import hashlib
from datetime import UTC, datetime, timedelta

from tokenroom_gateway.dialects.encoding import modified_at
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.work.kinds import CHAT

_ARCHITECTURE = "tokenroom"
# Editors look for `.Suffix` in the template before they ask a model to fill in the middle.
_INFILL_TEMPLATE = "{{ .Prompt }}{{ .Suffix }}"
_NEVER = "2200-01-01T00:00:00Z"
_DETAILS = {
    "families": [],
    **dict.fromkeys(("parent_model", "format", "family", "parameter_size"), ""),
    "quantization_level": "",
}


def tags_entry(model: ModelInfo) -> Json:
    return {
        "name": model.model,
        "model": model.model,
        "modified_at": modified_at(model),
        "size": model.size or 0,
        "digest": hashlib.sha256(model.model.encode()).hexdigest(),  # clients use it as a key
        "details": _DETAILS,
        "capabilities": _capabilities(model),
        "state": model.shown_state,
    }


def ps_entry(model: ModelInfo) -> Json:
    expires = _NEVER
    if model.unload_in_s is not None:
        expires = (datetime.now(UTC) + timedelta(seconds=model.unload_in_s)).isoformat()
    return tags_entry(model) | {"expires_at": expires, "size_vram": 0, "context_length": model.ctx}


def show_body(model: ModelInfo) -> Json:
    info: Json = {"general.architecture": _ARCHITECTURE, "general.basename": model.model}
    if model.ctx:
        info[f"{_ARCHITECTURE}.context_length"] = model.ctx
    return {
        "modified_at": modified_at(model),
        "modelfile": "",
        "template": _INFILL_TEMPLATE if model.can("infill") else "",
        "parameters": f"num_ctx {model.ctx}" if model.ctx else "",
        "details": _DETAILS,
        "model_info": info,
        "capabilities": _capabilities(model),
    }


def _capabilities(model: ModelInfo) -> list[str]:
    # There is no way to say "unknown", and clients would never send tools to a model without them.
    known = ["tools"] if model.capabilities is None else model.capabilities
    if not CHAT.suits(known):
        return known
    return ["completion", *known, *["insert"] * model.can("infill")]
