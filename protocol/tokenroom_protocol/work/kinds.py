"""The registry of the kinds of work. CONTRIBUTING.md shows how to add one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tokenroom_protocol.work.base import Result, Work
from tokenroom_protocol.work.chat import ChatRequest, ChatResult
from tokenroom_protocol.work.count import CountRequest, CountResult
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult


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
    can_be_continued: bool = False
    """Whether another card can finish a streamed answer. `Work.streams` says if one is streamed."""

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


CHAT = WorkKind("chat", "messages", ChatRequest, ChatResult, can_be_continued=True)
KINDS = (
    CHAT,
    WorkKind("embed", "embed", EmbedRequest, EmbedResult, capability="embedding"),
    WorkKind("count", "count", CountRequest, CountResult, takes_slot=False),
)

_BY_REQUEST = {kind.request: kind for kind in KINDS}
_SPECIAL_CAPABILITIES = {kind.capability for kind in KINDS}


def kind_of(work: Work[Any]) -> WorkKind:
    return _BY_REQUEST[type(work)]
