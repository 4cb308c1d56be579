"""Decides whether a box has been idle for long enough to sleep, and says why if not."""

import time
from collections.abc import Callable, Sequence

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.hardware.machine_use import MachineUse
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common import lan

_LONGEST_READING_S = 30


class Idleness:
    def __init__(
        self,
        box: Box,
        after_s: float,
        relay_hosts: Sequence[str],
        hardware: HardwareMonitor,
        is_fetching: Callable[[], bool],
    ) -> None:
        self._box, self._after_s, self._relay_hosts = box, after_s, relay_hosts
        self._hardware = hardware
        self._is_fetching = is_fetching
        self._use = MachineUse(box.limits.sleep_busy_percent)
        self._read_at = self._used_at = time.monotonic()

    @property
    def has_work(self) -> bool:
        box = self._box
        is_loading = any(card.is_loading and not box.gives_back(card.gpu) for card in box.cards)
        return is_loading or self._is_fetching() or any(card.busy for card in box.cards)

    async def may_sleep(self) -> bool:
        """Call it about once per heartbeat. It keeps `Box.stays_awake` up to date."""
        box, now = self._box, time.monotonic()
        if self.has_work:
            box.note_activity()
        is_due = now - max(box.active_at, self._used_at) >= self._after_s
        if not is_due and now - self._read_at < min(self._after_s / 2, _LONGEST_READING_S):
            return False
        since, self._read_at = self._read_at, now
        reason = await self._machine_use()
        if reason:
            self._used_at = now
        # The box's own answers keep the machine busy too, and are no news.
        box.stays_awake = reason if box.active_at < since else None
        return is_due and not reason

    async def _machine_use(self) -> str | None:
        if await run_in_thread(lambda: any(map(lan.is_this_machine, self._relay_hosts))):
            return "this machine hosts the hub"
        if self._box.is_draining:
            return "it is drained"
        if self._box.yielded:
            return "another program has a GPU"
        return await run_in_thread(self._use.read, (await self._hardware.read()).gpus)
