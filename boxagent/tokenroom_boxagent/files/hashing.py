"""Computes a file's SHA-256, and notes how the file looked so that a later change shows."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB

_REPORT_BYTES = 32 * MIB


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp | None":
        """Return the stamp of a path or a descriptor, or None if it cannot be read."""
        try:
            stat = os.stat(file)  # noqa: PTH116 (takes a descriptor too)
        except OSError:
            return None
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ino)


@dataclass(frozen=True)
class HashedFile:
    path: Path
    stamp: Stamp
    sha256: str

    @property
    def is_unchanged(self) -> bool:
        return Stamp.of(self.path) == self.stamp


def hash_file(path: Path, progress: Progress) -> HashedFile:
    with path.open("rb") as file:
        stamp = Stamp.of(file.fileno())
        sha256 = hash_rest(file, f"Checking {path.name}", progress).hexdigest()
    if stamp is None or Stamp.of(path) != stamp:
        raise SetupError(f"{path} is still being written. Try again when it is whole.")
    return HashedFile(path, stamp, sha256)


def hash_rest(file: BinaryIO, task: str, progress: Progress) -> "hashlib._Hash":
    """Hash an open file from its position to its end."""
    digest, size, done = hashlib.sha256(), os.fstat(file.fileno()).st_size, 0
    while block := file.read(MIB):
        digest.update(block)
        done += len(block)
        if done % _REPORT_BYTES == 0:
            progress(task, done, size)
    return digest
