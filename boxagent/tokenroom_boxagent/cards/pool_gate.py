"""Who may use a card when. First come, first served."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Claim:
    """A request's share of a context that all slots have in common."""

    tokens: int
    count: Callable[[], Awaitable[int]] | None = None
    """Until it has been called, `tokens` is only an upper bound. Counting takes the engine time."""


class PoolGate:
    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._inside: set[Claim] = set()
        self._left = asyncio.Event()

    @contextlib.asynccontextmanager
    async def shared(
        self, claim: Claim | None = None, pool: int | None = None
    ) -> AsyncIterator[None]:
        """Waits until the claim fits beside the others, if there is a pool."""
        claim = claim or Claim(0)
        async with self._door:
            while pool and self._inside and sum(c.tokens for c in (claim, *self._inside)) > pool:
                if rough := [other for other in (claim, *self._inside) if other.count]:
                    await _count(max(rough, key=lambda other: other.tokens))
                else:
                    await self._until_one_leaves()
            self._inside.add(claim)
        try:
            yield
        finally:
            self._inside.remove(claim)
            self._left.set()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        async with self._door:
            while self._inside:
                await self._until_one_leaves()
            yield

    async def _until_one_leaves(self) -> None:
        self._left.clear()
        await self._left.wait()


async def _count(claim: Claim) -> None:
    assert claim.count is not None
    claim.tokens, claim.count = await claim.count(), None
