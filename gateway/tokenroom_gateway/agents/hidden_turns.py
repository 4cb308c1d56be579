"""Remembers an agent's own tool calls while a client runs one of the client's tools.

The client sends the conversation again without them, and the model would then repeat them.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import orjson

from tokenroom_protocol.work.chat import ChatMessage, ToolCall


class HiddenTurns:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._turns: OrderedDict[bytes, tuple[list[ChatMessage], int]] = OrderedDict()

    def remember(
        self,
        asker: str,
        asked: Sequence[ChatMessage],
        calls: list[ToolCall],
        turns: list[ChatMessage],
    ) -> None:
        """Keep the turns between the client's messages and the calls that go back to it."""
        history = _History(asker)
        history.add(asked)
        size = sum(len(orjson.dumps(turn.to_payload())) for turn in turns) + 256
        for key in history.keys(calls):
            self._bytes += size - self._turns.pop(key, ([], 0))[1]
            self._turns[key] = turns, size
        while self._bytes > self._most_bytes:
            self._bytes -= self._turns.popitem(last=False)[1][1]

    def restore(self, asker: str, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Return the client's messages with the remembered turns in their places."""
        restored, history = list[ChatMessage](), _History(asker)
        for message in messages:
            keys = history.keys(message.tool_calls) if message.tool_calls else ()
            if key := next((key for key in keys if key in self._turns), None):
                self._turns.move_to_end(key)
                restored += self._turns[key][0]
            restored.append(message)
            history.add([message])
        return restored


class _History:
    """Identifies a place in a conversation by what the user and the client's tools have said."""

    def __init__(self, asker: str) -> None:
        self._said = hashlib.sha256(asker.encode())
        self._system = hashlib.sha256()

    def add(self, messages: Iterable[ChatMessage]) -> None:
        for message in messages:
            if message.role != "assistant":  # clients trim and reformat answers
                hashed = self._system if message.role == "system" else self._said
                hashed.update(orjson.dumps(message.texts))

    def keys(self, calls: list[ToolCall]) -> list[bytes]:
        """Return keys from exact to loose.

        Ollama's clients drop the calls' ids, and some clients put the time into the system prompt.
        """
        called = [(call.function.name, _normalized(call.function.arguments)) for call in calls]
        common = self._said.digest() + orjson.dumps(called)
        details = (orjson.dumps([call.id for call in calls]), self._system.digest(), b"")
        return [hashlib.sha256(common + detail).digest() for detail in details]


def _normalized(arguments: str) -> str:
    """Return arguments in one spelling, since clients parse them and write them anew."""
    try:
        return orjson.dumps(orjson.loads(arguments), option=orjson.OPT_SORT_KEYS).decode()
    except (ValueError, TypeError):
        return arguments
