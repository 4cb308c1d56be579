"""Reads a Responses request into a ChatRequest."""

from collections.abc import Iterator

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.conversation import Conversation, Part, image_at
from tokenroom_gateway.dialects.responses.tools import ResponseTools
from tokenroom_gateway.dialects.tools import earlier_call, text_as_arguments
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_protocol.work.chat import ChatRequest

_STATEFUL: Unsupported = {
    "previous_response_id": ("",),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "context_management": ([],),
}
_STATELESS_ADVICE = "Nothing is stored here: send the whole conversation in `input`."
_UNSUPPORTED: Unsupported = {"top_logprobs": (0,), "moderation": ()}


def read_request(body: JsonField) -> tuple[ChatRequest, ResponseTools]:
    body.refuse(_STATEFUL, _STATELESS_ADVICE)
    body.refuse(_UNSUPPORTED)
    for extra in body["include"]:
        if extra.text() == "message.output_text.logprobs":
            raise extra.unsupported()
    conversation, tools = Conversation(), ResponseTools()
    tools.add_all(body["tools"])
    conversation.add_message("system", [body["instructions"].text("")])
    conversation.add_message("system", [options.verbosity_instruction(body["text"]["verbosity"])])
    if isinstance(body["input"].value, str):
        conversation.add_message("user", [body["input"].value])
    else:
        for item in body["input"]:
            _read_item(item, conversation, tools)
    tools.read_choice(body["tool_choice"])
    request = options.chat_request(
        body.pick("model", "stream", "parallel_tool_calls", *options.SAMPLING)
        | tools.fields()
        | {
            "messages": conversation.messages(body["input"]),
            "max_tokens": body["max_output_tokens"],
            "response_format": _format(body["text"]["format"]),
            "reasoning_effort": options.effort_of(body["reasoning"]["effort"]),
        }
    )
    return request, tools


def _read_item(item: JsonField, conversation: Conversation, tools: ResponseTools) -> None:
    match item["type"].text("item_reference" if item["id"] and not item["role"] else "message"):
        case "message":
            role = item["role"].one_of("user", "assistant", "system", "developer")
            conversation.add_message(role, _parts(item["content"]))
        case "reasoning":
            texts = item["content"] if item["content"].value else item["summary"]
            conversation.add_reasoning("\n\n".join(part["text"].text() for part in texts))
        case "function_call" | "custom_tool_call" as kind:
            is_function = kind == "function_call"
            arguments = item["arguments"] if is_function else text_as_arguments(item["input"])
            call_id, namespace = item["call_id"].text(), item["namespace"].text("")
            conversation.add_call(earlier_call(call_id, item["name"], arguments, namespace))
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(item["call_id"].text(""), list(_parts(item["output"])))
        case "additional_tools":
            tools.add_all(item["tools"])
        case "item_reference":
            raise item.invalid("nothing is stored here, so send the item and not an item_reference")
        case _:
            raise item.unsupported_type("items")


def _parts(content: JsonField) -> Iterator[Part]:
    for part in [content] if isinstance(content.value, str) else content:
        match "string" if isinstance(part.value, str) else part["type"].text():
            case "string":
                yield part.text()
            case "input_text" | "output_text" | "text":
                yield part["text"].text()
            case "refusal":
                yield part["refusal"].text()
            case "input_image":
                part.refuse({"file_id": ()}, "Send the image as a data: URL in `image_url`.")
                url = part["image_url"]
                yield image_at(url["url"] if isinstance(url.value, dict) else url)
            case _:
                raise part.unsupported_type("parts")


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
