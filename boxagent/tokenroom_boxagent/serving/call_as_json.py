"""Forces a tool call through `response_format`, which a grammar enforces from the first token."""

from typing import Any

from tokenroom_protocol.work.chat import ChatRequest, Function
from tokenroom_protocol.work.generation import ResponseFormat


def forcing(request: ChatRequest, names: list[str]) -> ChatRequest:
    """Return the request with the only answers `{"name": ..., "arguments": ...}` for these tools.

    The tools' schemas must be rewritten for the grammar already. They stay in the prompt.
    """
    wanted = set(names)
    tools = [tool for tool in request.tools or () if tool.function.name in wanted]
    schema: dict[str, Any] = {"anyOf": [_call_to(tool.function) for tool in tools]}
    parameters = [tool.function.parameters or {} for tool in tools]
    if defs := {name: part for own in parameters for name, part in own.get("$defs", {}).items()}:
        schema["$defs"] = defs
    form = ResponseFormat(type="json_schema", json_schema={"name": "call", "schema": schema})
    turns = request.messages
    if turns[-1].role == "assistant" and not turns[-1].tool_calls and len(turns) > 1:
        turns = turns[:-1]  # begun text is no start of such an answer
    fields = {"tools": tools, "tool_choice": None, "response_format": form, "messages": turns}
    return request.model_copy(update=fields)


def _call_to(function: Function) -> dict[str, Any]:
    arguments = {
        k: v for k, v in (function.parameters or {"properties": {}}).items() if k != "$defs"
    }
    return {
        "type": "object",
        "properties": {
            "name": {"const": function.name},
            "arguments": arguments | {"type": "object"},
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
