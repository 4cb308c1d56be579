"""Reads the tools of a Messages request, which its history can add to and remove from."""

import orjson

from tokenroom_gateway.dialects.tools import ToolSet, paragraphs
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_protocol.work.chat import Function

_MODES = {"auto": "auto", "any": "required", "none": "none"}


class MessageTools(ToolSet):
    def __init__(self, tools: JsonField) -> None:
        super().__init__()
        self._declared: dict[str, JsonField] = {}
        self._removed: dict[str, Function] = {}
        """Kept, since a history may add and remove one large tool any number of times."""
        # Without Anthropic's own search, nothing would ever load a deferred tool.
        loads_all = any(tool["type"].text("").startswith("tool_search_tool") for tool in tools)
        for tool in tools:
            self._declare(tool, load=loads_all or not tool["defer_loading"].flag())

    def load(self, name: JsonField) -> None:
        """Put a declared tool into the prompt. A deferred one waits until something names it."""
        if removed := self._removed.pop(name.text(), None):
            self.functions[removed.name] = removed
        elif name.text() not in self.functions and (tool := self._declared.get(name.text())):
            examples = tool["input_examples"].value
            notes = [
                tool["description"].text(""),
                f"Example inputs: {orjson.dumps(examples).decode()}" if examples else "",
            ]
            self.add(tool, description=paragraphs(notes), parameters=tool["input_schema"])

    def change(self, block: JsonField) -> None:
        """Apply a `tool_addition` or `tool_removal` block."""
        tool = block["tool"]
        if tool["type"].one_of("tool_reference", "tool_definition") == "tool_definition":
            self._declare(tool["definition"], load=True)
        elif block["type"].value == "tool_addition":
            self.load(tool["name"])
        elif function := self.functions.pop(tool["name"].text(), None):
            self._removed[function.name] = function

    def fields_for(self, choice: JsonField) -> Json:
        if choice and choice["type"].one_of(*_MODES, "tool") == "tool":
            for tool in self.hosted:
                if tool["name"].value == choice["name"].value:
                    raise tool.unsupported_type("tools")
            self.load(choice["name"])
            self.require(choice["name"])
        elif choice:
            self.choice = _MODES[choice["type"].text()]
        single = choice["disable_parallel_tool_use"].flag()
        return self.fields() | {"parallel_tool_calls": False if single else None}

    def _declare(self, tool: JsonField, load: bool) -> None:
        if tool["type"].text("custom") != "custom":
            self.leave_out(tool)
            return
        self._declared[tool["name"].name()] = tool
        for earlier in (self.functions, self._removed):  # a later definition wins
            earlier.pop(tool["name"].text(), None)
        if load:
            self.load(tool["name"])
