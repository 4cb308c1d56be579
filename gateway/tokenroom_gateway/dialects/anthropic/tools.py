"""The tools that a Messages request offers, as its history has added and removed them."""

import orjson

from tokenroom_gateway.dialects.tools import ToolSet, paragraphs
from tokenroom_gateway.json_fields import Json, JsonField

_MODES = {"auto": "auto", "any": "required", "none": "none"}


class Offer:
    def __init__(self, tools: JsonField) -> None:
        self._tools = ToolSet()
        self._declared: dict[str, JsonField] = {}
        for tool in tools:
            self._declare(tool, load=not tool["defer_loading"].flag())

    def load(self, name: JsonField) -> None:
        """A deferred tool stays out of the prompt until something refers to it."""
        if name.text() not in self._tools and (tool := self._declared.get(name.text())):
            examples = tool["input_examples"].value
            notes = [
                tool["description"].text(""),
                f"Example inputs: {orjson.dumps(examples).decode()}" if examples else "",
            ]
            self._tools.add(tool, description=paragraphs(notes), parameters=tool["input_schema"])

    def change(self, block: JsonField) -> None:
        tool = block["tool"]
        if tool["type"].one_of("tool_reference", "tool_definition") == "tool_definition":
            self._declare(tool["definition"], load=True)
        elif block["type"].value == "tool_addition":
            self.load(tool["name"])
        else:
            self._tools.remove(tool["name"].text())

    def fields(self, choice: JsonField) -> Json:
        if choice and choice["type"].one_of(*_MODES, "tool") == "tool":
            self.load(choice["name"])
            self._tools.require(choice["name"])
        elif choice:
            self._tools.choose(_MODES[choice["type"].text()])
        single = choice["disable_parallel_tool_use"].flag()
        return self._tools.fields() | {"parallel_tool_calls": False if single else None}

    def _declare(self, tool: JsonField, load: bool) -> None:
        if tool["type"].text("custom") != "custom":
            raise tool.unservable("tools")
        self._declared[tool["name"].name()] = tool
        self._tools.remove(tool["name"].text())  # a later definition replaces an earlier one
        if load:
            self.load(tool["name"])
