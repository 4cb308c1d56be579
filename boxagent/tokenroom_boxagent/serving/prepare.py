"""Fits a request to the card that will serve it. Defaults are filled in here, last."""

import itertools

from tokenroom_boxagent.engines.base import EngineModel
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.request import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE, ChatRequest, Message


def prepare(request: ChatRequest, name: str, model: EngineModel) -> ChatRequest:
    _refuse_what_it_cannot_take(request, name, model)
    temperature = DEFAULT_TEMPERATURE if request.temperature is None else request.temperature
    changes = {
        "messages": _for_any_template(request.messages),
        "max_tokens": request.max_tokens or DEFAULT_MAX_TOKENS,
        "temperature": temperature,
        "stop": [stop for stop in request.stop or () if stop] or None,
    }
    if not request.tools:
        changes |= {"tools": None, "tool_choice": None, "parallel_tool_calls": None}
    return request.model_copy(update=changes)


def _refuse_what_it_cannot_take(request: ChatRequest, name: str, model: EngineModel) -> None:
    # llama-server would ignore the tools without a word, and call the images its own fault.
    if model.capabilities is None:
        return
    if model.embeds:
        raise BadRequestError(
            f"The model {name!r} makes embeddings and cannot chat. Use a chat model.",
            {"param": "model"},
        )
    if request.tools and request.tool_choice != "none" and "tools" not in model.capabilities:
        raise BadRequestError(
            f"The model {name!r} cannot call tools. Leave them out, or use a model that can.",
            {"param": "tools"},
        )
    has_images = any(isinstance(turn.content, list) for turn in request.messages)
    if has_images and "vision" not in model.capabilities:
        raise BadRequestError(
            f"The model {name!r} cannot read images. Leave them out, or use a model that can.",
            {"param": "messages"},
        )


def _for_any_template(messages: list[Message]) -> list[Message]:
    leading = list(
        itertools.takewhile(lambda m: m.role == "system" and isinstance(m.content, str), messages)
    )
    if len(leading) > 1:  # many templates take one system message
        merged = Message(role="system", content="\n\n".join(str(m.content) for m in leading))
        messages = [merged, *messages[len(leading) :]]
    if len(messages) > 1 and messages[-1] == Message(role="assistant"):
        return messages[:-1]  # llama-server would start the answer with "assistant\n"
    return messages
