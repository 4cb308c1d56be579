"""A versioned SQLite file. Each use blocks, and reopens the file in case it was replaced."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenroom_protocol.errors import SetupError


class LaterFormatError(SetupError):
    """The file is from a later release."""


FILE_ERRORS = (OSError, sqlite3.Error, LaterFormatError, ValueError, OverflowError)


@dataclass(frozen=True)
class SqliteFile:
    path: Path
    version: int
    schema: tuple[str, ...]
    wait_s: float

    @contextlib.contextmanager
    def changing(self) -> Iterator[sqlite3.Connection]:
        """Yield one transaction, and create the file if need be. A failure changes nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        with self._opened() as database:
            database.execute("BEGIN IMMEDIATE")
            if not self._has_tables(database):
                for statement in (*self.schema, f"PRAGMA user_version = {self.version}"):
                    database.execute(statement)
            yield database
            database.execute("COMMIT")

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection | None]:
        """Yield None if nothing has been stored yet."""
        if not self.path.exists():
            yield None
            return
        with self._opened() as database:
            yield database if self._has_tables(database) else None

    def _opened(self) -> contextlib.closing[sqlite3.Connection]:
        database = sqlite3.connect(self.path, timeout=self.wait_s, isolation_level=None)
        return contextlib.closing(database)  # closing rolls back what is not committed

    def _has_tables(self, database: sqlite3.Connection) -> bool:
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > self.version:
            raise LaterFormatError(
                f"{self.path} has format version {found} but this release reads {self.version}. "
                "Upgrade tokenroom, or move the file away to count afresh."
            )
        return bool(found)


def reason_of(error: Exception) -> str:
    """Describe an error without the file's path, because callers of the API read it too."""
    if isinstance(error, LaterFormatError):
        return "the file is from a later release."
    return f"{getattr(error, 'strerror', None) or error}."
