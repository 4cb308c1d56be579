"""Remembers how late a peer's signs of life have been, to tell a slow peer from a dead one."""

_USUAL_WINDOW_S = 20
_USUAL_RANK = 3  # one or two stalls are accidents, and must not slow down the next failover
_LONGEST_WINDOW_S = 300


class Delays:
    """The delays of one peer or line. All times are seconds on a clock that the caller passes."""

    def __init__(self) -> None:
        self._usual = _Peak(_USUAL_WINDOW_S, _USUAL_RANK)
        self._longest = _Peak(_LONGEST_WINDOW_S, 1)

    def add(self, delay_s: float, now: float) -> None:
        self._usual.add(delay_s, now)
        self._longest.add(delay_s, now)

    def patience_s(self, now: float, least_s: float, most_s: float) -> float:
        """Return how long to wait before a suspicion: twice a delay that keeps recurring."""
        return min(max(2 * self._usual.value(now), least_s), most_s)

    def longest_s(self, now: float) -> float:
        """Return the longest delay of the last five to ten minutes."""
        return self._longest.value(now)


class _Peak:
    """The `rank`-th largest value of the present window of time and the one before it."""

    def __init__(self, window_s: float, rank: int) -> None:
        self._window_s, self._rank = window_s, rank
        self._window = 0
        self._present: list[float] = []
        self._previous: list[float] = []

    def add(self, value: float, now: float) -> None:
        self._advance(now)
        self._present = sorted([*self._present, value])[-self._rank :]

    def value(self, now: float) -> float:
        self._advance(now)
        values = sorted(self._present + self._previous)
        return values[-self._rank] if len(values) >= self._rank else 0.0

    def _advance(self, now: float) -> None:
        if (window := int(now // self._window_s)) != self._window:
            self._previous = self._present if window == self._window + 1 else []
            self._window, self._present = window, []
