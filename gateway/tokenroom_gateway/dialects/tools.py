"""Collects a request's tools. Engines know only functions, so every other kind becomes one."""

from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from tokenroom_gateway.dialects.encoding import arguments_of
from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS
from tokenroom_protocol.work.chat import Function, FunctionCall, Tool, ToolCall

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OWN_TYPES = ("function", "custom")
_NO_NAMESPACE = ("", "functions")


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    takes_text: bool = False


class ToolSet:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._client_tools: dict[str, ClientTool] = {}
        self.choice: str | Json | None = None
        self.hosted: list[JsonField] = []
        """The tools that only their vendor knows, such as its web search."""

    def add(self, spec: JsonField, namespace: str = "", **replaced: object) -> None:
        """Add a function. `replaced` gives the fields that `spec` has under other names."""
        fields = spec.pick("description", "parameters", "strict") | replaced
        name = flat_name(spec["name"], namespace)
        self.functions[name] = validate(
            Function, fields | {"name": JsonField(name, spec["name"].path)}
        )
        self._client_tools[name] = ClientTool(
            spec["name"].text(), namespace, fields["parameters"] is _FREE_TEXT
        )

    def add_custom(self, spec: JsonField, namespace: str = "", preface: str = "") -> None:
        """Add OpenAI's tool that takes free text. Its grammar is shown, but not enforced."""
        notes = [preface, spec["description"].text("")]
        if spec["format"]["type"].one_of("text", "grammar", default="text") == "grammar":
            grammar = spec["format"]["grammar"] or spec["format"]
            syntax, definition = grammar["syntax"].text(), grammar["definition"].text()
            notes.append(f"`input` must match this {syntax} grammar:\n{definition}")
        self.add(spec, namespace, description=paragraphs(notes), parameters=_FREE_TEXT)

    def leave_out(self, tool: JsonField) -> None:
        """Go without a hosted tool. Agents offer them beside their own on every request."""
        tool.left_out.add(tool["type"].text())
        self.hosted.append(tool)

    def read_choice(self, choice: JsonField) -> None:
        """Apply OpenAI's `tool_choice`."""
        match choice.value:
            case None | "auto" | "none" | "required":
                self.choice = choice.value
            case {"type": "allowed_tools"}:
                allowed = choice["allowed_tools"] or choice
                own = [t for t in allowed["tools"] if t["type"].text("function") in _OWN_TYPES]
                names = {self._known_name(*self._name_in(tool)) for tool in own}
                self.functions = {n: f for n, f in self.functions.items() if n in names}
                self.choice = allowed["mode"].one_of("auto", "required", default="auto")
            case {"type": str(kind)} if kind not in _OWN_TYPES and "function" not in choice.value:
                raise choice.unsupported_type("tools")
            case dict():
                self.require(*self._name_in(choice))
            case _:
                raise choice.invalid("should be 'auto', 'none', 'required' or a tool with a name")

    def require(self, name: JsonField, namespace: str = "") -> None:
        self.choice = {"type": "function", "function": {"name": self._known_name(name, namespace)}}

    def fields(self) -> Json:
        """Return the tools and the choice as fields of a ChatRequest."""
        if self.hosted and not self.functions and self.choice != "none":
            # The request is for that tool, and the model would make up its result.
            raise self.hosted[0].unsupported_type("tools")
        tools = [Tool(function=function) for function in self.functions.values()]
        return {"tools": tools or None, "tool_choice": self.choice}

    def called_tool(self, call: ToolCall) -> ClientTool:
        return self._client_tools.get(call.function.name) or ClientTool(call.function.name)

    def _name_in(self, reference: JsonField) -> tuple[JsonField, str]:
        """Return the name and the namespace of a tool that `tool_choice` refers to."""
        return (reference["custom"] or reference["function"])["name"], ""

    def _known_name(self, name: JsonField, namespace: str) -> str:
        flat = flat_name(name, namespace)
        if self.functions and flat not in self.functions:
            raise name.invalid(f"{shorten(flat, 80)!r} is not among the tools")
        return flat


def flat_name(name: JsonField, namespace: str) -> str:
    return name.name() if namespace in _NO_NAMESPACE else f"{namespace}__{name.name()}"


def paragraphs(texts: Iterable[str]) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def earlier_call(
    call_id: str, name: JsonField, arguments: JsonField, namespace: str = ""
) -> ToolCall:
    """Return a tool call from the conversation's history, however badly a model wrote it."""
    if not name.value:
        name = name.with_value("unknown")
    if not isinstance(arguments.value, str | dict | None):
        arguments = arguments.with_value(orjson.dumps(arguments.value).decode())
    flat = flat_name(name.with_value(name.text()[:NAME_CHARS]), namespace)[:NAME_CHARS]
    fields = {"name": JsonField(flat, name.path), "arguments": arguments}
    return ToolCall(id=call_id, function=validate(FunctionCall, fields))


def text_as_arguments(text: JsonField) -> JsonField:
    return JsonField(orjson.dumps({"input": text.text("")}).decode(), text.path)


def text_of(call: ToolCall) -> str:
    """Return what the model passes to a tool that takes free text."""
    text = arguments_of(call).get("input")
    return text if isinstance(text, str) else call.function.arguments


def numbered_call_id(number: int) -> str:
    """Return an id for a call without one, the same on every turn and valid in all templates."""
    return f"c{number:08d}"
