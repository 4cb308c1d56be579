"""Reads a chat completion request into a ChatRequest, which has nearly the same shape."""

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.openai import extensions
from tokenroom_gateway.dialects.openai.writer import ChatCompletionWriter
from tokenroom_gateway.dialects.tools import (
    ToolSet,
    earlier_call,
    numbered_call_id,
    text_as_arguments,
)
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest

_UNSUPPORTED: Unsupported = {
    "modalities": (["text"],),
    "audio": (),
    "echo": extensions.EMPTY,
    "web_search_options": (),
    "moderation": (),
}
_SWITCHES = ("reasoning_effort", "reasoning", "thinking", "think", "enable_thinking")
_TEMPLATE_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")


def read_request(body: JsonField) -> tuple[ChatRequest, ChatCompletionWriter]:
    body.refuse(_UNSUPPORTED)
    legacy = bool(body["functions"].value) and not body["tools"].value
    tools = _legacy_tools(body) if legacy else _tools(body)
    request = options.chat_request(
        extensions.shared_fields(body)
        | tools.fields()
        | _logprobs(body)
        | {
            "messages": _messages(body["messages"]),
            "max_tokens": extensions.max_tokens(body),
            "parallel_tool_calls": False if legacy else body["parallel_tool_calls"],
            "reasoning_effort": _effort(body),
            "chat_template_kwargs": _template_variables(body["chat_template_kwargs"]),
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


def _template_variables(field: JsonField) -> JsonField | None:
    """Return the template's variables, but for those that `_effort` reads."""
    if not field:
        return None
    kept = {k: v for k, v in field.mapping().items() if k not in _TEMPLATE_SWITCHES}
    return JsonField({name: value for name, value in kept.items() if value is not None}, field.path)


def _effort(body: JsonField) -> str | None:
    """Return the reasoning effort: an "off" in any spelling wins, then a level, then an "on"."""
    template = body["chat_template_kwargs"]
    switches = [body[name] for name in _SWITCHES] + [template[name] for name in _TEMPLATE_SWITCHES]
    switches.sort(key=lambda switch: isinstance(switch.value, int))
    efforts = [effort for switch in switches if (effort := _effort_in(switch))]
    return options.THINKING_OFF if options.THINKING_OFF in efforts else next(iter(efforts), None)


def _effort_in(switch: JsonField) -> str | None:
    if not isinstance(switch.value, dict):
        return options.effort_of(switch)
    if switch["type"].value == "disabled" or not switch["enabled"].flag(True):
        return options.THINKING_OFF
    if switch["effort"]:
        return options.effort_of(switch["effort"])
    if budget := switch["max_tokens"] or switch["budget_tokens"]:
        return options.effort_for_budget(budget)
    return options.THINKING_ON if switch["type"] or switch["enabled"] else None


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
                raise tool.unsupported_type("tools")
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


def _messages(field: JsonField) -> JsonField:
    """Return the messages in our form, each at its own index so that errors name the right one."""
    messages, legacy_id = [], None
    for number, message in enumerate(field):
        fields = message.mapping()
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


def _assistant_fields(message: JsonField) -> Json:
    message.refuse({"audio": extensions.EMPTY})
    fields: Json = {}
    if not message["reasoning_content"] and isinstance(message["reasoning"].value, str):
        fields["reasoning_content"] = message["reasoning"].value
    if not message["content"].value and message["refusal"].value:
        fields["content"] = message["refusal"].text()
    if message["tool_calls"]:
        fields["tool_calls"] = [_as_function_call(call) for call in message["tool_calls"]]
    return fields


def _as_function_call(call: JsonField) -> object:
    if call["type"].value != "custom":
        return call.value
    arguments = text_as_arguments(call["custom"]["input"])
    return earlier_call(call["id"].text(""), call["custom"]["name"], arguments)
