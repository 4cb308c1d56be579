"""Remembers the blocks that have crossed a line, in either direction."""

from collections import OrderedDict
from collections.abc import Callable

from tokenroom_protocol.limits import Limits

_BOOKKEEPING_BYTES = 256


class BlockCache:
    """Holds blocks by their digest, and forgets the least recently used. It outlives connections.

    The two ends of a line each have one. They need not agree: a miss costs a round trip.
    """

    def __init__(
        self, limits: Limits, on_resize: Callable[["BlockCache", int], None] | None = None
    ) -> None:
        self.size = 0
        self._limits = limits
        self._on_resize = on_resize
        self._blocks: OrderedDict[bytes, tuple[bytes, float]] = OrderedDict()

    def get(self, digest: bytes, now: float) -> bytes | None:
        if (entry := self._blocks.get(digest)) is None:
            return None
        self._blocks[digest] = (entry[0], now)
        self._blocks.move_to_end(digest)
        return entry[0]

    def put(self, digest: bytes, content: bytes, now: float) -> None:
        if self.get(digest, now) is None:
            self._blocks[digest] = (content, now)
            self._resize(len(content) + _BOOKKEEPING_BYTES)
            self.shrink_to(self._limits.line_cache_bytes)

    def shrink_to(self, size: int) -> None:
        while self.size > size:
            self._forget_oldest()

    def expire(self, now: float) -> None:
        too_old = now - self._limits.line_cache_s
        while self._blocks and next(iter(self._blocks.values()))[1] <= too_old:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        _, (content, _) = self._blocks.popitem(last=False)
        self._resize(-len(content) - _BOOKKEEPING_BYTES)

    def _resize(self, change: int) -> None:
        self.size += change
        if self._on_resize:
            self._on_resize(self, change)
