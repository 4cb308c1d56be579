"""Reads the chat options that several dialects share, such as sampling and reasoning effort."""

from collections.abc import Mapping

from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_protocol.options import effort_named
from tokenroom_protocol.work.chat import REST_OF_CONTEXT, ChatRequest

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty"),
)
THINKING_OFF = "none"
THINKING_ON = "medium"

_EFFORT_BELOW_BUDGET = ((1, THINKING_OFF), (4096, "low"), (16384, "medium"))
_VERBOSITY = {
    "low": "Keep your answers short.",
    "medium": "",
    "high": "Give thorough, detailed answers.",
}


def chat_request(fields: Mapping[str, object]) -> ChatRequest:
    # The wire's default of 512 would cut off reasoning and tool arguments.
    limit = fields.get("max_tokens") or REST_OF_CONTEXT
    return validate(ChatRequest, {**fields, "max_tokens": limit})


def effort_of(switch: JsonField) -> str | None:
    """Return the reasoning effort for a field that is true, false or a level."""
    if switch.value in (True, False):  # also 1 and 0
        return THINKING_ON if switch.value else THINKING_OFF
    return None if switch.value in (None, "") else effort_named(switch.name())


def effort_for_budget(budget: JsonField) -> str:
    """Return the effort for a budget of thinking tokens. A negative budget has no limit."""
    tokens = budget.integer()
    return next((level for bound, level in _EFFORT_BELOW_BUDGET if 0 <= tokens < bound), "high")


def verbosity_instruction(verbosity: JsonField) -> str:
    """Return a system instruction for a verbosity, because no engine has such an option."""
    return _VERBOSITY[verbosity.one_of(*_VERBOSITY)] if verbosity.value else ""


def schema_format(schema: JsonField) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema.mapping()}}
