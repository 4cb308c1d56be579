"""Chooses the card for a model that names none, and knows which seat holds which card."""

import re
from collections.abc import Iterable

from tokenroom_boxagent.builds.search import UsableBuild
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.update import BusyError
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.device_group import CardLayout, DeviceGroup, NoSuchCardError, key_of
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import shorten


class CardAssignment:
    def __init__(
        self,
        monitor: HardwareMonitor,
        builds: BuildSelector,
        seats: RunningEngines,
        cpu_cards: int | None,
    ) -> None:
        self._monitor = monitor
        self._builds = builds
        self._seats = seats
        self._cpu_cards = cpu_cards
        self._least_cpu_cards = self._flags = 0

    @property
    def layout(self) -> CardLayout:
        return self.layout_on(self._builds.current)

    def layout_on(self, usable: UsableBuild | None) -> CardLayout:
        # A CPU card stays for as long as a model has it, even if a new build finds a GPU.
        seated = [seat.pin for seat in self._seats.with_arriving if seat.launch or seat.names_card]
        return CardLayout(
            self._monitor.latest,
            usable,
            self._cpu_cards,
            least_cpu_cards=max(self._least_cpu_cards, _cpu_cards_of(seated)),
            flags=self._flags,
        )

    def make_room_for(self, saved: list[Pin], flags: int) -> None:
        """Without --cpu-cards, there are as many CPU cards as the pins and the flags need."""
        self._least_cpu_cards, self._flags = _cpu_cards_of(saved), flags

    def for_flag(
        self, model: str, saved: list[Pin], moving: ManagedEngine | None = None
    ) -> DeviceGroup:
        """The model's own saved card if that is free, else an empty one, else any free one."""
        layout = self.layout
        owners = {key: pin.model for pin in saved for key in self.keys_of(pin.devices)}
        own = self.keys_of(moving.pin.devices) if moving else set()
        free = [
            key
            for key in map(key_of, layout.cards)
            if (key in own or key not in self._seats.changing)
            and all(seat is moving for seat in self.seats_on([key]))
        ]
        if not free:
            raise NoSuchCardError(
                f"No card is free for it. There are: {layout.names}. Add one with --cpu-cards."
            )
        return layout.place([min(free, key=lambda k: (owners.get(k) != model, k in owners))])

    def for_load(self, model: str, gpu: str | None) -> DeviceGroup:
        """Unnamed, it is the model's present card, else the first empty one, else the only one."""
        layout, usable = self.layout, self._builds.current
        if gpu is not None:
            return layout.named(gpu)
        cards = layout.preferred or layout.cards
        if usable and usable.build.variant is None and not usable.devices:
            # Nobody has told the user that their own build finds no GPU. The refusal will.
            cards = layout.unusable or cards
        own = [seat.pin.devices for seat in self._seats.all if seat.pin.model == model]
        keys = [(key_of(device),) for device in cards]
        empty = [k for k in keys if not self.seats_on(k) and k[0] not in self._seats.changing]
        choices = own or empty[:1] or keys
        if len(choices) != 1:
            raise NoSuchCardError(f"Say which card with --gpu. There are: {layout.names}.")
        return layout.place(choices[0])

    def keys_of(self, names: Iterable[str]) -> set[str]:
        return set(map(self.layout.key_for, names))

    def overlap(self, pin: Pin, names: Iterable[str]) -> bool:
        return bool(self.keys_of(pin.devices) & self.keys_of(names))

    def seats_on(self, names: Iterable[str]) -> list[ManagedEngine]:
        keys = self.keys_of(names)
        return [seat for seat in self._seats.with_arriving if self.overlap(seat.pin, keys)]

    def only_tenant(self, place: DeviceGroup) -> ManagedEngine | None:
        tenants = self.seats_on(place.keys)
        for seat in tenants:
            if seat not in self._seats.all:
                raise BusyError("that card")
            if self.keys_of(seat.pin.devices) != set(place.keys):
                raise BadRequestError(
                    f"Card {place.gpu} overlaps card {seat.card.gpu}, which holds "
                    f"{seat.pin.model!r}. Unload that first."
                )
        return tenants[0] if tenants else None

    def label(self, pin: Pin) -> tuple[str, str]:
        """The number and the name under which reports show a pin's card."""
        try:
            place = self.layout.place(pin.devices)
        except BadRequestError:
            return shorten(",".join(pin.devices)), "missing"
        return place.gpu, place.name

    def card_name(self, gpu: str) -> str:
        """As reports spell it, whether it was given by UUID or in another order."""
        try:
            return self.layout.named(gpu).gpu
        except BadRequestError:
            return gpu


def _cpu_cards_of(pins: list[Pin]) -> int:
    keys = [key for pin in pins for key in pin.devices if re.fullmatch(r"cpu\d{0,2}", key)]
    return max((int(key[3:] or 0) + 1 for key in keys), default=0)
