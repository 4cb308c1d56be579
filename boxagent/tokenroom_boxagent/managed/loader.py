"""The managed cards: what runs on them at the start, and the operator's loads and unloads."""

import asyncio
import contextlib
import re
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.name_check import check_load
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.inventory import Inventory
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_preparer import LaunchPreparer
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import RequestCancelledError, SetupError
from tokenroom_protocol.identity import Holder

T = TypeVar("T")

_STARTER = (sources.STARTER_NAME, sources.STARTER_SOURCE)
_GPU_NUMBERS = re.compile(r"[\d, ]+")


@dataclass(frozen=True)
class _Fetch:
    """The part of a load that `unload` can stop."""

    model: str
    gpu: str | None
    task: asyncio.Task[Any]


class ModelLoader:
    def __init__(
        self,
        box: Box,
        builds: BuildSelector,
        seats: RunningEngines,
        assignment: CardAssignment,
        launcher: LaunchPreparer,
        store: PinStore,
        inventory: Inventory,
    ) -> None:
        self._box = box
        self._builds = builds
        self._seats = seats
        self._assignment = assignment
        self._launcher = launcher
        self._store = store
        self._inventory = inventory
        self._saving = asyncio.Lock()
        self._unsaved_starter: ManagedEngine | None = None
        self._fetches: list[_Fetch] = []

    async def start(
        self, flags: list[tuple[str, str]], progress: Progress, *, is_starter: bool
    ) -> None:
        """RunningEngines the --model flags, and the saved pins whose cards the flags leave free."""
        saved = [pin for pin in self._store.pins if pin.engine is None]
        self._assignment.make_room_for(saved, len(flags))
        flags = [flag for flag in flags if "=".join(flag) not in {pin.replaces for pin in saved}]
        if len(flags) > (count := len(self._assignment.layout.cards)):
            raise SetupError(
                f"There are {len(flags)} models for {count} cards, and a card holds one. "
                "Drop a --model, or add CPU cards with --cpu-cards."
            )
        for name, source in flags:
            with contextlib.suppress(SetupError):  # a full disk must not keep it from serving
                await run_in_thread(self._store.remember_files, name, source)
        for name, source in flags:
            pin = _placed(Pin(model=name, source=source), self._assignment.for_flag(name, saved))
            seat = self._seat(pin, progress)
            seat.flag, seat.names_card = f"{name}={source}", False
            self._seats.open(seat)
            self._unsaved_starter = seat if is_starter else None
        for pin in saved:
            if taken := self._assignment.seats_on(pin.devices):
                why = f"Its card is taken by {taken[0].pin.model!r} for now."
                self._box.notify(NoticeKind.PIN, pin.model, why)
            else:
                self._seats.open(self._seat(pin, progress))

    async def load(
        self, pin: Pin, gpu: str | None, progress: Progress, holders: Iterable[Holder]
    ) -> str:
        """`holders` are the cards of other boxes that serve this name."""
        if gpu is not None and not _GPU_NUMBERS.fullmatch(gpu) and self._builds.current is None:
            self._assignment.for_load(pin.model, gpu)  # a mistyped name must not fetch an engine
        async with self._inventory.reserved(pin):
            await self._launcher.check_sources(pin)
            usable = await self._stoppable(pin.model, gpu, self._builds.choose(progress))
            place = self._assignment.for_load(pin.model, gpu)
            with self._seats.claim(place.keys):
                old = self._assignment.only_tenant(place)
                overruled = old and (old.flag or old.pin.replaces)
                strict = not pin.allow_spill
                pin = _placed(pin, place).model_copy(update={"replaces": overruled})
                check = partial(check_load, self._box, pin.model, place.gpu, elsewhere=holders)
                if old and old.pin.starts_like(pin) and old.card.state == CardState.READY:
                    warning = check(old.card.identity)
                    return f"{await self._amend(old, pin)} {warning}".rstrip()
                freed = old.memory_bytes if old else 0
                preparing = self._launcher.prepare(
                    pin, place, usable.build, progress, freed_bytes=freed, strict=strict
                )
                new = self._seat(pin, progress)
                new.launch = launch = await self._stoppable(pin.model, place.gpu, preparing)
                warning = check(launch.identity)
                new.names_card = gpu is not None or old is not None
                await self._seats.swap(old, new, progress)
                new.names_card = True
                await self._save(new.pin, old)
        card = new.card
        ready = (
            f"{pin.model!r} is ready on card {card.gpu}, with a context of {card.engine_model.ctx}."
        )
        return f"{ready} {warning}".rstrip()

    def abandon_fetch(self, model: str | None, gpu: str | None) -> str | None:
        """Ends a load that has not touched its card yet."""
        for fetch in self._fetches:
            if model in (None, fetch.model) and gpu in (None, fetch.gpu):
                fetch.task.cancel()
                return f"The load of {fetch.model!r} was stopped."
        return None

    async def unload(self, seat: ManagedEngine, progress: Progress) -> str:
        with self._seats.claim(self._assignment.keys_of(seat.pin.devices)):
            async with self._saving:
                has_flag = seat.flag is not None and seat is not self._unsaved_starter
                if seat.flag is None:
                    await run_in_thread(self._store.change, drop=[seat.pin])
                if seat is self._unsaved_starter:
                    self._unsaved_starter = None
            await self._seats.close(seat, progress)
        again = " Its --model flag brings it back at the next start." if has_flag else ""
        if not has_flag and (seat.pin.model, seat.pin.source) == _STARTER:
            again = " `up` brings it back at a start with nothing else to serve."
        return f"{seat.pin.model!r} is unloaded from card {seat.card.gpu}.{again}"

    async def _stoppable(self, model: str, gpu: str | None, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        self._fetches.append(fetch := _Fetch(model, gpu, task))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._fetches.remove(fetch)
        if task.cancelled():
            raise RequestCancelledError(f"The load of {model!r} was stopped by `unload`.")
        return task.result()

    async def _amend(self, seat: ManagedEngine, pin: Pin) -> str:
        if seat.pin == pin:
            return f"{pin.model!r} is already ready on card {seat.card.gpu}."
        await self._save(pin, seat)
        seat.pin, seat.flag, seat.names_card = pin, None, True
        seat.card.options = self._box.options_for(pin.model, pin)
        return f"{pin.model!r} is pinned anew on card {seat.card.gpu}, without a reload."

    async def _save(self, pin: Pin, old: ManagedEngine | None) -> None:
        try:
            async with self._saving:
                if old is self._unsaved_starter:
                    self._unsaved_starter = None
                await self._save_starter()
                dropped = [p for p in self._store.pins if self._assignment.overlap(p, pin.devices)]
                await run_in_thread(self._store.change, drop=dropped, add=pin)
            await run_in_thread(self._store.remember_files, pin.model, pin.source)
        except SetupError as error:
            raise SetupError(f"{pin.model!r} serves, but only until a restart. {error}") from None
        for earlier in dropped:
            if old is None or earlier != old.pin:
                why = f"The pin of {earlier.model!r}, which was set aside on that card, is gone."
                self._box.notify(NoticeKind.SWAP, pin.model, why)

    async def _save_starter(self) -> None:
        """Pins the starter if it is still serving: `up` adds it only to a box without pins."""
        seat = self._unsaved_starter
        if seat is not None and seat in self._seats.all and seat.card.state != CardState.FAILED:
            seat.names_card = True
            await run_in_thread(self._store.change, drop=[], add=seat.pin)
            seat.flag = self._unsaved_starter = None

    def _seat(self, pin: Pin, progress: Progress) -> ManagedEngine:
        card = self._box.new_card(pin.model, *self._assignment.label(pin), pin.source)
        card.options = self._box.options_for(pin.model, pin)
        return ManagedEngine(pin, card, self._prepare, progress)

    async def _prepare(self, seat: ManagedEngine) -> Launch:
        """Runs in the seat's own task: at the start, and after a change of build."""
        usable = await self._builds.choose(seat.progress)
        place = self._place_again(seat)
        seat.card.gpu, seat.card.gpu_name = place.gpu, place.name
        return await self._launcher.prepare(seat.pin, place, usable.build, seat.progress)

    def _place_again(self, seat: ManagedEngine) -> DeviceGroup:
        """The build decides which cards there are, so a seat that named none may have to move."""
        if seat.names_card:
            return self._assignment.layout.place(seat.pin.devices)
        place = self._assignment.for_flag(seat.pin.model, self._store.pins, moving=seat)
        seat.pin = _placed(seat.pin, place)
        return place


def _placed(pin: Pin, place: DeviceGroup) -> Pin:
    """A pin on a GPU always says whether it may spill, and one on the CPU never does."""
    allow_spill = None if place.is_cpu else bool(pin.allow_spill)
    return pin.model_copy(update={"devices": place.keys, "allow_spill": allow_spill})
