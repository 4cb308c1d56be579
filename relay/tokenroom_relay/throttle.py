"""Limits how fast the relay reads from one program, so that a flood slows only its sender."""

from tokenroom_protocol.limits import KIB, Limits

_BYTES_PER_FRAME = 64 * KIB
"""A large frame counts once more for each of these."""
_BURST_S = 0.25
_LEAST_WAIT_S = 0.005


class Throttle:
    def __init__(self, limits: Limits) -> None:
        self._frame_s = 1 / limits.peer_frames_per_s
        self._paid_until = 0.0

    def wait_after(self, size: int, now: float) -> float:
        """Count a frame, and return how long to wait before the next."""
        cost_s = (1 + size // _BYTES_PER_FRAME) * self._frame_s
        self._paid_until = max(self._paid_until, now - _BURST_S) + cost_s
        wait_s = self._paid_until - now
        return wait_s if wait_s >= _LEAST_WAIT_S else 0.0
