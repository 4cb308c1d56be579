"""The tools that a Responses request offers."""

from tokenroom_gateway.dialects.tools import ToolSet, paragraphs
from tokenroom_gateway.json_fields import Json, JsonField


class Offer:
    def __init__(self) -> None:
        self.tools = ToolSet()
        self.served: list[Json] = []
        self.left_out: list[JsonField] = []
        """Web search, which Codex offers on every request beside its own tools."""

    def add(self, tools: JsonField) -> None:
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

    def choose(self, choice: JsonField) -> None:
        if self.left_out and not self.tools and choice.value != "none":
            raise self.left_out[0].unservable("tools")  # a search is all that was asked for
        match choice.value:
            case None | "auto" | "none" | "required":
                self.tools.choose(choice.value)
            case {"type": "allowed_tools"}:
                self.tools.allow_only(map(_named, choice["tools"]), choice["mode"])
            case dict():
                self.tools.require(*_named(choice))
            case _:
                raise choice.invalid("should be 'auto', 'none', 'required' or a tool with a name")

    def _add_one(self, tool: JsonField, namespace: str, preface: str) -> None:
        match tool["type"].text("function"):
            case "function":
                spec = tool["function"] or tool
                description = paragraphs([preface, spec["description"].text("")])
                self.tools.add(spec, namespace, description=description)
            case "custom":
                self.tools.add_custom(tool, namespace, preface)
            case _:
                raise tool.unservable("tools")


def _named(tool: JsonField) -> tuple[JsonField, str]:
    if tool["type"].text("function") not in ("function", "custom"):
        raise tool.unservable("tools")
    return (tool["function"] or tool)["name"], tool["namespace"].text("")
