"""The requests that are running on one card."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator

from tokenroom_boxagent.cards.pool_gate import PoolGate
from tokenroom_boxagent.cards.speed_monitor import SpeedMonitor
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.commands import KEPT_SAMPLES
from tokenroom_protocol.limits import Limits

_COUNTS_AT_ONCE = 8


class Traffic:
    def __init__(self, limits: Limits) -> None:
        self.in_flight = 0
        self.direct: list[int] = []
        """The requests that no bridge sent, each as its guessed share of the pool."""
        self.own_requests = 0
        self.turns = PoolGate()
        self.counting = asyncio.Semaphore(_COUNTS_AT_ONCE)
        self.watchdog = SpeedMonitor(limits)
        self.tokens_per_s: deque[int] = deque(maxlen=KEPT_SAMPLES)
        self._unsampled_pieces = 0
        """Those of the answers that ended since the last sample."""
        self._drafts: dict[PartialAnswer, int] = {}
        """The answers being written, and how many pieces of each the watchdog has seen."""
        self._aborts: set[asyncio.Timeout] = set()
        self._request_ended = asyncio.Event()
        self._heard_at = 0.0

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self._request_ended.set()

    @contextlib.contextmanager
    def own_request(self) -> Iterator[None]:
        """One that takes no slot: a warm-up, a probe or a count."""
        self.own_requests += 1
        try:
            yield
        finally:
            self.own_requests -= 1

    @contextlib.asynccontextmanager
    async def writing(self, draft: PartialAnswer) -> AsyncIterator[None]:
        """While the engine works on it. Raises TimeoutError after `hand_over`."""
        # A newcomer must not make a silent engine look lively.
        draft.last_piece_at = max((d.last_piece_at for d in self._drafts), default=time.monotonic())
        self._drafts[draft] = 0
        try:
            async with asyncio.timeout(None) as abort:
                self._aborts.add(abort)
                yield
        finally:
            self._aborts.discard(abort)
            self._unsampled_pieces += draft.pieces - self._drafts.pop(draft)
            self._heard_at = max(self._heard_at, draft.last_piece_at)

    @property
    def at_engine(self) -> int:
        return len(self._drafts)

    @property
    def silent_s(self) -> float:
        """For how long the engine has had requests and written nothing."""
        latest = max((draft.last_piece_at for draft in self._drafts), default=None)
        return 0 if latest is None else time.monotonic() - max(latest, self._heard_at)

    @property
    def only_generates(self) -> bool:
        return all(draft.pieces for draft in self._drafts)

    def hand_over(self) -> None:
        """Fails the running requests in a way that sends them elsewhere."""
        for abort in self._aborts:
            if not abort.expired():
                abort.reschedule(0)

    async def idle(self) -> None:
        while self.in_flight:
            self._request_ended.clear()
            await self._request_ended.wait()

    def watch(self, elapsed_s: float, slots: int) -> bool:
        """Samples what was generated since last time. True if the watchdog's verdict changed."""
        seen, self._drafts = self._drafts, {draft: draft.pieces for draft in self._drafts}
        written = sum(draft.pieces - pieces for draft, pieces in seen.items())
        self.tokens_per_s.append(round((written + self._unsampled_pieces) / elapsed_s))
        self._unsampled_pieces = 0
        generating = sum(pieces > 0 for pieces in seen.values())
        # Reading one request's prompt slows the others, unless it only waits for a slot.
        reading = generating < min(len(seen), slots or len(seen))
        if not generating or reading:
            return False
        return self.watchdog.add(elapsed_s, written)
