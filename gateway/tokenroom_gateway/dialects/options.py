"""Reads the options that several dialects share, such as sampling and reasoning effort."""

from collections.abc import Mapping

from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_protocol.options import effort_named
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.engine_options import EngineOptions
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty"),
)
_ENGINE_OPTIONS = frozenset(EngineOptions.model_fields)
_BANNED = -100
THINKING_OFF = "none"
THINKING_ON = "medium"

_EFFORT_BELOW_BUDGET = ((1, THINKING_OFF), (4096, "low"), (16384, "medium"))
_TEMPLATE_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")
_VERBOSITY = {
    "low": "Keep your answers short.",
    "medium": "",
    "high": "Give thorough, detailed answers.",
}


def chat_request(fields: Mapping[str, object]) -> ChatRequest:
    # The wire's default of 512 would cut off reasoning and tool arguments.
    limit = fields.get("max_tokens") or REST_OF_CONTEXT
    return validate(ChatRequest, {**fields, "max_tokens": limit})


def engine_options(source: JsonField) -> EngineOptions | None:
    """Return llama.cpp's other samplers, from the object that has them among its fields."""
    names = _ENGINE_OPTIONS.intersection(source.mapping() if source else ())
    chosen = validate(EngineOptions, source.pick(*names)) if names else None
    return chosen if chosen and chosen.model_fields_set else None


def sampling_fields(body: JsonField) -> Json:
    """Return the options that OpenAI's and llama.cpp's routes spell alike."""
    return body.present("model", "stream", "grammar", *SAMPLING) | {
        "repeat_penalty": body["repetition_penalty"] or body["repeat_penalty"],
        "logit_bias": _logit_bias(body["logit_bias"]),
        "engine_options": engine_options(body),
    }


def logprob_fields(alternatives: JsonField) -> Json:
    """Return the fields for an option that is a number of alternatives, and off when absent."""
    if alternatives.value is None or alternatives.value is False:
        return {}
    return {"logprobs": True, "top_logprobs": None if alternatives.value is True else alternatives}


def _logit_bias(field: JsonField) -> JsonField:
    """Return the biases by token. llama.cpp also takes pairs, and `false` to ban a token."""
    biases = field.value
    if isinstance(biases, list) and all(isinstance(p, list) and len(p) == 2 for p in biases):
        biases = {str(token): bias for token, bias in biases}
    if isinstance(biases, dict):
        biases = {token: _BANNED if bias is False else bias for token, bias in biases.items()}
    return JsonField(biases, field.path)


def effort_of(switch: JsonField) -> str | None:
    """Return the reasoning effort for a field that is true, false or a level."""
    if switch.value in (True, False):  # also 1 and 0
        return THINKING_ON if switch.value else THINKING_OFF
    return None if switch.value in (None, "") else effort_named(switch.name())


def template_fields(body: JsonField, *switches: JsonField) -> Json:
    """Return `chat_template_kwargs`, and the reasoning effort from them and from other switches.

    An "off" in any spelling wins, then a level, then an "on".
    """
    name = "chat_template_kwargs"
    if not switches and not body.present(name, "options", "extra_body"):
        return {}
    template = body[name]
    # Ollama's clients can send only `options`, and some others pass an SDK's wrapper on as it is.
    for wrapper in (body["options"], body["extra_body"]):
        if not template and isinstance(wrapper.value, dict):
            template = wrapper[name]
    found = filter(None, [*switches, *template.present(*_TEMPLATE_SWITCHES).values()])
    ranked = sorted(found, key=lambda switch: isinstance(switch.value, int))
    efforts = [effort for switch in ranked if (effort := _effort_in(switch))]
    effort = THINKING_OFF if THINKING_OFF in efforts else next(iter(efforts), None)
    variables = template.mapping().items() if template else ()
    kept = {k: v for k, v in variables if k not in _TEMPLATE_SWITCHES and v is not None}
    return {"reasoning_effort": effort, name: template.with_value(kept or None)}


def _effort_in(switch: JsonField) -> str | None:
    if not isinstance(switch.value, dict):
        return effort_of(switch)
    if switch["type"].value == "disabled" or not switch["enabled"].flag(True):
        return THINKING_OFF
    if switch["effort"]:
        return effort_of(switch["effort"])
    if budget := switch["max_tokens"] or switch["budget_tokens"]:
        return effort_for_budget(budget)
    return THINKING_ON if switch["type"] or switch["enabled"] else None


def effort_for_budget(budget: JsonField) -> str:
    """Return the effort for a budget of thinking tokens. A negative budget has no limit."""
    tokens = budget.integer()
    return next((level for bound, level in _EFFORT_BELOW_BUDGET if 0 <= tokens < bound), "high")


def verbosity_instruction(verbosity: JsonField) -> str:
    """Return a system instruction for a verbosity, because no engine has such an option."""
    return _VERBOSITY[verbosity.one_of(*_VERBOSITY)] if verbosity.value else ""


def schema_format(schema: JsonField) -> Json:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema.mapping()}}
