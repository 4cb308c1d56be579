"""Reads Ollama's chat, generate and embed requests."""

import base64
import itertools
import re
from collections import defaultdict, deque

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.conversation import Conversation, Image, Part, image_at
from tokenroom_gateway.dialects.reading import Given, Json, Unsupported, assemble
from tokenroom_gateway.dialects.toolbox import Toolbox, earlier_call, numbered_call_id
from tokenroom_protocol.work.chat import ChatRequest, ToolCall
from tokenroom_protocol.work.embed import EmbedRequest

_UNSUPPORTED: Unsupported = {"logprobs": (False,), "top_logprobs": (0,)}
_NOT_A_CHAT: Unsupported = {"raw": (False,), "template": ("",), "suffix": ("",), "context": ([],)}
# The options that are neither here nor honoured say how to load a model, which is the operator's.
_UNSUPPORTED_OPTIONS: Unsupported = {
    "mirostat": (0,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "repeat_last_n": (64,),
}
_ROLES = ("system", "user", "assistant", "tool", "developer")
_IMAGE_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM",
}


class _OpenCalls:
    """A result may name its call by id, by the tool's name, or only by coming in its order."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._unanswered = {call.id for call in calls}
        self._in_order = deque(call.id for call in calls)
        self._by_name = defaultdict[str, deque[str]](deque)
        for call in calls:
            self._by_name[call.function.name].append(call.id)

    def answered_by(self, result: Given) -> str:
        call_id = result["tool_call_id"].text("")
        name = (result["tool_name"] or result["name"]).text("")
        for candidates in (self._by_name[name], self._in_order):
            while candidates and call_id not in self._unanswered:
                call_id = candidates.popleft()
        self._unanswered.discard(call_id)
        return call_id


def read_chat(body: Given) -> ChatRequest:
    conversation, open_calls, numbers = Conversation(), _OpenCalls([]), itertools.count(1)
    for message in body["messages"]:
        role = Given(message["role"].text().lower(), message["role"].path).one_of(*_ROLES)
        parts = _parts(message["content"], message["images"])
        if role == "tool":
            conversation.answer(open_calls.answered_by(message), parts)
            continue
        conversation.say(role, parts)
        if role == "assistant":
            conversation.think(message["thinking"].text(""))
            calls = [_call(given, next(numbers)) for given in message["tool_calls"]]
            open_calls = _OpenCalls(calls)
            for call in calls:
                conversation.call(call)
    toolbox = Toolbox()
    for tool in body["tools"]:
        if tool["type"].text("") not in ("", "function"):
            raise tool.unservable("tools")
        toolbox.add(tool["function"])
    return _request(body, toolbox.fields() | {"messages": conversation.messages(body["messages"])})


def read_generate(body: Given) -> ChatRequest:
    body.refuse(_NOT_A_CHAT, "Every prompt goes through the model's chat template; see /api/chat.")
    conversation = Conversation()
    conversation.say("system", [body["system"].text("")])
    conversation.say("user", _parts(body["prompt"], body["images"]))
    return _request(body, {"messages": conversation.messages(body["prompt"])})


def read_embed(body: Given, texts: Given) -> EmbedRequest:
    fields = {
        "model": model_name(body),
        "embed": Given([texts.value], texts.path) if isinstance(texts.value, str) else texts,
        "truncate": body["truncate"].flag(True),
        "dimensions": body["dimensions"] if body["dimensions"].value != 0 else None,
    }
    return assemble(EmbedRequest, fields)


def model_name(body: Given) -> str | None:
    name = body["model"] if body["model"].value else body["name"]
    return name.name() if name.value else None


def asks_to_unload(body: Given) -> bool:
    return re.fullmatch(r"0+(\.0*)?[a-z]*", str(body["keep_alive"].value)) is not None


def _request(body: Given, fields: Json) -> ChatRequest:
    given = body["options"]
    body.refuse(_UNSUPPORTED)
    given.refuse(_UNSUPPORTED_OPTIONS)
    return options.chat_request(
        fields
        | given.pick(*options.SAMPLING)
        | {
            "model": body["model"],
            "stream": body["stream"].flag(True),
            "max_tokens": given["num_predict"] if given["num_predict"].integer(0) > 0 else None,
            "seed": given["seed"] if given["seed"].integer(-1) >= 0 else None,
            "response_format": _format(body["format"]),
            "reasoning_effort": options.effort_of(body["think"]),
        }
    )


def _format(given: Given) -> Json | None:
    match given.value:
        case None | "":
            return None
        case "json":
            return {"type": "json_object"}
        case dict():
            return options.schema_format(given)
    raise given.invalid("should be 'json' or a JSON schema")


def _call(given: Given, number: int) -> ToolCall:
    call_id, function = given["id"].text("") or numbered_call_id(number), given["function"]
    return earlier_call(call_id, function["name"], function["arguments"])


def _parts(text: Given, images: Given) -> list[Part]:
    return [*map(_image, images), text.text("")]


def _image(given: Given) -> Image:
    if given.text().startswith("data:"):
        return image_at(given)
    encoded = "".join(given.text().split())
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise given.invalid("should be an image in base64") from None
    for kind, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return Image(f"data:image/{kind};base64,{encoded}")
    raise given.invalid("should be a PNG, JPEG, GIF, WebP or BMP image")
