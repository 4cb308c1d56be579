"""Follows the boxes' energy meters, and saves their readings off the event loop."""

import asyncio
import contextlib
import os
from datetime import UTC, datetime
from pathlib import Path

import structlog

from tokenroom._room_backend import RoomBackend
from tokenroom_gateway.monitoring.energy_file import MOST_METERS, EnergyFile, EnergyRow, Reading
from tokenroom_gateway.monitoring.sqlite_file import FILE_ERRORS, reason_of
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import Overview

log = structlog.get_logger()

_POLL_HEARTBEATS = 60  # as often as a box's reading changes

_Readings = dict[tuple[str, str], Reading]
"""By node and meter."""


class EnergyRecorder:
    """It asks the bridge nothing, and makes no file, until `note` has once been shown a meter.

    A meter counts from its box's start, so to find it late loses nothing.
    """

    def __init__(self, room: RoomBackend, home: Path, limits: Limits) -> None:
        self._room = room
        self._limits = limits
        self._file = EnergyFile(home, limits.usage_lock_s)
        self._latest: _Readings = {}
        self._unsaved: _Readings = {}
        self._has_meters = asyncio.Event()
        self._saving = asyncio.Lock()
        self._fault: str | None = None

    def note(self, overview: Overview) -> None:
        """Take the readings in an overview that was fetched for any purpose."""
        day, earlier = datetime.now(UTC).date().isoformat(), self._latest
        self._latest = {
            (box.node, energy.meter): Reading(day, box.node, energy.meter, energy.joules)
            for box in (*overview.gone, *overview.boxes)
            if (energy := box.energy)
        }
        for key, reading in self._latest.items():
            has_room = key in self._unsaved or len(self._unsaved) < MOST_METERS
            if reading.joules and reading != earlier.get(key) and has_room:
                self._unsaved[key] = reading
        if self._latest:
            self._has_meters.set()

    async def run(self) -> None:
        """Poll and save until cancelled, and then save once more."""
        try:
            if not await asyncio.to_thread(os.path.exists, self._file.path):
                await self._has_meters.wait()
            while True:
                await self._save()
                await asyncio.sleep(_POLL_HEARTBEATS * self._limits.heartbeat_s)
                with contextlib.suppress(TokenroomError):
                    if overview := await self._room.overview():
                        self.note(overview)
        finally:
            if self._unsaved:
                with contextlib.suppress(*FILE_ERRORS):  # the boxes' meters still have it
                    self._file.add(self._unsaved.values())

    async def read(self, since: str) -> tuple[list[EnergyRow], str | None]:
        """Return the energy from a day on, and a warning if the file has a fault."""
        await self._save()
        try:
            rows = await asyncio.to_thread(self._file.read, since)
        except FILE_ERRORS as error:
            return [], f"The energy used cannot be read: {reason_of(error)}"
        return rows, self._fault and f"The energy used is not being saved: {self._fault}"

    async def _save(self) -> None:
        async with self._saving:
            if not (batch := dict(self._unsaved)):
                return
            try:
                await asyncio.to_thread(self._file.add, batch.values())
            except FILE_ERRORS as error:
                if self._fault is None:
                    fix = "Free the disk, or mend the file or move it away."
                    path = str(self._file.path)
                    log.warning("energy_not_saved", file=path, reason=reason_of(error), fix=fix)
                self._fault = reason_of(error)
                return
            self._unsaved = {key: r for key, r in self._unsaved.items() if r != batch.get(key)}
            self._fault = None
