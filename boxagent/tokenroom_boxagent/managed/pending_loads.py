"""Tracks the loads that have not touched their card yet, so that `unload` can cancel them."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from tokenroom_protocol.errors import RequestCancelledError

T = TypeVar("T")


class _Load(NamedTuple):
    model: str
    gpu: str | None
    command: asyncio.Task[Any]
    """The task of the whole load, which holds the card until it ends."""


class PendingLoads:
    def __init__(self) -> None:
        self._loads: dict[asyncio.Task[Any], _Load] = {}

    def has(self, model: str) -> bool:
        return any(load.model == model for load in self._loads.values())

    async def run(self, model: str, gpu: str | None, work: Coroutine[Any, Any, T]) -> T:
        """Run a part of a load, such as its download. Raise if `cancel` stops it."""
        task, command = asyncio.create_task(work), asyncio.current_task()
        assert command is not None
        self._loads[task] = _Load(model, gpu, command)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            del self._loads[task]
        if task.cancelled():
            raise RequestCancelledError(f"The load of {model!r} was stopped by `unload`.")
        return task.result()

    async def cancel(self, model: str | None, gpu: str | None) -> str | None:
        """Cancel a load that matches, and return what to tell the user."""
        for task, load in self._loads.items():
            if model in (None, load.model) and gpu in (None, load.gpu):
                task.cancel()
                await asyncio.wait([load.command])
                return f"The load of {load.model!r} was stopped."
        return None
