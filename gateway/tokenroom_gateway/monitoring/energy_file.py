"""Stores the boxes' energy by day, apart from the usage file, which older releases still read."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tokenroom_gateway.monitoring.sqlite_file import SqliteFile

ENERGY_FILE = "energy.sqlite"
MOST_METERS = 10_000

_VERSION = 1
_SCHEMA = (
    """CREATE TABLE energy (
        day TEXT NOT NULL, node TEXT NOT NULL, joules INTEGER NOT NULL, PRIMARY KEY (day, node)
    ) WITHOUT ROWID""",
    # How far each meter has been counted. A replaced row gets the highest rowid.
    """CREATE TABLE meters (
        node TEXT NOT NULL, meter TEXT NOT NULL, joules INTEGER NOT NULL, PRIMARY KEY (node, meter)
    )""",
)
_COUNTED = "SELECT total(joules) FROM meters WHERE node = ? AND meter = ?"
_ADD = """
    INSERT INTO energy VALUES (?, ?, ?)
    ON CONFLICT (day, node) DO UPDATE SET joules = joules + excluded.joules"""
_FORGET_OLDEST = """
    DELETE FROM meters WHERE rowid IN (
        SELECT rowid FROM meters ORDER BY rowid DESC LIMIT -1 OFFSET ?
    )"""


class Reading(NamedTuple):
    """What a box's meter showed on a day."""

    day: str
    node: str
    meter: str
    joules: int


class EnergyRow(NamedTuple):
    day: str
    node: str
    joules: int


class EnergyFile:
    def __init__(self, home: Path, wait_s: float) -> None:
        self.path = home / ENERGY_FILE
        self._file = SqliteFile(self.path, _VERSION, _SCHEMA, wait_s)

    def add(self, readings: Iterable[Reading]) -> None:
        """Add what is new in each reading. So one may come twice, late, or by two gateways."""
        with self._file.changing() as database:
            for day, node, meter, joules in readings:
                (counted,) = database.execute(_COUNTED, (node, meter)).fetchone()
                if joules > counted:
                    database.execute(_ADD, (day, node, joules - int(counted)))
                    database.execute("REPLACE INTO meters VALUES (?, ?, ?)", (node, meter, joules))
            database.execute(_FORGET_OLDEST, (MOST_METERS,))

    def read(self, since: str) -> list[EnergyRow]:
        query = "SELECT day, node, joules FROM energy WHERE day >= ? ORDER BY day, node"
        with self._file.reading() as database:
            rows = database.execute(query, (since,)) if database else ()
            return [EnergyRow(day, node, int(joules)) for day, node, joules in rows]
