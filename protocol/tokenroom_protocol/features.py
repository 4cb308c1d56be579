"""The error for a request that its model cannot serve, and the advice on which model can.

A feature is something that only some cards do: a kind of work, such as `rerank`, or an option,
such as `grammar`. Each card reports its features.
"""

from collections.abc import Collection, Iterable

from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import BadRequestError, TokenroomError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.kinds import KINDS

# What a model without the feature cannot do, and the field that asked for it.
_WORDING = {
    "chat": ("chat", "model"),
    "embed": ("make embeddings", "model"),
    "completion": ("complete a raw prompt", "model"),
    "tokenize": ("read or write token ids", "model"),
    "rerank": ("rerank", "model"),
    "transcription": ("transcribe", "model"),
    "translation": ("translate speech", "model"),
    "multilingual": ("transcribe any `language` but English", "language"),
    "segment_timestamps": ("time its text, as this `response_format` needs", "response_format"),
    "word_timestamps": ("time single words", "timestamp_granularities"),
    "infill": ("fill in the middle, as a `suffix` asks", "suffix"),
    "tools": ("call tools", "tools"),
    "vision": ("read images", "messages"),
}
_KIND_NAMES = {kind.name for kind in KINDS}
_MOST_ALTERNATIVES = 3


def unsupported(model: str, missing: Collection[str], advice: str = "") -> BadRequestError:
    """Return the error for a model that lacks these features or capabilities. It names one."""
    feature = min(missing, key=lambda name: (name not in _KIND_NAMES, name))
    action, param = _WORDING.get(feature, (f"honour `{feature}` on its engine", feature))
    advice = advice or ("" if param == "model" else "Leave that out, or use a model that can.")
    message = f"The model {model!r} cannot {action}. {advice}".rstrip()
    return BadRequestError(message, {"param": param, "model": model, "lacks": feature})


def lacking(error: TokenroomError) -> str | None:
    """Return the feature that an error says is missing, if it is such an error."""
    feature = error.details.get("lacks")
    return feature if isinstance(feature, str) else None


def with_alternatives(error: TokenroomError, models: Iterable[ModelInfo]) -> TokenroomError:
    """Add to an `unsupported` error which of these models can serve the request."""
    if (feature := lacking(error)) is None:
        return error
    others = (m for m in models if m.model != error.details.get("model") and not m.rest)
    able = [m.model for m in others if m.can(feature)]
    names = " or ".join(repr(shorten(name)) for name in able[:_MOST_ALTERNATIVES])
    advice = f"The model {names} can." if able else "No loaded model can; see `tokenroom load`."
    return BadRequestError(f"{error.message} {advice}", error.details | {"alternatives": able})
