"""Remembers what a card's engine refuses, so that later requests are reworded beforehand."""

import re
from dataclasses import dataclass, replace
from typing import Self

from tokenroom_protocol.work.chat import ChatRequest

_EFFORT = re.compile(r"reasoning[_ .]effort|\bthink|_thinking", re.IGNORECASE)
_CALL_ID = re.compile(r"tool[_ ](call|use)s?(\[\d+\])?[_ .]ids?\b", re.IGNORECASE)
_LATE_SYSTEM = re.compile(
    r"system (message|role)|roles must alternate|role 'system'", re.IGNORECASE
)
_NO_TOOLS = re.compile(
    r"not support (tool|function)|enable-auto-tool-choice"
    r"|(tools?|tool use|(tool|function)[_ ]call\w*)\W+(is|are) (not |un)supported",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quirks:
    """The workarounds that one engine needs. `serving/prepare.py` applies them."""

    refused_efforts: frozenset[tuple[str, str]] = frozenset()
    """Each with the request's use of tools: some APIs refuse only the two together."""
    short_call_ids: bool = False
    leading_system_only: bool = False
    no_temperature: bool = False
    no_tools: bool = False

    def refuses(self, effort: str, request: ChatRequest) -> bool:
        return (effort, _use_of_tools(request)) in self.refused_efforts

    def learn_from(self, refusal: str, sent: ChatRequest) -> Self:
        """Return these quirks, and the one that the engine's error message points to."""
        if _CALL_ID.search(refusal) and not self.short_call_ids:
            return replace(self, short_call_ids=True)
        if _LATE_SYSTEM.search(refusal) and not self.leading_system_only:
            return replace(self, leading_system_only=True)
        if sent.reasoning_effort and _EFFORT.search(refusal):
            refused = (sent.reasoning_effort, _use_of_tools(sent))
            return replace(self, refused_efforts=self.refused_efforts | {refused})
        if "temperature" in refusal:
            return replace(self, no_temperature=True)
        return replace(self, no_tools=True) if _NO_TOOLS.search(refusal) else self


def _use_of_tools(request: ChatRequest) -> str:
    if not request.tools:
        return ""
    return "offered" if request.tool_choice in (None, "auto", "none") else "forced"
