"""Caches a query's result briefly, so that many viewers cause one request to the room."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class CachedQuery(Generic[_Result]):
    """Runs a query only when its result is wanted and stale, and shares a running one."""

    def __init__(self, query: Callable[[], Coroutine[None, None, _Result]], fresh_s: float) -> None:
        self._query = query
        self._fresh_s = fresh_s
        self._task: asyncio.Task[_Result] | None = None
        self._stale_at = 0.0

    async def get(self) -> _Result:
        if self._task is None or time.monotonic() >= self._stale_at:
            self._task, self._stale_at = asyncio.create_task(self._query()), math.inf
            self._task.add_done_callback(self._on_done)
        return await asyncio.shield(self._task)  # one viewer's leaving must not fail the others

    def forget(self) -> None:
        """Make the next `get` ask again. A query that is under way may predate a change."""
        self._task = None

    def _on_done(self, task: object) -> None:
        if task is self._task:
            self._stale_at = time.monotonic() + self._fresh_s
