"""Chooses a card for each model, and finds the engines that hold a card."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.update import BusyError
from tokenroom_boxagent.builds.whisper import WhisperBuild
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.device_group import CardLayout, DeviceGroup, NoSuchCardError, key_of
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import shorten


@dataclass
class CardAssignment:
    monitor: HardwareMonitor
    builds: BuildSelector
    engines: RunningEngines
    cpu_cards: int | None
    """The user's --cpu-cards."""
    _least_cpu_cards: int = 0
    _flags: int = 0

    @property
    def layout(self) -> CardLayout:
        return self.layout_on(self.builds.current)

    def layout_on(self, build: Build | None) -> CardLayout:
        # A CPU card stays for as long as a model has it, even if a new build finds a GPU.
        placed = [
            engine.pin
            for engine in self.engines.including_starting
            if engine.launch or engine.has_fixed_card
        ]
        return CardLayout(
            self.monitor.latest,
            build,
            self.cpu_cards,
            least_cpu_cards=max(self._least_cpu_cards, _cpu_cards_of(placed)),
            flags=self._flags,
        )

    def count_cpu_cards(self, saved: list[Pin], flags: int) -> None:
        """Note how many CPU cards the pins and flags need, in case --cpu-cards is unset."""
        self._least_cpu_cards, self._flags = _cpu_cards_of(saved), flags

    def for_flag(
        self,
        model: str,
        saved: list[Pin],
        moving: ManagedEngine | None = None,
        build: Build | None = None,
    ) -> DeviceGroup:
        """Choose a free card for a --model flag: its saved one, else one without a saved pin."""
        layout = self.layout_on(build or self.builds.current)
        alone = [pin for pin in saved if not pin.beside]
        owners = {key: pin.model for pin in alone for key in layout.keys_of(pin.devices)}
        own = layout.keys_of(moving.pin.devices) if moving else set()
        free = [
            key
            for key in map(key_of, layout.cards)
            if (key in own or key not in self.engines.claims.by_commands)
            and all(engine is moving or engine.shares_card for engine in self.engines_on([key]))
        ]
        if not free:
            raise NoSuchCardError(
                f"No card is free for it. There are: {layout.names}. Add one with --cpu-cards."
            )
        return layout.group_of([min(free, key=lambda k: (owners.get(k) != model, k in owners))])

    def for_load(self, pin: Pin, gpu: str | None, build: Build | None = None) -> DeviceGroup:
        """Return the card `gpu`, else the model's own, the first without a pin, or the only one.

        For a pin that is to share a card, the only card with pins comes before an empty one.
        """
        layout = self.layout_on(build := build or self.builds.current)
        if gpu is not None:
            return layout.named(gpu)
        cards = layout.preferred or layout.cards
        if build and build.is_own and not build.devices and not isinstance(build, WhisperBuild):
            # The user's own build finds no GPU. Choose one anyway, so that the refusal says so.
            cards = layout.unusable or cards
        pins = [engine.pin for engine in self.engines.all if not engine.is_from_library]
        own = [other.devices for other in pins if other.model == pin.model]
        keys = [(key_of(device),) for device in cards]
        unpinned = [
            k for k in keys if not self.pinned_on(k) and k[0] not in self.engines.claims.by_commands
        ]
        gives_back = self.engines.box.gives_back
        unpinned.sort(key=lambda k: (gives_back(layout.group_of(k).gpu), bool(self.engines_on(k))))
        shared = list({other.devices for other in pins}) if pin.beside else []
        choices = own or shared or unpinned[:1] or keys
        if len(choices) != 1:
            raise NoSuchCardError(f"Say which card with --gpu. There are: {layout.names}.")
        return layout.group_of(choices[0])

    def overlap(self, pin: Pin, names: Collection[str]) -> bool:
        return bool(self.layout.keys_of(pin.devices) & self.layout.keys_of(names))

    def engines_on(self, names: Collection[str]) -> list[ManagedEngine]:
        return [e for e in self.engines.including_starting if self.overlap(e.pin, names)]

    def pinned_on(self, names: Collection[str]) -> list[ManagedEngine]:
        return [engine for engine in self.engines_on(names) if not engine.is_from_library]

    def engine_to_replace(self, pin: Pin, group: DeviceGroup) -> ManagedEngine | None:
        """Return the pin that a load onto this group replaces. Raise if that is unclear."""
        holders = self.pinned_on(group.keys)
        for engine in holders:
            if engine not in self.engines.all:
                raise BusyError("that card")
            if self.layout.keys_of(engine.pin.devices) != set(group.keys):
                raise BadRequestError(
                    f"Card {group.gpu} overlaps card {engine.card.gpu}, which holds "
                    f"{engine.pin.model!r}. Unload that first."
                )
        same_name = [engine for engine in holders if engine.pin.model == pin.model]
        if same_name or pin.beside or len(holders) <= 1:
            return next(iter(same_name if same_name or pin.beside else holders), None)
        names = shorten(" and ".join(repr(engine.pin.model) for engine in holders), 600)
        raise BadRequestError(
            f"Card {group.gpu} is shared by {names}. Add --beside to join them, or unload them."
        )

    def memory_held_on(self, group: DeviceGroup) -> int:
        """Return the bytes that a load onto this group would free by replacing its engines."""
        engines, keys = self.engines_on(group.keys), set(group.keys)
        return sum(e.memory_bytes for e in engines if self.layout.keys_of(e.pin.devices) <= keys)

    def label(self, pin: Pin) -> tuple[str, str]:
        """Return the number and the name under which reports show a pin's card."""
        try:
            group = self.layout.group_of(pin.devices)
        except BadRequestError:
            return shorten(",".join(pin.devices)), "missing"
        return group.gpu, group.name

    def card_name(self, gpu: str) -> str:
        """Spell a card as reports do, even if it was given by UUID or in another order."""
        try:
            return self.layout.named(gpu).gpu
        except BadRequestError:
            return gpu


def _cpu_cards_of(pins: list[Pin]) -> int:
    keys = [key for pin in pins for key in pin.devices if re.fullmatch(r"cpu\d{0,2}", key)]
    return max((int(key[3:] or 0) + 1 for key in keys), default=0)
