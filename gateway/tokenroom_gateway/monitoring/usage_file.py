"""Stores usage in SQLite. Each call blocks, and reopens the file in case it was replaced."""

import contextlib
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenroom_protocol.errors import SetupError

USAGE_FILE = "usage.sqlite"
COUNTS = ("requests", "errors", "prompt_tokens", "cached_tokens", "completion_tokens")

RowKey = tuple[str, str, str]
"""The day as YYYY-MM-DD, the model and the key's name."""
UsageRows = dict[RowKey, list[int]]
"""The numbers are in the order of COUNTS."""

_VERSION = 1
_CREATE = f"""
    CREATE TABLE usage (
        day TEXT NOT NULL, model TEXT NOT NULL, key TEXT NOT NULL,
        {", ".join(f"{name} INTEGER NOT NULL" for name in COUNTS)},
        PRIMARY KEY (day, model, key)
    ) WITHOUT ROWID"""
# Adds rather than sets, so that gateways can share the file.
_ADD = f"""
    INSERT INTO usage VALUES (?, ?, ?{", ?" * len(COUNTS)})
    ON CONFLICT (day, model, key)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in COUNTS)}"""
_WHERE = "WHERE day >= :since AND (:key IS NULL OR key = :key)"
_BY_DAY = f"SELECT day, model, key, {', '.join(COUNTS)} FROM usage {_WHERE}"
_BY_MODEL = f"""
    SELECT min(day), model, '', {", ".join(f"total({name})" for name in COUNTS)}
    FROM usage {_WHERE} GROUP BY model"""


class LaterFormatError(SetupError):
    """The file is from a later release."""


class UsageFile:
    """The usage file. A call that fails with an OSError or an sqlite3.Error changes nothing."""

    def __init__(self, home: Path, wait_s: float) -> None:
        self.path = home / USAGE_FILE
        self._wait_s = wait_s

    def add(self, rows: Mapping[RowKey, Sequence[int]]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        with self._opened() as database:
            database.execute("BEGIN IMMEDIATE")
            if not self._has_table(database):
                database.execute(_CREATE)
                database.execute(f"PRAGMA user_version = {_VERSION}")
            database.executemany(_ADD, [(*row_key, *counts) for row_key, counts in rows.items()])
            database.execute("COMMIT")

    def read(self, since: str, key: str | None, *, by_model: bool) -> UsageRows:
        """Return the rows from a day on. With `by_model`, a model has one, under its first day."""
        if not self.path.exists():
            return {}
        with self._opened() as database:
            if not self._has_table(database):
                return {}
            rows = database.execute(
                _BY_MODEL if by_model else _BY_DAY, {"since": since, "key": key}
            )
            return {
                (day, model, name): list(map(int, counts)) for day, model, name, *counts in rows
            }

    def _opened(self) -> contextlib.closing[sqlite3.Connection]:
        database = sqlite3.connect(self.path, timeout=self._wait_s, isolation_level=None)
        return contextlib.closing(database)  # closing rolls back what is not committed

    def _has_table(self, database: sqlite3.Connection) -> bool:
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > _VERSION:
            raise LaterFormatError(
                f"{self.path} has format version {found} but this release reads {_VERSION}. "
                "Upgrade tokenroom, or move the file away to count afresh."
            )
        return bool(found)
