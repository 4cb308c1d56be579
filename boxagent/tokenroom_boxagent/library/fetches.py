"""Gets library models' files and their engine in the background, without touching any card."""

import asyncio

from tokenroom_boxagent.library.failures import Failures
from tokenroom_boxagent.library.sizing import Sizer
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.whisper_launch import build_for
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol.library import Entry


class Fetches:
    def __init__(
        self, loader: ModelLoader, weights: WeightStore, sizer: Sizer, failures: Failures
    ) -> None:
        self._loader = loader
        self._weights = weights
        self._sizer = sizer
        self._failures = failures
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def models(self) -> list[str]:
        return list(self._tasks)

    def has_files(self, entry: Entry) -> bool:
        return entry.model not in self._tasks and all(map(self._weights.has, entry.all_weights))

    def start(self, entry: Entry) -> None:
        if entry.model not in self._tasks and not self._failures.blocks(entry.model, None):
            self._tasks[entry.model] = self._loader.engines.tasks.create_task(self._fetch(entry))

    def keep_only(self, models: set[str]) -> None:
        for model in self._tasks.keys() - models:
            self._tasks.pop(model).cancel()

    async def _fetch(self, entry: Entry) -> None:
        loader = self._loader
        try:
            with self._failures.recording(entry, None):
                pin = await self._sizer.pin_for(entry, no_progress)
                await build_for(pin, loader.builds, loader.settings, no_progress)
                self._failures.clear(entry.model, None)
        finally:
            if self._tasks.get(entry.model) is asyncio.current_task():
                del self._tasks[entry.model]
            loader.box.announce_change()


def no_progress(task: str, done: int, total: int) -> None:
    """Nobody watches the library's steps. The weight store reports its transfers by itself."""
