"""The tools of one request. Engines know only functions, so every other kind becomes one."""

from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from tokenroom_gateway.dialects.encoding import arguments_of
from tokenroom_gateway.json_fields import Json, JsonField, assemble
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work.chat import Function, FunctionCall, Tool, ToolCall

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_NO_NAMESPACE = ("", "functions")


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    takes_text: bool = False


class ToolSet:
    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}
        self._origins: dict[str, ClientTool] = {}
        self._choice: str | Json | None = None

    def __len__(self) -> int:
        return len(self._functions)

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def add(self, spec: JsonField, namespace: str = "", **replaced: object) -> None:
        """`replaced` gives the fields of a function that `spec` has under other names."""
        fields = spec.pick("description", "parameters", "strict") | replaced
        name = flat_name(spec["name"], namespace)
        self._functions[name] = assemble(
            Function, fields | {"name": JsonField(name, spec["name"].path)}
        )
        self._origins[name] = ClientTool(
            spec["name"].text(), namespace, fields["parameters"] is _FREE_TEXT
        )

    def add_custom(self, spec: JsonField, namespace: str = "", preface: str = "") -> None:
        """OpenAI's tool that takes free text. Its grammar is shown to the model, not enforced."""
        notes = [preface, spec["description"].text("")]
        if spec["format"]["type"].one_of("text", "grammar", default="text") == "grammar":
            grammar = spec["format"]["grammar"] or spec["format"]
            syntax, definition = grammar["syntax"].text(), grammar["definition"].text()
            notes.append(f"`input` must match this {syntax} grammar:\n{definition}")
        self.add(spec, namespace, description=paragraphs(notes), parameters=_FREE_TEXT)

    def remove(self, name: str) -> None:
        self._functions.pop(name, None)

    def choose(self, mode: str | None) -> None:
        self._choice = mode

    def require(self, name: JsonField, namespace: str = "") -> None:
        self._choice = {"type": "function", "function": {"name": self._known(name, namespace)}}

    def allow_only(self, names: Iterable[tuple[JsonField, str]], mode: JsonField) -> None:
        allowed = {self._known(name, namespace) for name, namespace in names}
        self._functions = {n: f for n, f in self._functions.items() if n in allowed}
        self._choice = mode.one_of("auto", "required", default="auto")

    def fields(self) -> Json:
        tools = [Tool(function=function) for function in self._functions.values()]
        return {"tools": tools or None, "tool_choice": self._choice}

    def called_tool(self, call: ToolCall) -> ClientTool:
        return self._origins.get(call.function.name) or ClientTool(call.function.name)

    def _known(self, name: JsonField, namespace: str) -> str:
        flat = flat_name(name, namespace)
        if self._functions and flat not in self._functions:
            raise name.invalid(f"{shorten(flat, 80)!r} is not among the tools")
        return flat


def flat_name(name: JsonField, namespace: str) -> str:
    return name.name() if namespace in _NO_NAMESPACE else f"{namespace}__{name.name()}"


def paragraphs(texts: Iterable[str]) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def earlier_call(
    call_id: str, name: JsonField, arguments: JsonField, namespace: str = ""
) -> ToolCall:
    fields = {"name": JsonField(flat_name(name, namespace), name.path), "arguments": arguments}
    return ToolCall(id=call_id, function=assemble(FunctionCall, fields))


def text_as_arguments(text: JsonField) -> JsonField:
    return JsonField(orjson.dumps({"input": text.text("")}).decode(), text.path)


def text_of(call: ToolCall) -> str:
    """What the model passes to a tool that takes free text."""
    text = arguments_of(call).get("input")
    return text if isinstance(text, str) else call.function.arguments


def numbered_call_id(number: int) -> str:
    """For histories without ids: the same on every turn, in the form that all templates take."""
    return f"c{number:08d}"
