"""Makes sure that a transfer has room, and clears unused downloads to make it. All of it blocks."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import structlog

from tokenroom_boxagent.cards.pins import PINS_FILE, PinStore
from tokenroom_boxagent.files import removal, sources, verified_source
from tokenroom_boxagent.files.download_folder import SPARE_BYTES, DownloadFolder
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()


@dataclass(frozen=True)
class Usage:
    """What the box needs its files for, at one moment."""

    sources: list[str]
    """Those of the pins, the running engines and the loads."""
    kept: list[Path]
    """The files of kept library entries and of running transfers."""
    in_library: list[Path]


class DiskSpace:
    def __init__(self, folders: ModelFolders, limits: Limits, usage: Callable[[], Usage]) -> None:
        self._folders = folders
        self._limits = limits
        self._usage = usage
        self._promised: list[Callable[[], int]] = []
        self._deciding = threading.Lock()

    @contextlib.contextmanager
    def reserved(
        self, name: str, folder: Path, needed: Callable[[], int], progress: Progress
    ) -> Iterator[None]:
        """Make room for a transfer, or raise. Others leave it the bytes that it still needs."""
        with self._deciding:
            folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(folder).free - sum(other() for other in self._promised)
            if needed() and (short := needed() + SPARE_BYTES - free) > 0:
                clearable = self._clear(short, folder, progress)
                if clearable < short:
                    raise SetupError(
                        f"{name} needs {_in_words(needed() + SPARE_BYTES)}, but "
                        f"{self._folders.own} has {_in_words(max(free, 0))} free, and unused "
                        f"downloads hold {_in_words(clearable)}. Make room, or set "
                        "TOKENROOM_MODEL_DIR to a larger disk."
                    )
            self._promised.append(needed)
        try:
            yield
        finally:
            with self._deciding:
                self._promised.remove(needed)

    def _clear(self, short: int, target: Path, progress: Progress) -> int:
        """Delete enough downloads to free `short` bytes, or none. Return what they hold."""
        chosen: list[tuple[DownloadFolder, list[Path], int]] = []
        total = 0
        with contextlib.ExitStack() as held:
            for download in self._unused_downloads(target):
                if total >= short:
                    break
                with contextlib.suppress(BadRequestError, SetupError, OSError):  # it is in use
                    paths = removal.lock_for_deleting(download, held, progress, timeout_s=1)
                    # Deleting a link frees nothing.
                    if size := removal.sizes([p for p in paths if not p.is_symlink()])[0]:
                        chosen.append((download, paths, size))
                        total += size
            if total < short:
                return total
            for download, paths, size in reversed(chosen):
                if total - size >= short:  # a later, larger one has made it needless
                    total -= size
                else:
                    download.delete(paths)
                    log.info("download_cleared", folder=str(download.path), bytes=size)
        return total

    def _unused_downloads(self, target: Path) -> list[DownloadFolder]:
        """List the downloads on the target's disk that may go, in the order in which they do."""
        usage, folders = self._usage(), self._folders
        used = [*usage.kept, *self._pinned_by_any_box(), target.resolve()]
        used += _locations(usage.sources, folders)
        used_at: dict[Path, float] = {}
        for source in verified_source.recorded(folders):
            for path in source.real_paths(folders):
                used_at[path.parent] = max(used_at.get(path.parent, 0), source.used_at(folders))
        # A load follows `obtain`, and may not have claimed its files yet.
        now, hold_s = time.time(), self._limits.weights_hold_s
        used += [folder for folder, when in used_at.items() if 0 <= now - when < hold_s]
        busy = {*used, *(path.parent for path in used)}
        in_library = {path.parent for path in usage.in_library}
        ranked = []
        for download in removal.recorded_downloads(folders).values():
            with contextlib.suppress(OSError):  # another box has just deleted it
                folder, stat = download.path.resolve(), download.path.stat()
                if folder not in busy and stat.st_dev == target.stat().st_dev:
                    rank = folder in in_library, used_at.get(folder, stat.st_mtime)
                    ranked.append((rank, download))
        return [download for _, download in sorted(ranked, key=lambda pair: pair[0])]

    def _pinned_by_any_box(self) -> list[Path]:
        """Boxes of one home share the model folder, and one that is stopped locks nothing."""
        folders, paths = self._folders, []
        for file in folders.state.parent.glob(f"*/{PINS_FILE}") if folders.state else ():
            theirs = ModelFolders(folders.own, folders.others, file.parent)
            with contextlib.suppress(SetupError):
                paths += _locations([s for pin in PinStore(file).pins for s in pin.sources], theirs)
        return paths


def _locations(names: list[str], folders: ModelFolders) -> list[Path]:
    paths = []
    for source in names:
        with contextlib.suppress(SetupError):  # a malformed source has no files
            paths += sources.locations(source, folders)
    return paths


def _in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 10**9 else f"{size / 1e6:.0f} MB"
