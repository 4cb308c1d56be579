"""The registry of the kinds of work. CONTRIBUTING.md shows how to add one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tokenroom_protocol.work.base import Result, Work
from tokenroom_protocol.work.chat import ChatRequest, ChatResult
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.count import CountRequest, CountResult
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult
from tokenroom_protocol.work.generation import CompletionResult
from tokenroom_protocol.work.rerank import RerankRequest, RerankResult
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult
from tokenroom_protocol.work.transcription import TranscriptionRequest, TranscriptionResult


@dataclass(frozen=True, slots=True)
class WorkKind:
    """What the roles need to know about one kind of work."""

    name: str
    """Also the name of the module in `tokenroom_boxagent.serving` that does the work."""
    field: str
    """The field that marks such a request on the wire. No other kind may have it."""
    request: type[Work[Any]]
    result: type[Result]
    capability: str | None = None
    """The capability that marks the models made for it. None means that chat models do it."""
    takes_slot: bool = True
    """Whether it occupies one of a card's slots. If not, it never waits in a queue."""
    is_basic: bool = False
    """Whether boxes that report no features know it. Any other kind is a feature of its name."""

    def suits(self, capabilities: Collection[str] | None) -> bool:
        """Return whether a model may be able to do this work. None means that it does not say."""
        if capabilities is None:
            return True
        if self.capability is not None:
            return self.capability in capabilities
        return not capabilities or not _SPECIAL_CAPABILITIES.issuperset(capabilities)

    def likely_models(self, models: Mapping[str, Collection[str] | None]) -> list[str]:
        """Return the models that a request without a model's name could mean.

        `models` has their capabilities. If none suits, all are returned: a box then explains why.
        """
        return sorted([name for name in models if self.suits(models[name])] or models)


CHAT = WorkKind("chat", "messages", ChatRequest, ChatResult, is_basic=True)
KINDS = (
    CHAT,
    WorkKind("embed", "embed", EmbedRequest, EmbedResult, capability="embedding", is_basic=True),
    WorkKind("count", "count", CountRequest, CountResult, takes_slot=False, is_basic=True),
    WorkKind("completion", "complete", CompletionRequest, CompletionResult),
    WorkKind("tokenize", "tokenize", TokenizeRequest, TokenizeResult, takes_slot=False),
    WorkKind("rerank", "rerank", RerankRequest, RerankResult, capability="rerank"),
    WorkKind(
        "transcription",
        "transcribe",
        TranscriptionRequest,
        TranscriptionResult,
        capability="transcription",
    ),
)

_BY_REQUEST = {kind.request: kind for kind in KINDS}
_SPECIAL_CAPABILITIES = {kind.capability for kind in KINDS}


def kind_of(work: Work[Any]) -> WorkKind:
    return _BY_REQUEST[type(work)]


def features_of(work: Work[Any]) -> frozenset[str]:
    """Return the features that a card must report to be sent this work."""
    kind = kind_of(work)
    return work.features if kind.is_basic else work.features | {kind.name}


def kinds_for(capabilities: Collection[str] | None) -> list[WorkKind]:
    """Return the kinds that a model is made for. One that does not say counts as a chat model."""
    return [kind for kind in KINDS if kind.suits(capabilities or ())]
