"""Reads Ollama's chat, generate and embed requests."""

import base64
import itertools
import math
import re
from collections import defaultdict, deque

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.conversation import Conversation
from tokenroom_gateway.dialects.parts import Image, Part, Unreadable, image_at
from tokenroom_gateway.dialects.tools import ToolSet, earlier_call, numbered_call_id
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported, validate
from tokenroom_gateway.left_out import IMAGES
from tokenroom_protocol.work.chat import ChatRequest, ToolCall
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.embed import EmbedRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

_RAW_TEMPLATES = ("{{ .Prompt }}", "{{.Prompt}}")
_UNSUPPORTED: Unsupported = {"template": ("", *_RAW_TEMPLATES)}
# Ollama still accepts these, and ignores them. Options on how to load a model go unmentioned, since
# only the operator decides that.
_IGNORED_OPTIONS: Unsupported = {"tfs_z": (0, 1), "penalize_newline": (True,)}
_ROLES = ("system", "user", "assistant", "tool", "developer")
_IMAGE_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM",
    "tiff": rb"II\*\0|MM\0\*",
    "avif": rb"....ftypavi[fs]",
}


class _OpenCalls:
    """Matches tool results to their calls: by id, else by the tool's name, else by their order."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._unanswered = {call.id for call in calls}
        self._in_order = deque(call.id for call in calls)
        self._by_name = defaultdict[str, deque[str]](deque)
        for call in calls:
            self._by_name[call.function.name].append(call.id)

    def answered_by(self, result: JsonField) -> str:
        call_id = result["tool_call_id"].text("")
        name = (result["tool_name"] or result["name"]).text("")
        for candidates in (self._by_name[name], self._in_order):
            while candidates and call_id not in self._unanswered:
                call_id = candidates.popleft()
        self._unanswered.discard(call_id)
        return call_id


def read_chat(body: JsonField) -> ChatRequest:
    conversation, open_calls, numbers = Conversation(), _OpenCalls([]), itertools.count(1)
    for message in body["messages"]:
        role = message["role"].text().lower()
        if role not in _ROLES:  # Ollama takes any role
            role = "tool" if role == "function" else "user"
        parts = _parts(message["content"], message["images"])
        if role == "tool":
            conversation.add_result(open_calls.answered_by(message), parts)
            continue
        conversation.add_message(role, parts)
        if role == "assistant":
            conversation.add_reasoning(message["thinking"].text(""))
            calls = [_call(field, next(numbers)) for field in message["tool_calls"]]
            open_calls = _OpenCalls(calls)
            for call in calls:
                conversation.add_call(call)
    tools = ToolSet()
    for tool in body["tools"]:
        if tool["type"].text("") in ("", "function") or tool["function"]["name"].value:
            tools.add(tool["function"])
        else:
            tools.leave_out(tool)
    return _request(body, tools.fields() | {"messages": conversation.messages(body["messages"])})


def read_generate(body: JsonField) -> ChatRequest | CompletionRequest:
    """Return a completion for a raw prompt or one with a suffix, and otherwise a chat."""
    body.refuse(_UNSUPPORTED, "Use /api/chat, or write the whole prompt and set `raw`.")
    body.leave_out({"context": ([],)})  # another server's token ids: we return none
    is_raw = body["raw"].flag() or body["template"].value in _RAW_TEMPLATES
    suffix = None if is_raw else body["suffix"].text("") or None  # only a template reads it
    if is_raw or suffix:
        body.refuse({"images": ([],)}, "A prompt with `raw` or a `suffix` takes no images.")
        fields = _shared_fields(body) | {"complete": body["prompt"].text(""), "suffix": suffix}
        return validate(CompletionRequest, fields)
    conversation = Conversation()
    conversation.add_message("system", [body["system"].text("")])
    conversation.add_message("user", _parts(body["prompt"], body["images"]))
    return _request(body, {"messages": conversation.messages(body["prompt"])})


def read_embed(body: JsonField, texts: JsonField) -> EmbedRequest:
    fields = {
        "model": model_name(body),
        "embed": JsonField([texts.value], texts.path) if isinstance(texts.value, str) else texts,
        "truncate": body["truncate"].flag(True),
        "dimensions": body["dimensions"] if body["dimensions"].value != 0 else None,
    }
    return validate(EmbedRequest, fields)


def model_name(body: JsonField) -> str | None:
    name = body["model"] if body["model"].value else body["name"]
    return name.name() if name.value else None


def _request(body: JsonField, fields: Json) -> ChatRequest:
    thinking = options.template_fields(body, body["think"])
    return validate(ChatRequest, fields | _shared_fields(body) | thinking)


def _shared_fields(body: JsonField) -> Json:
    chosen, limit = body["options"], body["options"]["num_predict"]
    chosen.leave_out(_IGNORED_OPTIONS)
    return chosen.pick(*options.SAMPLING) | {
        "temperature": _clamped(chosen["temperature"], math.inf),
        "top_p": _clamped(chosen["top_p"], 1),
        "min_p": _clamped(chosen["min_p"], 1),
        "model": body["model"],
        "stream": body["stream"].flag(True),
        "max_tokens": limit if limit.integer(0) > 0 else REST_OF_CONTEXT,
        "seed": chosen["seed"] if chosen["seed"].integer(-1) >= 0 else None,
        "response_format": _format(body["format"]),
        "logprobs": body["logprobs"],
        "top_logprobs": body["top_logprobs"],
        "engine_options": options.engine_options(chosen),
    }


def _clamped(field: JsonField, most: float) -> JsonField:
    """Bring a number into the range from 0 to `most`, as Ollama does."""
    is_number = type(field.value) in (int, float)
    return field.with_value(min(max(field.value, 0), most)) if is_number else field


def _format(field: JsonField) -> Json | None:
    match field.value:
        case None | "":
            return None
        case "json":
            return {"type": "json_object"}
        case dict():
            return options.schema_format(field)
    raise field.invalid("should be 'json' or a JSON schema")


def _call(field: JsonField, number: int) -> ToolCall:
    call_id, function = field["id"].text("") or numbered_call_id(number), field["function"]
    return earlier_call(call_id, function["name"], function["arguments"])


def _parts(text: JsonField, images: JsonField) -> list[Part]:
    return [*map(_image, images), text.text("")]


def _image(field: JsonField) -> Image | Unreadable:
    if field.text().startswith("data:"):
        return image_at(field)
    encoded = "".join(field.text().split())
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        return Unreadable(IMAGES, field.invalid("should be an image in base64"))
    for kind, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return Image(f"data:image/{kind};base64,{encoded}")
    return Unreadable(IMAGES, field.invalid("should be a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF"))
