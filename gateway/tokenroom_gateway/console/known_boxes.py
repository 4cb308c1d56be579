"""Remembers the room's boxes in a file, so that a restart of the bridge hides no lost box."""

import asyncio
import time
from pathlib import Path

import structlog
from pydantic import BaseModel, FiniteFloat, ValidationError

from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.overview import (
    MOST_GONE_BOXES,
    REMEMBER_GONE_S,
    BoxLoad,
    CardLoad,
    GoneBox,
    Overview,
)

log = structlog.get_logger()

_FILE, _VERSION = "known-boxes.toml", 1
_SAVE_EVERY_S = 60
_KEPT_FIELDS = {"model", "gpu", "gpu_name", "ctx"}


class _Sighting(BaseModel):
    node: str
    at: FiniteFloat
    """When the box was last online, in seconds since 1970."""
    cards: list[CardLoad]


class _File(BaseModel):
    box: list[_Sighting] = []


class KnownBoxes:
    def __init__(self, home: Path) -> None:
        self._path = home / _FILE
        self._seen: dict[str, _Sighting] = {}
        self._online: dict[str, list[CardLoad]] = {}
        self._changed = asyncio.Event()
        self._is_read = asyncio.Event()
        self._saved_at = 0.0

    async def run(self) -> None:
        """Read the file, and then keep it current until cancelled."""
        try:
            self._seen = {seen.node: seen for seen in await asyncio.to_thread(self._read)}
            self._is_read.set()
            while True:
                await self._changed.wait()
                self._changed.clear()
                content = _File(box=list(self._seen.values())).model_dump(exclude_defaults=True)
                await asyncio.to_thread(storage.write_toml, self._path, _VERSION, content)
        except SetupError as error:  # the gateway serves without the file
            log.warning("known_boxes_not_saved", reason=error.message)
            self._is_read.set()
            await asyncio.Event().wait()

    async def lost(self, overview: Overview | None) -> list[GoneBox]:
        """Note the bridge's boxes, and return the known ones that are neither online nor asleep."""
        await self._is_read.wait()
        now, before = time.time(), self._online
        self._online = {}
        if overview is not None:
            for gone in overview.gone:
                at = now - gone.gone_ms / 1000
                self._seen[gone.node] = _Sighting(node=gone.node, at=at, cards=_cards_of(gone))
            self._online = {box.node: _cards_of(box) for box in overview.awake if box.online}
            for sleeper in overview.asleep:
                if sleeper.fault:  # it is lost once the bridge gives up on it
                    self._online[sleeper.node] = _cards_of(sleeper)
                elif self._seen.pop(sleeper.node, None):
                    self._changed.set()
            for node, cards in self._online.items():
                self._seen[node] = _Sighting(node=node, at=now, cards=cards)
        absent = [seen for node, seen in self._seen.items() if node not in self._online]
        recent = [seen for seen in absent if now - seen.at < REMEMBER_GONE_S]
        recent = sorted(recent, key=lambda seen: seen.at)[-MOST_GONE_BOXES:]
        self._seen = {n: self._seen[n] for n in self._online} | {s.node: s for s in recent}
        if self._online != before or (self._online and now - self._saved_at > _SAVE_EVERY_S):
            self._saved_at = now
            self._changed.set()
        return [
            GoneBox(
                node=seen.node,
                online=False,
                cards=seen.cards,
                gone_ms=round(max(now - seen.at, 0) * 1000),
            )
            for seen in recent
        ]

    def _read(self) -> list[_Sighting]:
        try:
            return _File.model_validate(storage.read_toml(self._path, _VERSION)).box
        except (storage.DamagedFileError, ValidationError):
            return []  # the next save rebuilds it


def _cards_of(box: BoxLoad) -> list[CardLoad]:
    return [CardLoad(**card.model_dump(include=_KEPT_FIELDS)) for card in box.cards]
