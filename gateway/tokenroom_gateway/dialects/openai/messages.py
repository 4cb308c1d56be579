"""Reads the messages of a chat completion request, which have nearly our own shape."""

from tokenroom_gateway.dialects.parts import (
    Image,
    Part,
    Unreadable,
    file_part,
    image_at,
    unknown_part,
)
from tokenroom_gateway.dialects.tools import earlier_call, numbered_call_id, text_as_arguments
from tokenroom_gateway.json_fields import Json, JsonField

# Clients that also speak to Anthropic replay its blocks here.
_THINKING = ("thinking", "reasoning")


def read_messages(field: JsonField) -> JsonField:
    """Return the messages in our form, each at its own index so that errors name the right one."""
    messages, legacy_id = [], None
    question = _question_in(field)
    field.left_out.may_drop_images = True
    for number, message in enumerate(field):
        fields = message.mapping()
        if isinstance(fields.get("content"), list):
            fields = fields | _content_fields(message, is_question=number == question)
        if fields.get("role") == "assistant":
            fields = fields | _assistant_fields(message)
            call = message["function_call"]
            if call["name"].value and not message["tool_calls"].value:
                legacy_id = numbered_call_id(number)
                fields["tool_calls"] = [earlier_call(legacy_id, call["name"], call["arguments"])]
        elif fields.get("role") == "function":
            fields = fields | {"role": "tool", "tool_call_id": legacy_id}
        messages.append(fields)
    return JsonField(messages, field.path)


def _question_in(messages: JsonField) -> int | None:
    """Return the index of the user's last message, unless a tool has answered since."""
    entries = messages.value if isinstance(messages.value, list) else []
    for number in reversed(range(len(entries))):
        match entries[number]:
            case {"role": "user"}:
                return number
            case {"role": "tool" | "function"}:
                break
    return None


def _content_fields(message: JsonField, is_question: bool) -> Json:
    content, thoughts, left_out = list[object](), list[str](), message.left_out
    for field in message["content"]:
        kind = None if isinstance(field.value, str) else field["type"].text()
        if message["role"].value == "assistant" and kind in (*_THINKING, "redacted_thinking"):
            if isinstance(thought := (field["thinking"] or field["text"]).value, str):
                thoughts.append(thought)
            else:
                left_out.add(kind)
            continue
        match _part(field, kind):
            case Unreadable() if is_question:
                content.append(field.value)  # ChatMessage refuses it
            case Unreadable() as part:
                left_out.add(part.name)
                content.append(part.placeholder)
            case Image(url):
                left_out.may_drop_images &= not is_question
                content.append({"type": "image_url", "image_url": url})
            case text:
                content.append(text)
    if thoughts and not message["reasoning_content"]:
        return {"content": content, "reasoning_content": "\n\n".join(thoughts)}
    return {"content": content}


def _part(part: JsonField, kind: str | None) -> Part:
    match kind:
        case None:
            return part.text()
        case "text" | "input_text" | "output_text":
            return part["text"].text()
        case "refusal":
            return part["refusal"].text()
        case "image_url":
            url = part["image_url"]
            return image_at(url["url"] if isinstance(url.value, dict) else url)
        case "file":
            return file_part(part, part["file"])
    return unknown_part(part)


def _assistant_fields(message: JsonField) -> Json:
    fields: Json = {}
    if message["audio"].value:
        message.left_out.add("audio")
    if not message["reasoning_content"] and isinstance(message["reasoning"].value, str):
        fields["reasoning_content"] = message["reasoning"].value
    if not message["content"].value and message["refusal"].value:
        fields["content"] = message["refusal"].text()
    if message["tool_calls"]:
        fields["tool_calls"] = [_as_function_call(call) for call in message["tool_calls"]]
    return fields


def _as_function_call(call: JsonField) -> object:
    if call["type"].value == "custom":
        name, arguments = call["custom"]["name"], text_as_arguments(call["custom"]["input"])
    else:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
    return earlier_call(call["id"].text(""), name, arguments)
