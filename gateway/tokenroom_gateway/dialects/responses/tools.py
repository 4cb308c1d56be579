"""Reads the tools of a Responses request."""

from tokenroom_gateway.dialects.tools import ToolSet, paragraphs
from tokenroom_gateway.json_fields import Json, JsonField


class ResponseTools(ToolSet):
    def __init__(self) -> None:
        super().__init__()
        self.served: list[Json] = []
        """The tools that the model gets, as the response repeats them."""

    def add_all(self, tools: JsonField) -> None:
        for tool in tools:
            if tool["type"].text("function") != "namespace":
                self.served += self._add_one(tool, "", "")
                continue
            preface, members = tool["description"].text(""), list[Json]()
            for member in tool["tools"]:
                # The preface once is enough, and it can be long.
                members += self._add_one(member, tool["name"].name(), "" if members else preface)
            if members:
                self.served.append(tool.mapping() | {"description": preface, "tools": members})

    def _add_one(self, tool: JsonField, namespace: str, preface: str) -> list[Json]:
        """Add a tool, and return it with all that OpenAI's schema requires, unless it is hosted."""
        match tool["type"].text("function"):
            case "function":
                spec = tool["function"] or tool
                description = paragraphs([preface, spec["description"].text("")])
                self.add(spec, namespace, description=description)
                required = {"strict": spec["strict"].flag(), "parameters": spec["parameters"].value}
                return [spec.mapping() | required | {"type": "function"}]
            case "custom":
                self.add_custom(tool, namespace, preface)
                return [{name: v for name, v in tool.mapping().items() if v is not None}]
        self.leave_out(tool)
        return []

    def _name_in(self, reference: JsonField) -> tuple[JsonField, str]:
        return (reference["function"] or reference)["name"], reference["namespace"].text("")
