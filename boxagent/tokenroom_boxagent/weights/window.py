"""Decides how many bytes of a copy may be on their way at once. It does no I/O."""

from collections import deque

from tokenroom_protocol.limits import KIB, Limits

_BLOCKS = 8
_SHORTEST_BLOCK, _LONGEST_BLOCK = 2 * KIB, 256 * KIB
_LEAST_BYTES = 2 * _SHORTEST_BLOCK


class Window:
    """Grows while blocks return about as fast as an empty message does, and shrinks when not.

    Any extra time is spent in a queue on the slowest part of the line, where tokens and heartbeats
    wait too. The window keeps that time near `copy_delay_s`.
    """

    def __init__(self, limits: Limits, round_trip_s: float) -> None:
        self._target_s = limits.copy_delay_s
        self._most_bytes = min(limits.copy_window_bytes, limits.backlog_bytes // 8)
        self._longest_block = min(_LONGEST_BLOCK, limits.payload_bytes // 2)
        self._quickest_s = round_trip_s
        self._recent_s = deque[float](maxlen=3 * _BLOCKS)
        self.size = min(_LEAST_BYTES, self._most_bytes)

    @property
    def block_bytes(self) -> int:
        wanted = max(self.size // _BLOCKS, _SHORTEST_BLOCK)
        return max(min(wanted, self._longest_block, self.size), 1)

    def note(self, block_bytes: int, round_trip_s: float) -> None:
        """Take in how long a block took. In one round trip, the size at most doubles or halves."""
        self._quickest_s = min(self._quickest_s, round_trip_s)
        self._recent_s.append(round_trip_s)
        change = self._headroom(round_trip_s)
        if change < 0:
            # A busy processor delays some blocks, but only a queue delays every one.
            change = max(min(self._headroom(min(self._recent_s)), 0), -0.5)
        if change < 0 and self.size <= _LEAST_BYTES:
            self._quickest_s = min(self._recent_s)  # the queue is not ours, so it is no signal
        size = self.size + int(block_bytes * change)
        self.size = min(max(size, _LEAST_BYTES), self._most_bytes)

    def _headroom(self, round_trip_s: float) -> float:
        return 1 - (round_trip_s - self._quickest_s) / self._target_s
