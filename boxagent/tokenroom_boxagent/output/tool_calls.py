"""Puts tool calls together from an engine's pieces, and repairs what has only one meaning."""

import json
import secrets
import string
from collections.abc import Container
from dataclasses import dataclass, field

import orjson

from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_protocol.errors import ModelError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS
from tokenroom_protocol.work.chat import FunctionCall, ToolCall

ID_CHARS = 9  # the one form that every chat template takes


@dataclass
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return _as_object("".join(self.arguments)) is not None


class ToolCallAssembler:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, index: int | None, call_id: str, name: str, arguments: str) -> None:
        """Add a whole tool call or a piece of one. Engines reuse and omit indexes and ids."""
        call = next((c for c in reversed(self._calls) if index is None or c.index == index), None)
        if call is None or _starts_another(call, call_id, name, arguments):
            call = _Call(index, call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        call.name = call.name or name
        if arguments:
            call.arguments.append(arguments)

    def finish(
        self, in_text: list[tuple[str, str]], expected: ExpectedOutput, *, cut_off: bool
    ) -> list[ToolCall]:
        """Return the checked calls. Those `in_text` count only if the engine sent none itself."""
        found = self._calls or [_Call(None, "", name, [arguments]) for name, arguments in in_text]
        calls: dict[str, ToolCall] = {}
        for call in found[:1] if expected.one_call else found:
            if cut_off and not call.complete:
                continue  # half a call is no call; the finish reason tells why
            arguments = checked_arguments("".join(call.arguments))
            if arguments is None or not 0 < len(call.name) <= NAME_CHARS:
                raise ModelError(
                    f"The model called the tool {shorten(call.name, 80)!r} "
                    "without a usable name or with arguments that are not a JSON object."
                )
            call_id = call.id if call.id and call.id not in calls else _new_id()
            function = FunctionCall(name=_tool_name(call.name, expected.tools), arguments=arguments)
            calls[call_id] = ToolCall(id=call_id, function=function)
        return list(calls.values())


def checked_arguments(written: str) -> str | None:
    """Return a call's arguments as the text of a JSON object, or None if they are broken."""
    written = written.strip()
    return "{}" if written in ("", "null", '""') else _as_object(written)


def _starts_another(call: _Call, call_id: str, name: str, arguments: str) -> bool:
    if not name or not call.name:
        return False
    if name != call.name or (call_id and call.id and call_id != call.id):
        return True
    # Some engines repeat the name on every piece, so it starts a call only after a whole one.
    return call.complete and (not call_id or arguments.lstrip().startswith("{"))


def _as_object(text: str) -> str | None:
    """Return the text of a JSON object, or None. Mend double encoding and raw line breaks."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            value = json.loads(text, strict=False)
            text = orjson.dumps(value).decode()
        except (ValueError, TypeError, RecursionError):
            return None
    if isinstance(value, str):
        return _as_object(value)
    return text if isinstance(value, dict) else None


def _tool_name(name: str, tools: Container[str]) -> str:
    """Strip the prefix or markers that some models add to an offered tool's name."""
    bare = name.partition("<|")[0].strip().removeprefix("functions.")
    return bare if name not in tools and bare in tools else name


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_CHARS))
