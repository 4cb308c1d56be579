"""Gives short numbers to what both ends of a connection remember."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from tokenroom_common.line.wire import EncodingError

T = TypeVar("T")


class SenderSlots(Generic[T]):
    """Knows what the receiver has in each slot. When all are taken, the oldest is reused."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._taken: dict[Hashable, tuple[int, T]] = {}
        self._free: list[int] = []

    def replace(self, key: Hashable, value: T) -> tuple[int, T | None]:
        """Store a value. Return its slot, and the value that the key had there before."""
        if entry := self._taken.get(key):
            self._taken[key] = (entry[0], value)
            return entry
        if not self._free and len(self._taken) == self._count:
            self.release(next(iter(self._taken)))
        slot = self._free.pop() if self._free else len(self._taken)
        self._taken[key] = (slot, value)
        return slot, None

    def release(self, key: Hashable) -> None:
        if entry := self._taken.pop(key, None):
            self._free.append(entry[0])


class ReceiverSlots(Generic[T]):
    def __init__(self, count: int) -> None:
        self._count = count
        self._values: dict[int, T] = {}

    def __getitem__(self, slot: int) -> T:
        if slot not in self._values:
            raise EncodingError("a message names an empty slot")
        return self._values[slot]

    def __setitem__(self, slot: int, value: T) -> None:
        if not 0 <= slot < self._count:
            raise EncodingError("a message names a slot that does not exist")
        self._values[slot] = value
