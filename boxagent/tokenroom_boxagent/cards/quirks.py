"""Remembers what a card's engine refuses, so that later requests are reworded beforehand."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tokenroom_protocol.work.chat import ChatRequest

_EFFORT = re.compile(r"reasoning[_ .]effort|\bthink|_thinking", re.IGNORECASE)
_CALL_ID = re.compile(r"tool[_ ](call|use)s?(\[\d+\])?[_ .]ids?\b", re.IGNORECASE)
_SYSTEM = re.compile(r"system (message|role|prompt)|role '?system|got system", re.IGNORECASE)
_ONE_CALL = re.compile(r"(single|one|parallel|multiple) (tool|function)", re.IGNORECASE)
# Each template words its refusals in its own way.
_TURNS = re.compile(
    r"jinja|template|while executing|\broles?\b|\bmessages?\b|conversation|alternate|\bturns?\b"
    r"|tool[-_ ](call|use|result)|function[-_ ](call|response)",
    re.IGNORECASE,
)
_TOOL_FIELDS = re.compile(r"description|parameters|properties|input_schema", re.IGNORECASE)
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
    no_system: bool = False
    alternating: bool = False
    """User and assistant must take turns, the user first, and each call needs its result."""
    single_calls: bool = False
    complete_tools: bool = False
    """Each tool needs a description and parameters."""
    no_type_lists: bool = False
    """A `type` in a tool's schema must be a single name."""
    no_channel_tags: bool = False
    plain_tool_turns: bool = False
    no_temperature: bool = False
    no_tools: bool = False
    probed: bool = False
    """Whether `serving/template_probe.py` has looked at the template."""

    @property
    def lasting(self) -> Self:
        """These without the last resorts, which one odd request must not bring on all others."""
        return replace(self, plain_tool_turns=False, no_system=False)

    def refuses(self, effort: str, request: ChatRequest) -> bool:
        return (effort, _use_of_tools(request)) in self.refused_efforts

    def remedies(self, refusal: str, sent: ChatRequest) -> Iterator[Self]:
        """Yield these quirks with one more that the engine's error points to, likeliest first."""
        if _CALL_ID.search(refusal):
            yield replace(self, short_call_ids=True)
        if _SYSTEM.search(refusal):
            yield replace(self, leading_system_only=True)
        if _ONE_CALL.search(refusal):
            yield replace(self, single_calls=True)
        if "unhashable type" in refusal:
            yield replace(self, no_type_lists=True)
        if "<|channel|>" in refusal:
            yield replace(self, no_channel_tags=True)
        if sent.reasoning_effort and _EFFORT.search(refusal):
            refused = (sent.reasoning_effort, _use_of_tools(sent))
            yield replace(self, refused_efforts=self.refused_efforts | {refused})
        if "temperature" in refusal:
            yield replace(self, no_temperature=True)
        if _NO_TOOLS.search(refusal):
            yield replace(self, no_tools=True)
        if _TOOL_FIELDS.search(refusal):
            yield replace(self, complete_tools=True)
        if _TURNS.search(refusal):
            yield from self._remedies_for_turns()

    def _remedies_for_turns(self) -> Iterator[Self]:
        yield replace(self, leading_system_only=True)
        yield replace(self, alternating=True)
        yield replace(self, single_calls=True)
        yield replace(self, complete_tools=True)
        yield replace(self, short_call_ids=True)
        yield replace(self, no_system=True)
        yield replace(self, plain_tool_turns=True)


def _use_of_tools(request: ChatRequest) -> str:
    if not request.tools:
        return ""
    return "offered" if request.tool_choice in (None, "auto", "none") else "forced"
