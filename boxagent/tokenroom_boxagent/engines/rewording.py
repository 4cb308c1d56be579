"""Rewords `response_format` and `tool_choice` for engines that take only some of OpenAI's forms."""

from collections.abc import Callable
from typing import Any

from tokenroom_boxagent.output.json_path import at, items, text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import shorten

Body = dict[str, Any]
Rewording = Callable[[Body], Body]
"""Returns a chat request's body as the engine needs it, or raises BadRequestError."""


def named_tool_as_required(body: Body) -> Body:
    """Offer only the tool that `tool_choice` names, and require a call."""
    if not (name := text(body, "tool_choice", "function", "name")):
        return body
    tools = [tool for tool in items(body, "tools") if text(tool, "function", "name") == name]
    if not tools:
        raise unknown_tool(name)
    return body | {"tools": tools, "tool_choice": "required"}


def unknown_tool(name: str) -> BadRequestError:
    return BadRequestError(
        f"`tool_choice` names {shorten(name, 80)!r}, which is not among the `tools`. Add it.",
        {"param": "tool_choice"},
    )


def json_mode_as_llama_schema(body: Body) -> Body:
    """Give JSON mode a schema, because llama-server would answer in prose without one."""
    if body.get("tool_choice", "auto") == "auto" and _may_call_tools(body) and _has_schema(body):
        # The schema rules out calls anyway, and Mistral's templates fail on the pair.
        return body | {"tool_choice": "none"}
    if not _wants_any_json(body) or _may_call_tools(body):  # a schema would rule out a call
        return body
    return body | {"response_format": {"type": "json_object", "schema": {"type": "object"}}}


def json_mode_as_json_schema(body: Body) -> Body:
    """Leave only the one `response_format` that every LM Studio takes: `json_schema`."""
    if _has_schema(body):
        return body
    if not _wants_any_json(body) or _may_call_tools(body):  # a schema would rule out a call
        return without(body, "response_format")
    any_object = {"name": "answer", "schema": {"type": "object"}}
    return body | {"response_format": {"type": "json_schema", "json_schema": any_object}}


def refuse_constraints_on_mlx(body: Body) -> Body:
    """Refuse what MLX's server would ignore: it reads neither of the two fields."""
    if text(body, "response_format", "type") not in ("", "text"):
        raise BadRequestError(
            "MLX cannot enforce a `response_format`. Leave it out and ask for JSON in the prompt, "
            "or serve this model with another engine.",
            {"param": "response_format"},
        )
    choice = body.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise BadRequestError(
            "MLX cannot be made to call a tool. Set `tool_choice` to 'auto', "
            "or serve this model with another engine.",
            {"param": "tool_choice"},
        )
    return without(body, "tools", "tool_choice") if choice == "none" else body


def _wants_any_json(body: Body) -> bool:
    form = body.get("response_format")
    return text(form, "type") not in ("", "text") and not at(form, "json_schema", "schema")


def _has_schema(body: Body) -> bool:
    return bool(at(body, "response_format", "json_schema", "schema"))


def _may_call_tools(body: Body) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") != "none"


def without(body: Body, *fields: str) -> Body:
    return {name: value for name, value in body.items() if name not in fields}
