"""Which cards have lately read how much of a prompt. Only hashes are kept, never text."""

from collections import OrderedDict

import orjson

from tokenroom_bridge.roster import Card
from tokenroom_protocol.frames import Payload

_BLOCK_CHARS = 2048
_MOST_MARKS = 16384
_CARDS_PER_MARK = 8
_KEPT_FOR_REQUESTS = 256  # on one card; an engine with a smaller cache shows in its `recall`

Marks = list[tuple[int, int]]
"""For some points in a prompt: a hash of all before, and its length. The last is the end."""


def marks_of(request: Payload) -> Marks:
    marks: Marks = []
    tools = orjson.dumps(request["tools"]) if "tools" in request else b""
    mark, length = hash(tools), len(tools)
    for turn in request.get("messages", ()):
        text = turn["content"]
        if not isinstance(text, str) or "tool_calls" in turn:
            parts = text if isinstance(text, list) else [{"text": text}]
            mark = hash((mark, *(part["image_url"]["url"] for part in parts if "text" not in part)))
            text = "".join(part.get("text", "") for part in parts) + str(turn.get("tool_calls"))
        for start in range(0, len(text) or 1, _BLOCK_CHARS):
            block = text[start : start + _BLOCK_CHARS]
            mark, length = hash((mark, turn["role"], block)), length + len(block) + 1
            # A short system prompt that everyone shares says nothing about a conversation.
            if turn["role"] != "system" or length >= _BLOCK_CHARS // 2:
                marks.append((mark, length))
    return marks


def _still_has(card: Card, read_at: int) -> bool:
    return read_at > max(card.started - _KEPT_FOR_REQUESTS, card.cache_lost_at)


class Prefixes:
    def __init__(self) -> None:
        self._readers: OrderedDict[int, dict[Card, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._readers)

    def shares(self, marks: Marks) -> dict[Card, float]:
        """The part of this prompt that each card should have cached."""
        shares: dict[Card, float] = {}
        for mark, length in reversed(marks):
            for card, at in self._readers.get(mark, {}).items():
                if card not in shares and _still_has(card, at):
                    shares[card] = length / marks[-1][1]
        return shares

    def note(self, card: Card, marks: Marks) -> None:
        """The end is what a follow-up shares. Ever fewer points before it serve other prompts."""
        for index, (mark, _) in enumerate(marks):
            if index >= len(marks) - 3 or not index & (index - 1):
                readers = self._readers.pop(mark, {})
                readers.pop(card, None)
                readers[card] = card.started
                if len(readers) > _CARDS_PER_MARK:
                    del readers[next(iter(readers))]
                self._readers[mark] = readers
        while len(self) > _MOST_MARKS or self._oldest_is_stale():
            self._readers.popitem(last=False)

    def _oldest_is_stale(self) -> bool:
        readers = next(iter(self._readers.values()), None)
        return readers is not None and not any(map(_still_has, readers, readers.values()))
