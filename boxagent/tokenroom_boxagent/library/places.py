"""Finds the cards that library models may use, and how much memory each has for them."""

import psutil

from tokenroom_boxagent.managed.device_group import DeviceGroup, key_of
from tokenroom_boxagent.managed.launch_planner import SPARE_RAM_BYTES, spare_gpu_bytes
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_protocol.limits import MIB


class Places:
    def __init__(self, loader: ModelLoader, *, has_attached_engines: bool) -> None:
        self._loader = loader
        self._has_attached_engines = has_attached_engines
        self._capacities: dict[str, int] = {}

    def all(self) -> dict[str, DeviceGroup]:
        """Return the cards without a pin, by their names in reports."""
        loader, layout = self._loader, self._loader.assignment.layout
        # An attached engine has the cards' memory, unless the operator has set ours up too.
        if loader.box.is_draining or (self._has_attached_engines and loader.builds.current is None):
            return {}
        running = loader.engines.including_starting
        pins = loader.store.pins + [e.pin for e in running if e.card.unpinned_mib is None]
        pinned = layout.keys_of(name for pin in pins for name in pin.devices)
        keys = map(key_of, layout.preferred or layout.cards)
        groups = (layout.group_of([key]) for key in keys if key not in pinned)
        return {group.gpu: group for group in groups if not loader.box.rest_of(group.gpu)}

    def residents(self, group: DeviceGroup) -> list[ManagedEngine]:
        return self._loader.assignment.engines_on(group.keys)

    def is_claimed(self, group: DeviceGroup) -> bool:
        """A box that is stopping counts as busy, so that requests wait a little for its return."""
        return self._loader.box.is_closed or self._loader.engines.claims.is_claimed(group.keys)

    def is_settled(self, group: DeviceGroup) -> bool:
        """Return whether the card's free memory is what its residents leave."""
        is_starting = any(not engine.card.warm for engine in self.residents(group))
        return group.gpu in self.all() and not is_starting and not self.is_claimed(group)

    def fingerprint(self, group: DeviceGroup) -> object:
        """Return a value that changes whenever an engine may have started or ended on the card."""
        warm = [engine for engine in self.residents(group) if engine.card.warm]
        return self._loader.engines.claims.count(group.keys), warm

    def held_bytes(self, group: DeviceGroup) -> int:
        return sum(engine.memory_bytes for engine in self.residents(group))

    def capacity_mib(self, group: DeviceGroup) -> int:
        """Return the last reading. Each new one would change the heartbeat."""
        if group.gpu not in self._capacities:
            self._capacities[group.gpu] = self._read_capacity_mib(group)
        return self._capacities[group.gpu]

    async def refresh(self, gpu: str) -> None:
        """Read a card's memory again. No engine may be starting or stopping on it meanwhile."""
        assignment = self._loader.assignment
        if gpu in self.all() and not self.all()[gpu].is_cpu:
            await assignment.monitor.read(max_age_s=0)
            if assignment.layout.lacks_readings:
                await self._loader.builds.refresh_devices()
        if group := self.all().get(gpu):
            self._capacities[gpu] = self._read_capacity_mib(group)

    def _read_capacity_mib(self, group: DeviceGroup) -> int:
        """Return the free memory and that of the residents, less what must stay free."""
        if group.is_cpu:  # the CPU cards share one memory
            memory, cards = psutil.virtual_memory(), [g for g in self.all().values() if g.is_cpu]
            free = min(memory.available + sum(map(self.held_bytes, cards)), memory.total)
            return max(free - SPARE_RAM_BYTES, 0) // max(len(cards), 1) // MIB
        device = group.devices[0]
        free = min((device.memory_free or 0) + self.held_bytes(group), device.memory_total or 0)
        return max(free - spare_gpu_bytes(), 0) // MIB
