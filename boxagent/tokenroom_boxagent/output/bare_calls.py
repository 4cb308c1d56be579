"""Recognises an answer that is nothing but tool calls in plain JSON, without any tag."""

import json
import re
from typing import Any

from tokenroom_boxagent.output.text_calls import Tools, dump

_FENCES = tuple(f"```{language}" for language in ("json", "tool_call", "tool_calls", "tool_code"))
# What may stand before the first JSON value and after each, apart from white space.
_BEFORE = (*_FENCES, "[TOOL_CALLS]")
_AFTER = (",", ";", *(f"```{fence}" for fence in _FENCES))
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_WRAPPERS = ("function", "function_call", "tool_call", "tool_calls")
_KEYS = ("name", "type", "id", *_ARGUMENTS, *_WRAPPERS)
_VALUE_START = re.compile(r"\{|\[(?!TOOL_CALLS)")


class BareCalls:
    """Holds back the start of an answer for as long as all of it may be calls."""

    def __init__(self, tools: Tools) -> None:
        self.is_holding = True
        self._tools = tools
        self._held: list[str] = []
        self._outside, self._allowed_outside = "", _BEFORE
        self._open: list[str] = []  # the brackets that are open
        self._arguments_depth = 0  # how many of them were open when the arguments began
        self._key, self._expects_key = "", False
        self._string: str | None = None
        self._is_escaped = False

    def feed(self, text: str) -> str:
        """Take more of the answer, and return what has turned out to be text."""
        self._held.append(text)
        return "" if all(map(self._may_follow, text)) else self.release()

    def release(self) -> str:
        held, self._held, self.is_holding = "".join(self._held), [], False
        return held

    def calls(self) -> list[tuple[str, str]]:
        """Return each call's name and arguments, if the whole answer so far is calls."""
        held, decoder = "".join(self._held), json.JSONDecoder(strict=False)
        values, position = [], 0
        try:
            while start := _VALUE_START.search(held, position):
                value, position = decoder.raw_decode(held, start.start())
                values.append(value)
            return self._calls_in(values) if self._outside in ("", "```", ";") else []
        except (ValueError, RecursionError):
            return []

    def _calls_in(self, value: Any) -> list[tuple[str, str]]:
        if isinstance(value, list):
            return [call for item in value for call in self._calls_in(item)]
        if isinstance(value, dict):
            if wrapper := next((key for key in _WRAPPERS if key in value), None):
                return self._calls_in(value[wrapper])
            name = value.get("name")
            arguments = next((value[key] for key in _ARGUMENTS if key in value), None)
            if isinstance(arguments, str):
                arguments = json.loads(arguments or "{}", strict=False)
            if isinstance(name, str) and name in self._tools and isinstance(arguments, dict):
                return [(name, dump(arguments))]
        raise ValueError("not a call")

    def _may_follow(self, char: str) -> bool:
        if self._string is not None:
            return self._may_follow_in_string(char, self._string)
        if char.isspace():
            return True
        if self._open == ["["] and char == "T" and not self._key:  # Mistral's tag, not a list
            self._open, self._outside = [], "["
        if self._open:
            return self._may_follow_in_value(char)
        if char in "{[" and self._outside in ("", "```", *self._allowed_outside):
            self._outside = ""
            return self._may_follow_in_value(char)
        self._outside += char
        return any(text.startswith(self._outside) for text in self._allowed_outside)

    def _may_follow_in_value(self, char: str) -> bool:
        in_list = self._open[-1:] == ["["]
        if char in "{[":
            self._open.append(char)
        elif char in "}]":
            self._open.pop()
            self._allowed_outside = _AFTER
        elif char == '"':
            self._string = ""
        if self._arguments_depth:
            is_inside = len(self._open) + (char != ",") > self._arguments_depth
            if is_inside:
                return True
            self._arguments_depth = 0
        if char == ":" and self._key in _ARGUMENTS:
            self._arguments_depth = len(self._open)
        if char != '"':
            self._expects_key = char in "{,"
        return not in_list or char in "{,]"

    def _may_follow_in_string(self, char: str, string: str) -> bool:
        ends = char == '"' and not self._is_escaped
        self._is_escaped = char == "\\" and not self._is_escaped
        if self._arguments_depth or not (self._expects_key or self._key == "name"):
            self._string = None if ends else ""
            return True
        allowed = _KEYS if self._expects_key else self._tools
        if not ends:
            self._string = begun = string + char
            return any(word.startswith(begun) for word in allowed)
        self._string = None
        self._key = string if self._expects_key else self._key
        return string in allowed
