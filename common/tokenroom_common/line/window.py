"""Decides how much of large frames may be on a line at once.

TCP alone fills a router's buffer, and every heartbeat and token then waits behind seconds of
upload. This window follows the delay instead, and leaves only a short queue.
"""

from collections import deque
from typing import NamedTuple

from tokenroom_protocol.limits import KIB, MIB

_FIRST_BYTES = 32 * KIB
_LEAST_BYTES = 12 * KIB  # a few small pieces, so that even the slowest line never runs dry
_MOST_BYTES = 16 * MIB
_PIECE_BYTES = (4 * KIB, 64 * KIB)
_LEAST_QUEUE_S = 0.015
_MEASURE_EVERY_S = 10
_MOST_GROWTH = 4  # of the base delay in one step, since a stall may have spoiled the measurement
_RATE_WEIGHT = 0.25


class _Piece(NamedTuple):
    size: int
    sent_at: float
    in_flight: int
    """The bytes that were unacknowledged once it had been sent."""


class SendWindow:
    def __init__(self) -> None:
        self.bytes_per_s: float | None = None
        """The line's rate, once large frames have measured it."""
        self._size = float(_FIRST_BYTES)
        self._pieces: deque[_Piece] = deque()
        self._in_flight = 0
        self._base_s: float | None = None
        """The round trip without any queue of our own making."""
        self._measured_at = 0.0

    @property
    def piece_bytes(self) -> int:
        """How large the next piece should be. Small ones share better; large ones cost less."""
        least, most = _PIECE_BYTES
        return min(max(int(self._size) // 8, least), most)

    def is_open(self, now: float) -> bool:
        if self._is_base_stale(now) and self._pieces:
            # Let the line run empty. The piece that is then sent measures it anew.
            first = self._pieces[0]
            if first.in_flight > first.size:
                return False
        return self._in_flight < self._size

    def note_sent(self, size: int, now: float) -> None:
        self._in_flight += size
        self._pieces.append(_Piece(size, now, self._in_flight))

    def note_acknowledged(self, now: float) -> None:
        """Note that the oldest piece has arrived."""
        piece = self._pieces.popleft()
        self._in_flight -= piece.size
        round_trip_s = max(now - piece.sent_at, 1e-6)
        base_s = self._follow_base(piece, round_trip_s, now)
        allowed_s = base_s + max(base_s / 2, _LEAST_QUEUE_S)
        rate = piece.in_flight / round_trip_s
        # In one round trip, the window can at most double or halve.
        if rate * allowed_s > self._size:
            self._size = min(rate * allowed_s, self._size + piece.size, _MOST_BYTES)
        elif round_trip_s > allowed_s:
            self._size = max(rate * allowed_s, self._size - piece.size / 2, _LEAST_BYTES)
        if piece.in_flight >= _LEAST_BYTES:
            self._follow_rate(rate, line_was_full=round_trip_s > allowed_s)

    def _is_base_stale(self, now: float) -> bool:
        return self._base_s is not None and now - self._measured_at >= _MEASURE_EVERY_S

    def _follow_base(self, piece: _Piece, round_trip_s: float, now: float) -> float:
        if self._base_s is None or round_trip_s <= self._base_s:
            self._base_s, self._measured_at = round_trip_s, now
        elif self._is_base_stale(now) and piece.in_flight == piece.size:
            # Someone else's upload may fill the buffer. Yielding to it for ever would starve us.
            most_s = max(self._base_s, _LEAST_QUEUE_S) * _MOST_GROWTH
            self._base_s, self._measured_at = min(round_trip_s, most_s), now
        return self._base_s

    def _follow_rate(self, rate: float, *, line_was_full: bool) -> None:
        if self.bytes_per_s is None or rate > self.bytes_per_s:
            self.bytes_per_s = rate
        elif line_was_full:  # otherwise a low rate only means that we had little to send
            self.bytes_per_s += (rate - self.bytes_per_s) * _RATE_WEIGHT
