"""Reads the tools of a Responses request."""

from tokenroom_gateway.dialects.tools import ToolSet, paragraphs
from tokenroom_gateway.json_fields import Json, JsonField


class ResponseTools(ToolSet):
    def __init__(self) -> None:
        super().__init__()
        self.served: list[Json] = []
        """The tools as the client sent them, which the response repeats."""
        self.left_out: list[JsonField] = []
        """The web searches, which Codex offers on every request beside its own tools."""

    def add_all(self, tools: JsonField) -> None:
        for tool in tools:
            kind = tool["type"].text("function")
            if kind.startswith("web_search"):
                self.left_out.append(tool)
                continue
            if kind == "namespace":
                preface = tool["description"].text("")
                for member in tool["tools"]:
                    self._add_one(member, tool["name"].name(), preface)
                    preface = ""  # once is enough, and it can be long
            else:
                self._add_one(tool, "", "")
            self.served.append(tool.mapping())

    def read_choice(self, choice: JsonField) -> None:
        if self.left_out and not self.functions and choice.value != "none":
            raise self.left_out[0].unsupported_type("tools")  # a search is all that was asked for
        super().read_choice(choice)

    def _add_one(self, tool: JsonField, namespace: str, preface: str) -> None:
        match tool["type"].text("function"):
            case "function":
                spec = tool["function"] or tool
                description = paragraphs([preface, spec["description"].text("")])
                self.add(spec, namespace, description=description)
            case "custom":
                self.add_custom(tool, namespace, preface)
            case _:
                raise tool.unsupported_type("tools")

    def _name_in(self, reference: JsonField) -> tuple[JsonField, str]:
        if reference["type"].text("function") not in ("function", "custom"):
            raise reference.unsupported_type("tools")
        return (reference["function"] or reference)["name"], reference["namespace"].text("")
