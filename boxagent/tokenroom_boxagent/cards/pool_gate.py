"""Makes requests wait, in order, until they fit the context (pool) that a card's slots share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Claim:
    """A request's share of the pool."""

    tokens: int
    count: Callable[[], Awaitable[int]] | None = None
    """Until it has been called, `tokens` is only an upper bound. Counting takes the engine time."""


class PoolGate:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._claims: set[Claim] = set()
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def shared(
        self, claim: Claim | None = None, pool: int | None = None
    ) -> AsyncIterator[None]:
        """Run beside other requests. If there is a pool, first wait until the claim fits."""
        claim = claim or Claim(0)
        async with self._queue:
            while pool and self._claims and sum(c.tokens for c in (claim, *self._claims)) > pool:
                uncounted = (other for other in (claim, *self._claims) if other.count)
                largest = max(uncounted, key=lambda other: other.tokens, default=None)
                if largest and largest.count:
                    largest.tokens, largest.count = await largest.count(), None
                else:
                    await self._next_release()
            self._claims.add(claim)
        try:
            yield
        finally:
            self._claims.remove(claim)
            self._released.set()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Run with no other request on the card."""
        async with self._queue:
            while self._claims:
                await self._next_release()
            yield

    async def _next_release(self) -> None:
        self._released.clear()
        await self._released.wait()
