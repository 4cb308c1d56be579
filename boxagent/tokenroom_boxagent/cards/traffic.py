"""Tracks the requests that are running on one card, and how fast its engine writes."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

from tokenroom_boxagent.cards.pool_gate import PoolGate
from tokenroom_boxagent.cards.speed_monitor import SpeedMonitor
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.commands import KEPT_SAMPLES
from tokenroom_protocol.limits import Limits

_COUNTS_AT_ONCE = 8
_DECODERS_AT_ONCE = 8


class AbortableRun(Protocol):
    """What a card needs to know of a `serving.run.Run`."""

    direct_tokens: int | None

    def abort(self, engine_fault: str | None) -> None: ...


class Traffic:
    def __init__(self, limits: Limits) -> None:
        self.runs: set[AbortableRun] = set()
        """The requests that have a slot, or wait for room in the pool."""
        self.own_requests = 0
        self.pool_gate = PoolGate()
        self.counting = asyncio.Semaphore(_COUNTS_AT_ONCE)
        self.decoding = asyncio.Semaphore(_DECODERS_AT_ONCE)
        """Each transcription has a process that decodes its file."""
        self.speed = SpeedMonitor(limits)
        self.tokens_per_s: deque[int] = deque(maxlen=KEPT_SAMPLES)
        self._answers: dict[PartialText, int] = {}
        """The answers that the engine is writing, each with its tokens at the last sample."""
        self._unsampled_tokens = 0
        """The pieces of the answers that have ended since the last sample."""
        self._run_ended = asyncio.Event()
        self._heard_at = 0.0

    @contextlib.contextmanager
    def running(self, run: AbortableRun) -> Iterator[None]:
        self.runs.add(run)
        try:
            yield
        finally:
            self.runs.remove(run)
            self._run_ended.set()

    @contextlib.contextmanager
    def own_request(self) -> Iterator[None]:
        """Count a request that takes no slot: a warm-up, a probe or a token count."""
        self.own_requests += 1
        try:
            yield
        finally:
            self.own_requests -= 1

    @contextlib.contextmanager
    def writing(self, answer: PartialText) -> Iterator[None]:
        """Watch an answer while the engine works on it."""
        # A new request must not make a silent engine look alive.
        answer.last_token_at = self._last_token_at or time.monotonic()
        self._answers[answer] = 0
        try:
            yield
        finally:
            self._unsampled_tokens += answer.tokens - self._answers.pop(answer)
            self._heard_at = max(self._heard_at, answer.last_token_at)

    @property
    def direct_tokens(self) -> list[int]:
        """For each request that no bridge sent, its estimated share of the pool."""
        return [run.direct_tokens for run in self.runs if run.direct_tokens is not None]

    @property
    def at_engine(self) -> int:
        return len(self._answers)

    @property
    def silent_s(self) -> float:
        """For how long the engine has had requests and written nothing."""
        latest = self._last_token_at
        return 0 if latest is None else time.monotonic() - max(latest, self._heard_at)

    @property
    def has_read_all_prompts(self) -> bool:
        return all(answer.tokens for answer in self._answers)

    @property
    def _last_token_at(self) -> float | None:
        return max((answer.last_token_at for answer in self._answers), default=None)

    def abort_all(self, engine_fault: str | None = None) -> None:
        """Send all runs to other cards, because the engine has failed or the card is drained."""
        for run in self.runs:
            run.abort(engine_fault)

    async def idle(self) -> None:
        while self.runs:
            self._run_ended.clear()
            await self._run_ended.wait()

    def sample_speed(self, elapsed_s: float, slots: int) -> bool:
        """Record the tokens since the last call. Return whether `speed.degraded` has changed."""
        seen, self._answers = self._answers, {answer: answer.tokens for answer in self._answers}
        written = sum(answer.tokens - tokens for answer, tokens in seen.items())
        self.tokens_per_s.append(round((written + self._unsampled_tokens) / elapsed_s))
        self._unsampled_tokens = 0
        generating = sum(tokens > 0 for tokens in seen.values())
        # Reading one request's prompt slows the others, unless it only waits for a slot.
        reading = generating < min(len(seen), slots or len(seen))
        return generating > 0 and not reading and self.speed.add(elapsed_s, written)
