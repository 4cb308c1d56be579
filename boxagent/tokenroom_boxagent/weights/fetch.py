"""Fetches the files that a box lacks of one model. It blocks, so it runs in a thread."""

import contextlib
import os
import time
from dataclasses import dataclass, field

import structlog

from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.download_folder import DownloadFolder
from tokenroom_boxagent.files.hashing import HashedFile, Stamp
from tokenroom_boxagent.files.model_folders import HUGGING_FACE, ModelFolders
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.files.verified_source import VerifiedSource
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_boxagent.weights.disk_space import DiskSpace
from tokenroom_boxagent.weights.exchange import Exchange
from tokenroom_boxagent.weights.holdings import Holdings
from tokenroom_boxagent.weights.origin_choice import NobodyHasError, OriginChoice
from tokenroom_boxagent.weights.origins import POLL_S, BoxOrigin, HubOrigin, Origin
from tokenroom_boxagent.weights.partial_file import PartialFile, held_bytes
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB, Limits
from tokenroom_protocol.text import shorten
from tokenroom_protocol.weights import Transfer, WeightFile, Weights

log = structlog.get_logger()

_REPAIRED_RANGE = 4 * MIB
_STARTER_BUILD_BYTES = 300 * MIB  # the published files, which are deleted afterwards


@dataclass
class Fetch:
    weights: Weights
    folders: ModelFolders
    limits: Limits
    holdings: Holdings
    exchange: Exchange
    disk: DiskSpace
    transfer: Transfer | None = None
    """How far it is, for any thread to read. None while it searches the box's own folders."""
    _progress: Progress = field(init=False)
    _origin: Origin | None = None
    _partial: PartialFile | None = None
    _done: int = 0
    """The bytes of the files that are whole."""
    _reported_at: float = 0
    _repaired_to: dict[Origin, int] = field(default_factory=dict)
    """Where a repair goes on, if it is with the same box."""

    def run(self, progress: Progress) -> None:
        self._progress = progress
        if not self._find_here():
            return
        self._report(at_once=True)
        download = self._download_folder()
        with locks.download_lock(download.path, progress):
            try:
                # Another box on this machine may have held the lock, and fetched them.
                if missing := self._find_here():
                    self._fetch_all(missing, download)
                return
            except NobodyHasError:
                if self._hub_source is None or self._hub_source.repo != sources.STARTER_REPO:
                    raise
            finally:
                if download.path.is_dir() and not download.contents():
                    download.delete([])
        self._build_starter()

    def _find_here(self) -> list[WeightFile]:
        """Search the box's folders, and return the files that it lacks."""
        files = self.weights.files
        self.holdings.check(files)
        self.holdings.find(files, self.holdings.listing(), self._progress)
        missing = self.holdings.lacks(files)
        self._done = self.weights.size - sum(file.size for file in missing)
        return missing[::-1]  # the projector first, because the parts mark a whole download

    @property
    def _hub_source(self) -> HubSource | None:
        if not self.weights.can_be_downloaded:
            return None
        wanted = sources.parse(self.weights.source, self.folders)
        return wanted if isinstance(wanted, HubSource) else None

    def _download_folder(self) -> DownloadFolder:
        """Prefer the folder that `load` would download to, so that it finds the files too."""
        copy = DownloadFolder(VerifiedSource(self.weights.digest).copy_folder(self.folders), None)
        if self._hub_source is None or copy.has_record:
            return copy
        sources.confine(self.weights.source, self.folders)
        download, files = self._hub_source.download(self.folders), self.weights.files
        here = {f.name: held.path for f in files if (held := self.holdings.get(f))}
        present = {
            path.name: path.resolve()
            for path in download.contents()
            if path not in download.unfinished_files()
        }
        has_only_ours = present == here and set(download.expected) <= {f.name for f in files}
        return download if has_only_ours else copy

    def _fetch_all(self, missing: list[WeightFile], download: DownloadFolder) -> None:
        wanted, folder = self._hub_source, download.path
        can_download = wanted is not None and wanted.repo != sources.STARTER_REPO
        hub = HubOrigin(HUGGING_FACE, wanted) if wanted and can_download else None

        def needed() -> int:
            return sum(
                file.size - held_bytes(file, folder) for file in self.holdings.lacks(missing)
            )

        with contextlib.ExitStack() as stack:
            offers = stack.enter_context(self.exchange.mailbox())
            choice = OriginChoice(
                self.weights, hub, self.exchange, offers, self.limits, self._report
            )
            if needed():  # nothing is cleared for files that cannot be had
                choice.wait_for_one(missing[0], needed())
            name = repr(shorten(self.weights.source))
            stack.enter_context(self.disk.reserved(name, folder, needed, self._progress))
            download.expect([file.name for file in missing])
            for file in missing:
                self._fetch_file(file, download, choice)
        self._report(at_once=True)

    def _fetch_file(self, file: WeightFile, download: DownloadFolder, choice: OriginChoice) -> None:
        target = download.path / file.name
        if os.path.lexists(target) and target not in download.own_files():
            raise SetupError(f"{target} has changed since tokenroom fetched it. Move or delete it.")
        with contextlib.closing(PartialFile(file, download.path, self._progress)) as partial:
            self._partial = partial
            partial.catch_up()
            choice.note_progress()
            self._fill(partial, file, choice)
            partial.sync()
        stamp = Stamp.of(partial.path)
        download.keep(partial.path, target)
        if stamp is not None:
            self.holdings.add(HashedFile(target.resolve(), stamp, file.sha256))
        self._partial, self._done = None, self._done + file.size
        log.info("weights_fetched", file=str(target), origin=self._origin and self._origin.name)

    def _fill(self, partial: PartialFile, file: WeightFile, choice: OriginChoice) -> None:
        """Fetch and repair until the file has the library's SHA-256, or no origin is left."""
        writers: set[Origin | None] = {None} if partial.size else set()  # None: an earlier run
        while partial.size < file.size or not partial.is_right:
            if partial.size == file.size and writers:
                log.warning("weights_wrong", file=file.name, origins=[o.name for o in writers if o])
                for writer in filter(None, writers):
                    # A box gets a second chance, because a repair costs little.
                    is_to_blame = len(writers) == 1 and isinstance(writer, HubOrigin)
                    choice.note_wrong_file(writer, file, is_to_blame=is_to_blame)
                writers.clear()
                self._repaired_to = {}
                choice.note_progress()
            self._origin = origin = choice.wait_for_one(file, self._left_bytes)
            self._report(at_once=True)
            size = partial.size
            try:
                if size < file.size:
                    self._append(partial, file, origin, choice)
                elif isinstance(origin, BoxOrigin):
                    self._repair(partial, file, origin, choice)
                    writers.add(origin)
                else:
                    partial.empty()
            except SetupError as error:
                choice.note_failure(origin, error)
            if partial.size > size:
                writers.add(origin)
        for writer in filter(None, writers):
            writer.wrong_files = 0  # so an earlier wrong file was another origin's fault

    def _append(
        self, partial: PartialFile, file: WeightFile, origin: Origin, choice: OriginChoice
    ) -> None:
        """Fetch from an origin until the file is whole, or another one seems better."""
        since: tuple[float, int] | None = None  # the clock starts with the first block
        with contextlib.closing(origin.blocks(file, partial.size, file.size)) as blocks:
            for block in filter(None, blocks):
                partial.append(block)
                choice.note_progress(origin)
                self._report()
                now = time.monotonic()
                since = since or (now, partial.size)
                if (elapsed_s := now - since[0]) >= self.limits.copy_trial_s:
                    origin.bytes_per_s = (partial.size - since[1]) / elapsed_s
                    since = now, partial.size
                    if choice.should_leave(origin, file, self._left_bytes):
                        return

    def _repair(
        self, partial: PartialFile, file: WeightFile, origin: BoxOrigin, choice: OriginChoice
    ) -> None:
        """Fetch again only the ranges in which our file differs from another box's."""
        task = f"Repairing {file.name} from {origin.name}"
        for start in range(self._repaired_to.get(origin, 0), file.size, _REPAIRED_RANGE):
            end = min(start + _REPAIRED_RANGE, file.size)
            self._progress(task, start, file.size)
            if origin.hash_of(file, start, end - start) != partial.hash_of(start, end - start):
                with contextlib.closing(origin.blocks(file, start, end)) as blocks:
                    position = start
                    for block in blocks:
                        partial.overwrite(position, block)
                        position += len(block)
                        self._progress(task, position, file.size)
            self._repaired_to = {origin: end}
            choice.note_progress()

    def _build_starter(self) -> None:
        """No box has the starter model, and the hub has only what it is built from."""
        source, size = self.weights.source, self.weights.size + _STARTER_BUILD_BYTES
        self.transfer = Transfer(source=source, origin=HUGGING_FACE, total=self.weights.size)
        with self.disk.reserved(repr(source), self.folders.own, lambda: size, self._progress):
            sources.obtain(source, self.folders, self._progress)
        if self._find_here():
            raise SetupError(
                "The starter model as this box builds it differs from the library's. "
                "Start a box that has it, or add it to the library again."
            )

    @property
    def _left_bytes(self) -> int:
        return self.weights.size - self._done - (self._partial.size if self._partial else 0)

    def _report(self, *, at_once: bool = False) -> None:
        now, origin, weights = time.monotonic(), self._origin, self.weights
        if not at_once and now - self._reported_at < POLL_S / 2:
            return
        self._reported_at, done = now, weights.size - self._left_bytes
        self.transfer = Transfer(
            source=weights.source,
            origin=origin.name if origin else "",
            done=done,
            total=weights.size,
            bytes_per_s=int(origin.bytes_per_s or 0) if origin else 0,
        )
        name = weights.parts[0].name
        if origin is None:
            self._progress(f"Looking for {name}", 0, 0)
        else:
            verb = "Copying" if isinstance(origin, BoxOrigin) else "Downloading"
            self._progress(f"{verb} {name} from {origin.name}", done, weights.size)
