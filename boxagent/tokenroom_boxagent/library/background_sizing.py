"""Keeps the cards' readings fresh, and sizes the models on disk before they are asked for."""

import asyncio
import time
from dataclasses import dataclass

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.library.failures import Failures
from tokenroom_boxagent.library.fetches import Fetches, no_progress
from tokenroom_boxagent.library.places import Places
from tokenroom_boxagent.library.sizing import Sizer, chats
from tokenroom_boxagent.managed.device_group import DeviceGroup

_HEARTBEATS_PER_READING = 30


@dataclass
class BackgroundSizing:
    box: Box
    places: Places
    sizer: Sizer
    fetches: Fetches
    failures: Failures

    async def run(self) -> None:
        """Run until cancelled."""
        heartbeat_s, read_at = self.box.limits.heartbeat_s, time.monotonic()
        while True:
            await asyncio.sleep(heartbeat_s / 4 if self.sizer.entries else heartbeat_s)
            if not self.sizer.entries:
                continue
            if reads := time.monotonic() - read_at >= _HEARTBEATS_PER_READING * heartbeat_s:
                read_at = time.monotonic()
            for group in self.places.all().values():
                if reads and self.places.is_settled(group):
                    await self.places.refresh(group.gpu)
                await self._size_models_for(group)

    async def _size_models_for(self, group: DeviceGroup) -> None:
        # The small ones come first, because a chat model's context leaves room for them.
        for entry in sorted(self.sizer.entries.values(), key=chats):
            is_due = self.sizer.is_due(entry, group) and self.fetches.has_files(entry)
            if not is_due or self.failures.blocks(entry.model, group.gpu):
                continue
            if self.places.is_settled(group):
                # A "does not fit" holds until the reading grows, so that reading must be of now.
                await self.places.refresh(group.gpu)
            if self.places.is_settled(group):
                with self.failures.recording(entry, group.gpu):
                    await self.sizer.size(entry, group, no_progress)
                self.box.announce_change()
