"""The asyncio client's stream: a running request whose deltas can be iterated over."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from tokenroom_protocol.work.base import Delta, OnDelta
from tokenroom_protocol.work.chat import ChatResult
from tokenroom_protocol.work.generation import CompletionResult

StreamResult = TypeVar("StreamResult", bound=CompletionResult, default=ChatResult)


class AsyncStream(Generic[StreamResult]):
    """The deltas of one answer. Leaving the `async with` block early cancels the request."""

    _task: asyncio.Task[StreamResult]

    def __init__(self, run: Callable[[OnDelta], Coroutine[Any, Any, StreamResult]]) -> None:
        self._run = run
        self._deltas: deque[Delta] = deque()  # no longer than the answer, which boxes bound
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run(self._add))
        self._task.add_done_callback(lambda _: self._changed.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    def __aiter__(self) -> Self:
        if not hasattr(self, "_task"):
            raise RuntimeError("Open the stream first: `async with client.stream(...) as stream`.")
        return self

    async def __anext__(self) -> Delta:
        while not self._deltas:
            if self._task.done():
                self._task.result()  # raises the request's error, after the deltas before it
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._deltas.popleft()

    async def result(self) -> StreamResult:
        """Return the whole answer, with its tool calls and usage, once it is complete."""
        return await asyncio.shield(self._task)

    def _add(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._changed.set()
