"""The box's store of library weights: what it holds, what it offers, and what it is fetching."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.files import search
from tokenroom_boxagent.files.hashing import HashedFile
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.files.verified_source import Record, VerifiedSource
from tokenroom_boxagent.system.threads import CachedRead, Progress, run_in_thread, run_with_progress
from tokenroom_boxagent.weights import description
from tokenroom_boxagent.weights.disk_space import DiskSpace, Usage
from tokenroom_boxagent.weights.exchange import Exchange
from tokenroom_boxagent.weights.fetch import Fetch
from tokenroom_boxagent.weights.holdings import Holdings
from tokenroom_boxagent.weights.sender import Sender
from tokenroom_protocol import messages
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import Link, LinkEvent
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.weights import FoundModel, Transfer, WeightFile, Weights

log = structlog.get_logger()


@dataclass(frozen=True)
class _SharedFetch:
    fetch: Fetch
    task: asyncio.Task[None]
    listeners: list[Progress]


class WeightStore:
    """Creating it blocks, so use a thread. Everything else is called on the event loop."""

    def __init__(
        self, node: str, folders: ModelFolders, limits: Limits, in_use: Callable[[], list[str]]
    ) -> None:
        """`in_use` lists the sources of pins, engines and loads. It is called in a thread."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when `has` changes for any offered weights."""
        self._folders = folders
        self._limits = limits
        self._in_use = in_use
        self._holdings = Holdings(folders, limits)
        self._disk = DiskSpace(folders, limits, self._usage)
        self._exchange = Exchange()
        self._sender = Sender(node, limits, self._offered_file)
        self._link: Link | None = None
        self._offered: list[Weights] = []
        self._offered_files: dict[str, WeightFile] = {}
        self._kept: list[Weights] = []
        self._announced: set[str] = set()
        self._fetches: dict[str, _SharedFetch] = {}
        self._search_is_due = asyncio.Event()
        list_found = partial(search.other_programs_models, folders, limits)
        self._found = CachedRead[list[FoundModel]](list_found, [])

    async def run(self) -> None:
        """Watch the offered files, and serve them, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sender.run())
            group.create_task(self._watch())

    def connect(self, link: Link) -> None:
        self._link = link
        self._exchange.connect(link)

    def handle(self, event: LinkEvent) -> None:
        """Take any event of the box's link."""
        if not isinstance(event, messages.FindWeights | messages.ReadWeights):
            self._exchange.handle(event)
        elif self._link and not self._exchange.has_plain_relay:
            self._sender.take(event, self._link)

    async def describe(self, source: str, progress: Progress) -> Weights:
        """Return the sizes and SHA-256s of a source's files. Only local files are read."""
        describe = partial(description.describe, source, self._folders, self._holdings)
        try:
            return await run_with_progress(describe, progress)
        finally:
            self._announce()

    def offer(self, weights: list[Weights]) -> None:
        """Set the weights of the whole library. Only these are served to other boxes."""
        self._offered = list(weights)
        self._offered_files = {file.sha256: file for entry in weights for file in entry.files}
        self._search_is_due.set()

    def keep(self, weights: list[Weights]) -> None:
        """Set the weights that are never cleared to make room, even while they are not loaded."""
        self._kept = list(weights)

    def has(self, weights: Weights) -> bool:
        """Whether all its files were here when the store last looked. It does no I/O."""
        return not self._holdings.lacks(weights.files)

    async def obtain(self, weights: Weights, progress: Progress) -> str:
        """Return the `sha256:` source of the verified files, and fetch those that are missing."""
        source = VerifiedSource(weights.digest)
        try:
            if not await run_in_thread(self._record_use, weights):
                self._announce()
                await self._fetch(weights, progress)
                if not await run_in_thread(self._record_use, weights):
                    name = shorten(weights.source)
                    raise SetupError(f"A file of {name!r} changed as it arrived. Try again.")
        finally:
            self._announce()
        return str(source)

    async def found(self) -> list[FoundModel]:
        """List the models of other programs. The list may be `search_s` old."""
        found = await self._found.read()
        self._found.max_age_s = self._limits.search_s
        return found

    @property
    def transfers(self) -> list[Transfer]:
        return [t for shared in self._fetches.values() if (t := shared.fetch.transfer)]

    async def _fetch(self, weights: Weights, progress: Progress) -> None:
        """Join the transfer of these weights, or start it. It stops when nobody waits for it."""
        digest = weights.digest
        shared = self._fetches.get(digest)
        if shared is None or shared.task.done():
            shared = self._fetches[digest] = self._start_fetch(weights)
        shared.listeners.append(progress)
        try:
            await asyncio.shield(shared.task)
        finally:
            shared.listeners.remove(progress)
            if not shared.listeners:
                shared.task.cancel()
                if self._fetches.get(digest) is shared:
                    del self._fetches[digest]
                self._search_is_due.set()  # other weights may have been cleared for these

    def _start_fetch(self, weights: Weights) -> _SharedFetch:
        listeners: list[Progress] = []

        def tell_all(task: str, done: int, total: int) -> None:
            for listener in listeners:
                listener(task, done, total)

        fetch = Fetch(
            weights, self._folders, self._limits, self._holdings, self._exchange, self._disk
        )
        task = asyncio.create_task(run_with_progress(fetch.run, tell_all))
        return _SharedFetch(fetch, task, listeners)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.search_s):
                    await self._search_is_due.wait()
            self._search_is_due.clear()
            try:
                await self._search()
            except SetupError as error:
                log.warning("weights_search_failed", reason=error.message)

    async def _search(self) -> None:
        """Bring `has` up to date. What is known already is announced before anything is hashed."""
        holdings, offered, files = self._holdings, self._offered, list(self._offered_files.values())
        if files:
            await run_in_thread(holdings.check, files)
        if holdings.lacks(files):
            listing = await run_in_thread(holdings.listing)
            await run_in_thread(holdings.recall, files, listing)
            for weights in sorted(offered, key=lambda weights: weights.size):
                self._announce()
                if any(file.size in listing for file in holdings.lacks(weights.files)):
                    find = partial(holdings.find, weights.files, listing)
                    await run_with_progress(find, lambda *_: None)
            await run_in_thread(self._mend_records, offered)
        self._announce()

    def _announce(self) -> None:
        held = {weights.digest for weights in self._offered if self.has(weights)}
        if held != self._announced:
            self._announced = held
            self.on_change()

    def _offered_file(self, sha256: str) -> HashedFile | None:
        file = self._offered_files.get(sha256)
        return self._holdings.get(file) if file else None

    # The methods below wait for the disk or are called from such work, so they run in a thread.

    def _record_use(self, weights: Weights) -> bool:
        """Make the `sha256:` source lead to the files. Return False if any is missing."""
        self._holdings.check(weights.files)
        if (record := self._record_of(weights)) is None:
            return False
        source = VerifiedSource(weights.digest)
        source.save(self._folders, record)
        source.mark_used(self._folders)
        return True

    def _mend_records(self, offered: list[Weights]) -> None:
        """Follow files that have moved, so that a saved pin still finds them."""
        for weights in offered:
            source, record = VerifiedSource(weights.digest), self._record_of(weights)
            if record and source.read(self._folders) and not source.is_untouched(self._folders):
                source.save(self._folders, record)

    def _record_of(self, weights: Weights) -> Record | None:
        held = {file.name: found for file in weights.files if (found := self._holdings.get(file))}
        is_whole = len(held) == len(weights.files)
        return Record(held, weights.projector is not None) if is_whole else None

    def _usage(self) -> Usage:
        def paths_of(entries: list[Weights]) -> list[Path]:
            held = (self._holdings.get(file) for weights in entries for file in weights.files)
            return [file.path for file in held if file]

        fetching = [shared.fetch.weights for shared in list(self._fetches.values())]
        return Usage(self._in_use(), paths_of(self._kept + fetching), paths_of(self._offered))
