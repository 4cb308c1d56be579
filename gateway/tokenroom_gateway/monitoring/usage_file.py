"""Stores usage in SQLite. Each call blocks, and reopens the file in case it was replaced."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenroom_gateway.monitoring.sqlite_file import SqliteFile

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


class UsageFile:
    """The usage file. A call that fails with an OSError or an sqlite3.Error changes nothing."""

    def __init__(self, home: Path, wait_s: float) -> None:
        self.path = home / USAGE_FILE
        self._file = SqliteFile(self.path, _VERSION, (_CREATE,), wait_s)

    def add(self, rows: Mapping[RowKey, Sequence[int]]) -> None:
        with self._file.changing() as database:
            database.executemany(_ADD, [(*row_key, *counts) for row_key, counts in rows.items()])

    def read(self, since: str, key: str | None, *, by_model: bool) -> UsageRows:
        """Return the rows from a day on. With `by_model`, a model has one, under its first day."""
        with self._file.reading() as database:
            if database is None:
                return {}
            rows = database.execute(
                _BY_MODEL if by_model else _BY_DAY, {"since": since, "key": key}
            )
            return {
                (day, model, name): list(map(int, counts)) for day, model, name, *counts in rows
            }
