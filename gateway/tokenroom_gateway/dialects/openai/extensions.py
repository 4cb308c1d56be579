"""Reads the fields that other servers have added to both of OpenAI's routes for writing text."""

from tokenroom_gateway.dialects import options
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported

# The values that a client writes for a field that it cannot leave out.
EMPTY: tuple[object, ...] = ("", 0, {}, [])
# Options that would change the answer, and that we pass to no engine.
_UNSUPPORTED: Unsupported = dict.fromkeys(
    (
        *("stop_token_ids", "allowed_token_ids", "bad_words", "use_beam_search"),
        *("chat_template", "documents", "lora"),
    ),
    EMPTY,
)
# Samplers that llama.cpp and Ollama ignore too, and that presets still carry.
_IGNORED: Unsupported = {"tfs_z": (*EMPTY, 1), "top_a": EMPTY}
# Other engines' ways to force an answer's form.
_CONSTRAINTS: Unsupported = dict.fromkeys(
    (
        *("structured_outputs", "regex", "ebnf", "grammar_lazy"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ),
    EMPTY,
)


def shared_fields(body: JsonField) -> Json:
    """Return the fields that a chat and a completion have in common."""
    body.refuse(_UNSUPPORTED)
    body.leave_out(_IGNORED)
    body.refuse(_CONSTRAINTS, "Use `response_format` or `grammar`.")
    body.refuse({"best_of": (*EMPTY, 1, body["n"].value)}, "Ask for `n` choices, and pick one.")
    return options.sampling_fields(body) | {"response_format": _format(body)}


def max_tokens(body: JsonField) -> JsonField:
    return body["max_completion_tokens"] or body["max_tokens"] or body["n_predict"]


def _format(body: JsonField) -> JsonField | Json:
    """Return the response format. Some clients put the schema higher up than OpenAI does."""
    field = body["response_format"]
    if field["type"].value in ("json_object", "json_schema"):
        inner = field["json_schema"]
        if field["schema"].value and not inner["schema"]:
            return options.schema_format(field["schema"])
        if (inner["type"] or inner["properties"]) and not inner["schema"]:
            return options.schema_format(inner)
    elif body["json_schema"].value:
        return options.schema_format(body["json_schema"])
    return field
