"""One question to the room, shared by everyone who wants its answer."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar

_Answer = TypeVar("_Answer")


class CachedQuery(Generic[_Answer]):
    """Asks only when someone wants to know, and never twice at once."""

    def __init__(self, ask: Callable[[], Coroutine[None, None, _Answer]], fresh_s: float) -> None:
        self._ask = ask
        self._fresh_s = fresh_s
        self._asking: asyncio.Task[_Answer] | None = None
        self._stale_at = 0.0

    async def get(self) -> _Answer:
        if self._asking is None or time.monotonic() >= self._stale_at:
            self._asking, self._stale_at = asyncio.create_task(self._ask()), math.inf
            self._asking.add_done_callback(self._answered)
        return await asyncio.shield(self._asking)  # one viewer's leaving must not fail the others

    def _answered(self, _: object) -> None:
        self._stale_at = time.monotonic() + self._fresh_s
