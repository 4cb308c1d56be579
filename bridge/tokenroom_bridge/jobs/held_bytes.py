"""Counts the bytes of the requests that the bridge holds, and keeps one sender from taking all."""

from collections import Counter

from tokenroom_bridge.jobs.request import Requester

# A sender may add a request while it holds at most this many times what stays free. So one client
# gets 8/9 of the limit at most, and one of its callers 4/5, which leaves some for its others.
_CLIENT_FACTOR, _CALLER_FACTOR = 8, 4


class HeldBytes:
    def __init__(self, limit: int) -> None:
        self.total = 0
        self._limit = limit
        self._by_sender = Counter[Requester]()
        """By requester, and by member or client."""

    def has_room_for(self, requester: Requester, size: int) -> bool:
        free, held = self._limit - self.total - size, self._by_sender
        return (
            held[requester.party] <= _CLIENT_FACTOR * free
            and held[requester] <= _CALLER_FACTOR * free
        )

    def add(self, requester: Requester, size: int) -> None:
        """Count so many more bytes, or fewer if `size` is negative."""
        self.total += size
        for sender in (requester, requester.party):
            if held := self._by_sender.pop(sender, 0) + size:
                self._by_sender[sender] = held
