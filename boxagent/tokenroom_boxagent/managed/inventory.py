"""Lists the unused models on a box's disk, and carries out the operator's `remove`."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable
from functools import partial

from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files import removal, sources
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.system.threads import CachedRead, Progress, run_in_thread, run_with_progress
from tokenroom_protocol.commands import Order, StoredModel
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.text import shorten


class Inventory:
    def __init__(
        self, folders: ModelFolders, store: PinStore, running: Callable[[], list[Pin]]
    ) -> None:
        self._folders = folders
        self._store = store
        self._running = running
        self._loading: list[Pin] = []
        self._changing = asyncio.Lock()
        """Keeps a load from starting between a removal's checks and its deleting."""
        self._on_disk = CachedRead(self._sources_on_disk, dict[str, bool]())
        self._copies = CachedRead(self._unused_copies, list[StoredModel]())

    async def unused(self) -> list[StoredModel]:
        """List the models that were once loaded or copied, and that no pin uses now."""
        on_disk, copies = await asyncio.gather(self._on_disk.read(), self._copies.read())
        used = {source for pin in self._pins for source in pin.sources}
        pinned = {pin.model for pin in self._pins}
        names = {source: model for model, known in self._store.files.items() for source in known}
        return [
            StoredModel(model=model, source=source, partial=not on_disk[source])
            for source, model in names.items()
            if source in on_disk and source not in used and model not in pinned
        ] + [copy for copy in copies if copy.source not in used]

    @contextlib.asynccontextmanager
    async def reserved(self, pin: Pin) -> AsyncIterator[None]:
        """Check a load's sources, and keep its files from being removed during the block."""
        async with self._changing:
            await run_in_thread(self._check_sources, pin)
            self._loading.append(pin)
        try:
            for source in pin.sources:
                await run_in_thread(sources.check_present, source, self._folders)
            yield
        except SetupError:
            await run_in_thread(self._forget_if_absent, pin.source)
            raise
        finally:
            self._loading.remove(pin)

    async def remove(self, order: Order, progress: Progress) -> str:
        async with self._changing:
            return await run_with_progress(partial(self._remove, order, self._pins), progress)

    def sources_in_use(self) -> list[str]:
        """List the sources of the pins, the running engines and the loads under way."""
        return [source for pin in self._pins if pin.engine is None for source in pin.sources]

    @property
    def _pins(self) -> list[Pin]:
        return self._store.pins + self._running() + self._loading

    # The methods below wait for the disk, so they run in a thread.

    def _sources_on_disk(self) -> dict[str, bool]:
        """Return the known sources that are here, and whether each is whole.

        A download counts only if it is removable.
        """
        return {
            source: self._is_whole(source)
            for source in self._store.known_sources
            if (
                os.path.isfile(self._folders.own / source)  # noqa: PTH113 (never raises)
                or removal.is_removable(source, self._folders)
            )
        }

    def _is_whole(self, source: str) -> bool:
        try:
            return sources.on_disk(source, self._folders) is not None
        except OSError:
            return False

    def _unused_copies(self) -> list[StoredModel]:
        """List the library's downloads, but for those that a load has named."""
        named = self.sources_in_use() + self._store.known_sources
        return removal.unused_copies(named, self._folders)

    def _check_sources(self, pin: Pin) -> None:
        for source in pin.sources:
            sources.confine(source, self._folders)
        if pin.source.startswith("hf:") and not self._store.sources_of(pin.model):
            self._store.remember_files(pin.model, pin.source)  # a refused download is removable

    def _forget_if_absent(self, source: str) -> None:
        if not removal.exists(source, self._folders):
            self._store.forget_files(source)

    def _remove(self, order: Order, pins: list[Pin], progress: Progress) -> str:
        source = order.source or self._source_meant(order.model, pins)
        for pin in pins:
            if pin.engine is None and removal.shares_files(source, pin.sources, self._folders):
                raise self._in_use(pin)
        sources.confine(source, self._folders)
        if not removal.exists(source, self._folders):
            self._store.forget_files(source)
            name = shorten(order.model or source)
            raise BadRequestError(f"There is no model {name!r} in {self._folders.own}.")
        message = removal.remove(source, self._store.known_sources, self._folders, progress)
        self._store.forget_files(source)
        return message

    def _source_meant(self, word: str | None, pins: list[Pin]) -> str:
        """Return the source that a word stands for. It may be a model's name or a source."""
        if word is None:
            raise BadRequestError("Say what to remove: a model's name, or its source.")
        if pin := next((pin for pin in pins if pin.model == word), None):
            raise self._in_use(pin)
        copies = [copy.source for copy in self._unused_copies() if copy.model == word]
        meanings = self._store.sources_of(word) + copies
        if not meanings or removal.exists(word, self._folders):
            meanings = [*meanings, word]
        distinct = {sources.location(source, self._folders): source for source in meanings}
        if len(distinct) > 1:
            choices = " or ".join(f"--source {shlex.quote(s)}" for s in distinct.values())
            raise BadRequestError(
                f"{shorten(word)!r} stands for several models' files, so nothing was deleted. "
                f"Say which you mean: `remove` with {shorten(choices, 600)}."
            )
        return meanings[0]

    def _in_use(self, pin: Pin) -> BadRequestError:
        if pin.source.startswith("sha256:") and pin not in self._store.pins:
            return BadRequestError(
                f"Those files are loaded as {pin.model!r}, from the library. Take it out with "
                "`tokenroom library drop` first."
            )
        return BadRequestError(f"Those files are pinned as {pin.model!r}. Unload it first.")
