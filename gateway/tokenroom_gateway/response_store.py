"""Keeps the Responses API's responses and items in memory, for each API key apart."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenroom_protocol.limits import Limits

Owner = str | None
"""An API key's hash, or None for those who use no named key."""

# What Python needs beside the text, so that tiny items count too.
_OBJECT_BYTES = 300
_POINTER_BYTES = 8


@dataclass(frozen=True, slots=True)
class Item:
    id: str
    json: bytes

    @property
    def size(self) -> int:
        return len(self.id) + len(self.json) + _OBJECT_BYTES


@dataclass(frozen=True, slots=True)
class StoredResponse:
    json: bytes
    """The response object, without its output."""
    items: Sequence[Item]
    """The whole conversation, so that it outlives the responses before it. The output is last."""
    input_count: int
    expires_at: float

    @property
    def size(self) -> int:
        """Its bytes without the items, which responses share."""
        return len(self.json) + _POINTER_BYTES * len(self.items) + _OBJECT_BYTES


@dataclass(slots=True)
class _Share:
    """One owner's responses, the oldest first. Each item is held once, however many have it."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    holders: dict[Item, tuple[Item, int]] = field(default_factory=dict)
    """For each item, the copy that is kept and how often the responses have it."""
    items: dict[str, Item] = field(default_factory=dict)
    size: int = 0

    def hold(self, item: Item) -> Item:
        kept, count = self.holders.get(item, (item, 0))
        self.holders[kept] = kept, count + 1
        self.items.setdefault(kept.id, kept)
        self.size += 0 if count else kept.size
        return kept

    def remove(self, response_id: str) -> None:
        response = self.responses.pop(response_id)
        self.size -= response.size
        for item in response.items:
            if count := self.holders.pop(item)[1] - 1:
                self.holders[item] = item, count
                continue
            self.size -= item.size
            if self.items.get(item.id) is item:
                del self.items[item.id]

    def remove_oldest(self) -> None:
        self.remove(next(iter(self.responses)))


class ResponseStore:
    """When it is full, the owner who holds the most loses their oldest response."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits = limits
        self._clock = clock
        self._shares: dict[Owner, _Share] = {}

    @property
    def size(self) -> int:
        return sum(share.size for share in self._shares.values())

    def add(
        self, owner: Owner, response_id: str, json: bytes, items: Sequence[Item], input_count: int
    ) -> bool:
        """Keep a response. Return False if it is larger than the room that its owner can get."""
        self._expire()
        expires_at = self._clock() + self._limits.stored_response_s
        size = StoredResponse(json, items, input_count, expires_at).size
        size += sum(item.size for item in set(items))
        others = (share.size for name, share in self._shares.items() if name != owner)
        if size + sum(min(held, size) for held in others) > self._limits.stored_response_bytes:
            return False
        own = self._shares.setdefault(owner, _Share())
        response = StoredResponse(json, tuple(map(own.hold, items)), input_count, expires_at)
        own.responses[response_id] = response
        own.size += response.size
        while self.size > self._limits.stored_response_bytes:
            shares = [s for s in self._shares.values() if s is not own or len(s.responses) > 1]
            max(shares, key=lambda share: share.size).remove_oldest()
        return True

    def response(self, owner: Owner, response_id: str) -> StoredResponse | None:
        return self._share_of(owner).responses.get(response_id)

    def item(self, owner: Owner, item_id: str) -> Item | None:
        return self._share_of(owner).items.get(item_id)

    def remove(self, owner: Owner, response_id: str) -> None:
        self._shares[owner].remove(response_id)

    def _share_of(self, owner: Owner) -> _Share:
        self._expire()
        return self._shares.get(owner) or _Share()

    def _expire(self) -> None:
        now = self._clock()
        for owner, share in list(self._shares.items()):
            while share.responses and next(iter(share.responses.values())).expires_at <= now:
                share.remove_oldest()
            if not share.responses:
                del self._shares[owner]
