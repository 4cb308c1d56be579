"""Reads the items of a Responses request into a conversation."""

from collections.abc import Iterator, Sequence

from tokenroom_gateway.dialects.conversation import Conversation
from tokenroom_gateway.dialects.encoding import to_json
from tokenroom_gateway.dialects.parts import Part, Unreadable, file_part, image_at, unknown_part
from tokenroom_gateway.dialects.responses.tools import ResponseTools
from tokenroom_gateway.dialects.tools import earlier_call, text_as_arguments
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.left_out import IMAGES, placeholder

# OpenAI defines these tools, and the client runs them. Their history reads well as functions'.
_CLIENT_CALLS = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")
_OUTPUTS = {f"{call}_output" for call in (*_CLIENT_CALLS, "function_call", "custom_tool_call")}


def type_of(item: JsonField) -> str:
    return item["type"].text("item_reference" if item["id"] and not item["role"] else "message")


def read_items(
    items: Sequence[JsonField], conversation: Conversation, tools: ResponseTools
) -> None:
    for item in items:
        if type_of(item) in ("item_reference", "compaction_trigger"):
            raise item.unsupported_type("items") if item["type"] else item.invalid("needs a `role`")
        _read_item(item, conversation, tools)


def _read_item(item: JsonField, conversation: Conversation, tools: ResponseTools) -> None:
    match kind := type_of(item):
        case "message":
            role = item["role"].one_of("user", "assistant", "system", "developer")
            conversation.add_message(role, _parts(item["content"]))
        case "reasoning":
            texts = item["content"] if item["content"].value else item["summary"]
            conversation.add_reasoning("\n\n".join(part["text"].text() for part in texts))
            if item["encrypted_content"].value and not item["content"].value:
                item.left_out.add("encrypted_content")
        case "function_call" | "custom_tool_call":
            is_function = kind == "function_call"
            arguments = item["arguments"] if is_function else text_as_arguments(item["input"])
            call_id, namespace = item["call_id"].text(""), item["namespace"].text("")
            conversation.add_call(earlier_call(call_id, item["name"], arguments, namespace))
        case _ if kind in _CLIENT_CALLS:
            name = JsonField(kind.removesuffix("_call"), item.path)
            conversation.add_call(
                earlier_call(_call_id(item), name, item["action"] or item["operation"])
            )
        case _ if kind in _OUTPUTS:
            conversation.add_result(_call_id(item), _output(item))
        case "additional_tools" | "tool_search_output":
            tools.add_all(item["tools"])
        case "compaction" | "compaction_summary":  # only OpenAI can decrypt it
            item.left_out.add(kind)
            conversation.add_message("user", [placeholder("Summary of earlier turns")])
        case _:
            # Mostly a hosted tool's call. A placeholder in its own turn would teach the model one.
            item.left_out.add(kind)


def _call_id(item: JsonField) -> str:
    is_named_by_id = type_of(item).startswith("local_shell")
    return (item["call_id"] or item["id" if is_named_by_id else "call_id"]).text("")


def _output(item: JsonField) -> list[Part]:
    output = item["output"]
    match output.value:
        case None if type_of(item) == "apply_patch_call_output":
            return [item["status"].text("")]
        case {"type": "computer_screenshot"}:
            return [image_at(output["image_url"])]
        case dict() | [{"stdout": _}, *_]:
            return [to_json(output.value).decode()]
    return list(_parts(output))


def _parts(content: JsonField) -> Iterator[Part]:
    for part in [content] if isinstance(content.value, str) else content:
        match "string" if isinstance(part.value, str) else part["type"].text():
            case "string":
                yield part.text()
            case "input_text" | "output_text" | "text":
                yield part["text"].text()
            case "refusal":
                yield part["refusal"].text()
            case "input_image" if part["file_id"] and not part["image_url"]:
                advice = "Send the image as a data: URL in `image_url`."
                yield Unreadable(IMAGES, part["file_id"].unsupported(advice))
            case "input_image":
                url = part["image_url"]
                yield image_at(url["url"] if isinstance(url.value, dict) else url)
            case "input_file":
                yield file_part(part, part)
            case _:
                yield unknown_part(part)
