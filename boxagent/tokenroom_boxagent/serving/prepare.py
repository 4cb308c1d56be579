"""Adapts a chat request to the card that will serve it, and fills in the defaults."""

from typing import Any

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.serving import earlier_turns
from tokenroom_boxagent.serving.generation import sampling_defaults
from tokenroom_boxagent.serving.schemas import type_lists
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.options import EFFORTS, effort_named
from tokenroom_protocol.work.chat import ChatRequest, Tool
from tokenroom_protocol.work.kinds import CHAT

_NO_TOOLS = {"tools": None, "tool_choice": None, "parallel_tool_calls": None}
_NEAREST_EFFORTS = 3


def prepare(request: ChatRequest, card: Card, quirks: Quirks) -> ChatRequest:
    check_capabilities(request, card)
    drops_tools = card.engine_model.lacks("tools")
    drops_tools |= quirks.no_tools and _may_drop_tools(request, card)
    messages = earlier_turns.reworded(request.messages, quirks, has_tools=not drops_tools)
    if drops_tools or not request.tools:
        if any(getattr(request, name) is not None for name in _NO_TOOLS):
            request = request.model_copy(update=_NO_TOOLS)
    elif quirks.complete_tools:
        request = request.model_copy(update={"tools": list(map(_complete, request.tools))})
    if request.tools and quirks.no_type_lists:
        request = request.model_copy(update={"tools": list(map(_with_unions, request.tools))})
    wanted = effort_named(request.reasoning_effort or "default") or card.options.thinking
    changes = {
        "messages": messages,
        "stop": [stop for stop in request.stop or () if stop] or None,
        "reasoning_effort": _effort(wanted, request, card, quirks),
    }
    defaults = _defaults(wanted, card, quirks)
    changes |= {name: value for name, value in defaults.items() if getattr(request, name) is None}
    return request.model_copy(update=changes)


def _complete(tool: Tool) -> Tool:
    function, parameters = tool.function, tool.function.parameters or {}
    defaults = {"type": "object", "properties": {}, "required": []}
    if not parameters.keys().isdisjoint(("$ref", "anyOf", "oneOf", "allOf")):
        defaults = {"type": "object"}
    fields = {"description": function.description or "", "parameters": defaults | parameters}
    return Tool(function=function.model_copy(update=fields))


def _with_unions(tool: Tool) -> Tool:
    parameters = type_lists.as_unions(tool.function.parameters)
    return Tool(function=tool.function.model_copy(update={"parameters": parameters}))


def _may_drop_tools(request: ChatRequest, card: Card) -> bool:
    return bool(card.options.optional_tools) and request.tool_choice in (None, "auto", "none")


def check_capabilities(request: ChatRequest, card: Card) -> None:
    # llama-server would silently ignore the tools, and answer images with a server error.
    if not CHAT.suits(card.engine_model.capabilities):
        raise unsupported(card.model, ["chat"])
    offers_tools = request.tools and request.tool_choice != "none"
    if offers_tools and card.engine_model.lacks("tools") and not _may_drop_tools(request, card):
        raise unsupported(card.model, ["tools"])
    if card.engine_model.lacks("vision") and request.has_images:
        raise unsupported(card.model, ["vision"])


def _effort(wanted: str | None, request: ChatRequest, card: Card, quirks: Quirks) -> str | None:
    """Return the nearest effort that the model takes, or None to leave it to the model."""
    model = card.engine_model
    if wanted is None or (model.lacks("thinking") and not model.efforts):
        return None
    rank = EFFORTS.index(wanted)
    levels = [level for level in model.efforts or EFFORTS if level != "none" or wanted == "none"]
    levels.sort(key=lambda level: abs(EFFORTS.index(level) - rank - 0.1))  # a tie goes up
    untried = (e for e in levels[:_NEAREST_EFFORTS] if not quirks.refuses(e, request))
    return next(untried, None)


def _defaults(wanted: str | None, card: Card, quirks: Quirks) -> dict[str, Any]:
    model, options = card.engine_model, card.options
    thinks = model.thinks_by_default if wanted is None else wanted != "none"
    values = sampling_defaults(card, with_temperature=not quirks.no_temperature)
    if options.thinking_sampling and thinks and not model.lacks("thinking"):
        values |= options.thinking_sampling.to_payload()
    return values
