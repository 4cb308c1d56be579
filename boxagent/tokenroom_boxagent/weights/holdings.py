"""Knows which file on this box has which SHA-256. Each file is hashed only once."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenroom_boxagent.files import search
from tokenroom_boxagent.files.hashing import HashedFile, Stamp, hash_file
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.system.threads import Progress
from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.weights import WeightFile

INDEX_FILE, _VERSION = "hashes.toml", 1
_REPORT_EVERY_S = 0.2

Listing = dict[int, list[Path]]
"""The files that may hold weights, by their size."""


class Holdings:
    """`get` and `lacks` do no I/O. All else blocks, and may run in several threads at once."""

    def __init__(self, folders: ModelFolders, limits: Limits) -> None:
        self._folders = folders
        self._limits = limits
        self._index_path = folders.state / INDEX_FILE if folders.state else None
        self._index = self._read_index()
        self._held: dict[str, HashedFile] = {}
        """By SHA-256: the files that were there, unchanged, when we last looked."""
        self._hashing: set[Path] = set()
        self._changing = threading.Condition()
        self._saving = threading.Lock()

    def get(self, file: WeightFile) -> HashedFile | None:
        held = self._held.get(file.sha256)
        return held if held and held.stamp.size == file.size else None

    def lacks(self, files: Iterable[WeightFile]) -> list[WeightFile]:
        return [file for file in files if self.get(file) is None]

    def check(self, files: Iterable[WeightFile]) -> None:
        """Forget those of the files that have changed or vanished."""
        for file in files:
            if (held := self.get(file)) and not held.is_unchanged:
                with self._changing:
                    if self._held.get(held.sha256) is held:
                        del self._held[held.sha256]

    def listing(self) -> Listing:
        by_size: Listing = {}
        for path in search.weight_files(self._folders, self._limits):
            if stamp := Stamp.of(path):
                by_size.setdefault(stamp.size, []).append(path)
        return by_size

    def recall(self, files: Iterable[WeightFile], listing: Listing) -> None:
        """Look for the files among those that have been hashed before."""
        for file in self.lacks(files):
            for path in listing.get(file.size, ()):
                if (known := self._recall(path)) and known.sha256 == file.sha256:
                    self._hold(known)
                    break

    def find(self, files: Iterable[WeightFile], listing: Listing, progress: Progress) -> None:
        """Look for the files, and hash any that have the right size."""
        self.recall(files, listing)
        for file in self.lacks(files):
            paths = listing.get(file.size, [])
            # Ollama and Hugging Face name a file by its SHA-256.
            for path in sorted(
                paths, key=lambda p: (file.sha256 not in p.name, p.name != file.name)
            ):
                with contextlib.suppress(SetupError, OSError):  # being written, or unreadable
                    if self.hash(path, progress).sha256 == file.sha256:
                        break

    def hash(self, path: Path, progress: Progress) -> HashedFile:
        path = Path(os.path.realpath(path))
        with self._turn_to_hash(path, progress):
            if known := self._recall(path):
                self._hold(known)
                return known
            hashed = hash_file(path, progress)
            self.add(hashed)
            return hashed

    def add(self, file: HashedFile) -> None:
        """Remember a file whose content has just been hashed."""
        self._hold(file)
        with self._saving:
            self._index = {p: f for p, f in self._index.items() if f.is_unchanged} | {
                file.path: file
            }
            entries = {str(path): [*f.stamp, f.sha256] for path, f in self._index.items()}
            # Without the index, the files are only hashed again at the next start.
            with contextlib.suppress(SetupError):
                if self._index_path:
                    storage.write_toml(self._index_path, _VERSION, {"files": entries})

    def _hold(self, file: HashedFile) -> None:
        earlier = self._held.get(file.sha256)
        if earlier is None or not earlier.is_unchanged:  # a pin may rely on the earlier one
            with self._changing:
                self._held[file.sha256] = file

    def _recall(self, path: Path) -> HashedFile | None:
        known = self._index.get(path)
        return known if known and known.is_unchanged else None

    @contextlib.contextmanager
    def _turn_to_hash(self, path: Path, progress: Progress) -> Iterator[None]:
        """Wait until no other thread is hashing this file."""
        with self._changing:
            while path in self._hashing:
                progress(f"Checking {path.name}", 0, 0)
                self._changing.wait(_REPORT_EVERY_S)
            self._hashing.add(path)
        try:
            yield
        finally:
            with self._changing:
                self._hashing.remove(path)
                self._changing.notify_all()

    def _read_index(self) -> dict[Path, HashedFile]:
        try:
            saved = storage.read_toml(self._index_path, _VERSION) if self._index_path else {}
            return {
                Path(path): HashedFile(Path(path), Stamp(*stamp), str(sha256))
                for path, (*stamp, sha256) in saved.get("files", {}).items()
            }
        except (SetupError, AttributeError, TypeError, ValueError):
            return {}
