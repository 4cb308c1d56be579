"""Reads a Responses request into a ChatRequest."""

from collections.abc import Sequence

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.conversation import Conversation
from tokenroom_gateway.dialects.responses.items import read_items
from tokenroom_gateway.dialects.responses.tools import ResponseTools
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_protocol.work.chat import ChatRequest

_STORED_ELSEWHERE: Unsupported = {"conversation": (), "prompt": ()}
_UNSUPPORTED: Unsupported = {"background": (False,), "moderation": ()}


def input_items(body: JsonField) -> list[JsonField]:
    field = body["input"]
    if isinstance(field.value, str):
        return [field.with_value({"role": "user", "content": field.value})]
    return list(field)


def read_request(
    body: JsonField, items: Sequence[JsonField] | None = None
) -> tuple[ChatRequest, ResponseTools]:
    """Read a request. `items` replaces its `input`, once the stored items have been looked up."""
    body.refuse(_STORED_ELSEWHERE, "Use `previous_response_id`, or send everything in `input`.")
    body.refuse(_UNSUPPORTED)
    body.leave_out({"context_management": ([],)})
    conversation, tools = Conversation(), ResponseTools()
    tools.add_all(body["tools"])
    conversation.add_message("system", [body["instructions"].text("")])
    conversation.add_message("system", [options.verbosity_instruction(body["text"]["verbosity"])])
    read_items(input_items(body) if items is None else items, conversation, tools)
    tools.read_choice(body["tool_choice"])
    request = options.chat_request(
        body.pick("model", "stream", "parallel_tool_calls", *options.SAMPLING)
        | tools.fields()
        | _logprobs(body)
        | options.template_fields(body, body["reasoning"]["effort"], body["enable_thinking"])
        | {
            "messages": conversation.messages(body["input"]),
            "max_tokens": body["max_output_tokens"],
            "response_format": _format(body["text"]["format"]),
        }
    )
    return request, tools


def _logprobs(body: JsonField) -> Json:
    included = "message.output_text.logprobs" in [extra.text() for extra in body["include"]]
    if included or body["top_logprobs"].value:
        return {"logprobs": True, "top_logprobs": body["top_logprobs"]}
    return {}


def _format(field: JsonField) -> Json | None:
    kind = field["type"].one_of("text", "json_object", "json_schema", default="text")
    if kind != "json_schema":
        return None if kind == "text" else {"type": kind}
    schema: Json = {"name": field["name"].text("answer"), "schema": field["schema"].mapping()}
    if field["description"]:
        schema["description"] = field["description"].text()
    if field["strict"]:
        schema["strict"] = field["strict"].flag()
    return {"type": kind, "json_schema": schema}
