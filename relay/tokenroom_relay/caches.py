"""Keeps the relay's end of each line's cache, also between a peer's connections."""

import hashlib
from weakref import WeakValueDictionary

from tokenroom_common.line.cache import BlockCache
from tokenroom_protocol.limits import Limits

_KEPT_SHARE = 0.9


class LineCaches:
    """A cache lasts while a connection uses it or it holds a block. All share one limit."""

    def __init__(self, limits: Limits) -> None:
        self.size = 0
        self._limits = limits
        self._by_name = WeakValueDictionary[bytes, BlockCache]()
        self._filled: set[BlockCache] = set()

    def get(self, token: str, name: str) -> BlockCache:
        """Return the cache that a peer has named. Only that peer knows the name."""
        key = hashlib.sha256(ascii((token, name)).encode()).digest()
        return self._by_name.setdefault(key, BlockCache(self._limits, self._note_resize))

    def expire(self, now: float) -> None:
        for cache in list(self._filled):
            cache.expire(now)

    def _note_resize(self, cache: BlockCache, change: int) -> None:
        self.size += change
        if cache.size:
            self._filled.add(cache)
        else:
            self._filled.discard(cache)
        while change > 0 and self.size > self._limits.relay_cache_bytes:
            largest = max(self._filled, key=lambda other: other.size)
            largest.shrink_to(int(largest.size * _KEPT_SHARE))
