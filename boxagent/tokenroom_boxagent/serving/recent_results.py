"""A cache of costly results that is bounded by their size. Use each from one thread only."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_ENTRY_BYTES = 512  # what an entry takes beside its value


class RecentResults(Generic[T]):
    def __init__(self, most_bytes: int) -> None:
        self._free = most_bytes
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        """Keep a value, and forget those that were used least recently to make room for it."""
        if key in self._entries:
            return
        self._entries[key] = value, size + _ENTRY_BYTES
        self._free -= size + _ENTRY_BYTES
        while self._free < 0:
            self._free += self._entries.popitem(last=False)[1][1]
