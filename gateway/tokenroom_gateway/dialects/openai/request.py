"""Reads a chat completion request into a ChatRequest, which has nearly the same shape."""

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.openai import extensions
from tokenroom_gateway.dialects.openai.messages import read_messages
from tokenroom_gateway.dialects.openai.writer import ChatCompletionWriter
from tokenroom_gateway.dialects.tools import (
    ToolSet,
)
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest

_UNSUPPORTED: Unsupported = {
    "modalities": (["text"],),
    "audio": (),
    "echo": extensions.EMPTY,
    "moderation": (),
}
_SWITCHES = ("reasoning_effort", "reasoning", "thinking", "think", "enable_thinking")


def read_request(body: JsonField) -> tuple[ChatRequest, ChatCompletionWriter]:
    body.refuse(_UNSUPPORTED)
    body.leave_out({"web_search_options": ()})
    legacy = bool(body["functions"].value) and not body["tools"].value
    tools = _legacy_tools(body) if legacy else _tools(body)
    request = options.chat_request(
        extensions.shared_fields(body)
        | tools.fields()
        | _logprobs(body)
        | options.template_fields(body, *body.present(*_SWITCHES).values())
        | {
            "messages": read_messages(body["messages"]),
            "max_tokens": extensions.max_tokens(body),
            "parallel_tool_calls": False if legacy else body["parallel_tool_calls"],
        }
    )
    if instruction := options.verbosity_instruction(body["verbosity"]):
        messages = [ChatMessage(role="system", content=instruction), *request.messages]
        request = request.model_copy(update={"messages": messages})
    hidden = isinstance(body["reasoning"].value, dict) and body["reasoning"]["exclude"].flag()
    return request, ChatCompletionWriter(
        tools,
        include_usage=body["stream_options"]["include_usage"].flag(),
        include_reasoning=body["include_reasoning"].flag(not hidden),
        legacy_calls=legacy,
    )


def _logprobs(body: JsonField) -> Json:
    if body["logprobs"].flag():
        return {"logprobs": True, "top_logprobs": body["top_logprobs"]}
    if body["top_logprobs"].value:
        raise body["top_logprobs"].invalid("needs `logprobs` to be true")
    return options.logprob_fields(body["n_probs"]) if body["n_probs"].value else {}


def _tools(body: JsonField) -> ToolSet:
    tools = ToolSet()
    if body["functions"].value:
        raise body["functions"].invalid("send either `functions` or `tools`")
    body.refuse({"function_call": ("none", "auto")}, "Without `functions`, use `tool_choice`.")
    for tool in body["tools"]:
        match tool["type"].text("function"):
            case "function":
                tools.add(tool["function"])
            case "custom":
                tools.add_custom(tool["custom"])
            case _:
                tools.leave_out(tool)
    tools.read_choice(body["tool_choice"])
    return tools


def _legacy_tools(body: JsonField) -> ToolSet:
    tools, choice = ToolSet(), body["function_call"]
    for function in body["functions"]:
        tools.add(function)
    if isinstance(choice.value, dict):
        tools.require(choice["name"])
    elif choice:
        tools.choice = choice.one_of("auto", "none")
    return tools
