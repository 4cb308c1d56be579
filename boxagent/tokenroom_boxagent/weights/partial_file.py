"""A file that is being fetched. It bears a hidden name until its SHA-256 is right."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO

from tokenroom_boxagent.files.download_folder import partial_name
from tokenroom_boxagent.files.hashing import hash_rest
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.weights import WeightFile


def partial_path(file: WeightFile, folder: Path) -> Path:
    """A download by `load` uses the same name, so that each can go on with the other's part."""
    return folder / partial_name(file.name, file.sha256)


def held_bytes(file: WeightFile, folder: Path) -> int:
    try:
        return min(partial_path(file, folder).lstat().st_size, file.size)
    except FileNotFoundError:
        return 0


class PartialFile:
    """Hashes what is appended. Nothing but the bytes is stored, so a kill loses no state."""

    def __init__(self, file: WeightFile, folder: Path, progress: Progress) -> None:
        self.path = partial_path(file, folder)
        self._file = file
        self._progress = progress
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._content: BinaryIO = os.fdopen(descriptor, "r+b")
        self.size = self._content.truncate(held_bytes(file, folder))
        self._digest: hashlib._Hash | None = None

    def close(self) -> None:
        self._content.close()

    @property
    def is_right(self) -> bool:
        return self.catch_up().hexdigest() == self._file.sha256

    def catch_up(self) -> "hashlib._Hash":
        """Hash what is there already, unless that is done."""
        if self._digest is None:
            self._content.seek(0)
            self._digest = hash_rest(self._content, f"Checking {self._file.name}", self._progress)
        return self._digest

    def append(self, block: bytes) -> None:
        self.catch_up().update(block)
        self.size += self._content.write(block)

    def hash_of(self, start: int, length: int) -> bytes:
        self._content.flush()
        return hashlib.sha256(os.pread(self._content.fileno(), length, start)).digest()

    def overwrite(self, start: int, block: bytes) -> None:
        self._digest = None
        self._content.seek(start)
        self._content.write(block)

    def empty(self) -> None:
        self._digest = None
        self.size = self._content.truncate(0)

    def sync(self) -> None:
        self._content.flush()
        os.fsync(self._content.fileno())
