"""The managed cards: what runs on them at the start, and the operator's changes."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tokenroom_boxagent.box import Box
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.inventory import Inventory
from tokenroom_boxagent.files.work import Progress, off_loop
from tokenroom_boxagent.hardware.survey import Sensors
from tokenroom_boxagent.managed.launcher import EngineOptions, Launcher
from tokenroom_boxagent.managed.leftovers import Leftovers
from tokenroom_boxagent.managed.llama import Launch
from tokenroom_boxagent.managed.places import Place, key_of
from tokenroom_boxagent.managed.seat import Seat
from tokenroom_boxagent.pins import Pin, PinStore
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import Device, NoticeKind
from tokenroom_protocol.errors import BadRequestError, ModelError, RequestCancelledError, SetupError
from tokenroom_protocol.text import shorten

_STARTER = (sources.STARTER_NAME, sources.STARTER_SOURCE)


class ManagedCards:
    def __init__(
        self,
        box: Box,
        sensors: Sensors,
        options: EngineOptions,
        store: PinStore,
        inventory: Inventory,
        leftovers: Leftovers,
        group: asyncio.TaskGroup,
    ) -> None:
        self.seats: list[Seat] = []
        self._box = box
        self._sensors = sensors
        self._launcher = Launcher(box, sensors, options)
        self._store = store
        self._inventory = inventory
        self._leftovers = leftovers
        self._group = group
        self._changing: set[str] = set()
        self._saving = asyncio.Lock()
        self._unsaved_starter: Seat | None = None
        self._fetching: list[tuple[Pin, asyncio.Task[Launch]]] = []

    @property
    def devices(self) -> list[Device]:
        return self._sensors.latest.cards(self._launcher.options.cpu_cards)

    def running_pins(self) -> list[Pin]:
        return [seat.pin for seat in self.seats]

    async def start(
        self, flags: list[tuple[str, str]], progress: Progress, *, is_starter: bool
    ) -> None:
        """Seats the --model flags, and the saved pins whose cards the flags leave free."""
        saved = [pin for pin in self._store.pins if pin.engine is None]
        options = self._launcher.options
        if options.cpu_cards is None:
            keys = [key for pin in saved for key in pin.devices if re.fullmatch(r"cpu\d{0,2}", key)]
            implied = [int(key[3:] or 0) + 1 for key in keys]
            implied += [] if self._sensors.latest.gpus else [len(flags)]
            self._launcher.options = replace(options, cpu_cards=max(implied, default=0) or None)
        flags = [flag for flag in flags if "=".join(flag) not in {pin.replaces for pin in saved}]
        if len(flags) > len(self.devices):
            raise SetupError(
                f"There are {len(flags)} models for {len(self.devices)} cards, and a card holds "
                "one. Drop a --model, or add CPU cards with --cpu-cards."
            )
        for name, source in flags:
            with contextlib.suppress(SetupError):  # a full disk must not keep it from serving
                await off_loop(partial(self._store.remember_files, name, source))
        owners = {key: pin.model for pin in saved for key in pin.devices}
        free = [key_of(device) for device in self.devices]
        for name, source in flags:
            # Its own saved card if it has one, else an empty one, else any.
            key = min(free, key=lambda k: (owners.get(k) != name, k in owners))
            free.remove(key)
            pin = Pin(model=name, source=source, devices=(key,))
            self._open(seat := self._seat(pin, progress, flag=f"{name}={source}"))
            self._unsaved_starter = seat if is_starter else None
        for pin in saved:
            if taken := self._seats_on(pin.devices):
                why = f"Its card is taken by {taken[0].pin.model!r} for now."
                self._box.notify(NoticeKind.PIN, pin.model, why)
            else:
                self._open(self._seat(pin, progress))

    def place_for(self, model: str, gpu: str | None) -> Place:
        """Unnamed, it is the model's present card, else the first empty one, else the only one."""
        if gpu is not None:
            return Place.named([name.strip() for name in gpu.split(",")], self.devices)
        own = [seat.pin.devices for seat in self.seats if seat.pin.model == model]
        keys = [(key_of(device),) for device in self.devices]
        empty = [k for k in keys if not self._seats_on(k) and not self._changing.intersection(k)]
        choices = own or empty[:1] or keys
        if len(choices) != 1:
            offered = ", ".join(device.id for device in self.devices) or "none"
            raise BadRequestError(f"Say which card with --gpu. There are: {offered}.")
        return Place.named(list(choices[0]), self.devices)

    async def load(self, pin: Pin, place: Place, progress: Progress, *, strict: bool) -> str:
        with self._claim(place.keys):
            old = self._only_tenant(place)
            overruled = old and (old.flag or old.pin.replaces)
            pin = pin.model_copy(update={"devices": place.keys, "replaces": overruled})
            new = self._seat(pin, lambda *_: None)
            async with self._inventory.reserved(pin):
                if old and old.pin.starts_like(pin) and old.card.state == CardState.READY:
                    return await self._amend(old, pin)
                new.launch = await self._prepare(pin, place, progress, old, strict)
                await self._swap(old, new, progress)
                await self._save(pin, old)
        ctx = new.card.facts.ctx
        return f"{pin.model!r} is ready on card {place.gpu}, with a context of {ctx}."

    async def _amend(self, seat: Seat, pin: Pin) -> str:
        if seat.pin == pin:
            return f"{pin.model!r} is already ready on card {seat.card.gpu}."
        await self._save(pin, seat)
        seat.pin, seat.flag = pin, None
        seat.card.options = self._box.options_for(pin.model, pin)
        return f"{pin.model!r} is pinned anew on card {seat.card.gpu}, without a reload."

    async def _save(self, pin: Pin, old: Seat | None) -> None:
        try:
            async with self._saving:
                if old is self._unsaved_starter:
                    self._unsaved_starter = None
                await self._save_starter()
                dropped = self._saved_on(pin.devices)
                await off_loop(partial(self._store.change, drop=dropped, add=pin))
            await off_loop(partial(self._store.remember_files, pin.model, pin.source))
        except SetupError as error:
            raise SetupError(f"{pin.model!r} serves, but only until a restart. {error}") from None
        for earlier in dropped:
            if old is None or earlier != old.pin:
                why = f"The pin of {earlier.model!r}, which was set aside on that card, is gone."
                self._box.notify(NoticeKind.SWAP, pin.model, why)

    async def _save_starter(self) -> None:
        """Pins the starter if it is still serving: `up` adds it only to a box without pins."""
        seat = self._unsaved_starter
        if seat is not None and seat in self.seats and seat.card.state != CardState.FAILED:
            await off_loop(partial(self._store.change, drop=[], add=seat.pin))
            seat.flag = self._unsaved_starter = None

    def card_name(self, gpu: str) -> str:
        """As reports spell it, whether it was given by UUID or in another order."""
        try:
            return self.place_for("", gpu).gpu
        except BadRequestError:
            return gpu

    def abandon_fetch(self, model: str | None, gpu: str | None) -> str | None:
        """Ends a load that has not touched its card yet."""
        for pin, task in self._fetching:
            if model in (None, pin.model) and gpu in (None, self._label(pin)[0]):
                task.cancel()
                return f"The load of {pin.model!r} was stopped."
        return None

    async def unload(self, seat: Seat, progress: Progress) -> str:
        with self._claim(seat.pin.devices):
            async with self._saving:
                has_flag = seat.flag is not None and seat is not self._unsaved_starter
                if seat.flag is None:
                    await off_loop(partial(self._store.change, drop=[seat.pin]))
                if seat is self._unsaved_starter:
                    self._unsaved_starter = None
            await self._close(seat, CardState.UNLOADING, progress)
            self._remove(seat)
        again = " Its --model flag brings it back at the next start." if has_flag else ""
        if not has_flag and (seat.pin.model, seat.pin.source) == _STARTER:
            again = " `up` brings it back at a start with nothing else to serve."
        return f"{seat.pin.model!r} is unloaded from card {seat.card.gpu}.{again}"

    @contextlib.contextmanager
    def _claim(self, keys: tuple[str, ...]) -> Iterator[None]:
        if self._changing.intersection(keys):
            raise BadRequestError("Another command is changing that card. Wait for it to end.")
        self._changing.update(keys)
        try:
            yield
        finally:
            self._changing.difference_update(keys)

    def _seats_on(self, keys: tuple[str, ...]) -> list[Seat]:
        return [seat for seat in self.seats if set(seat.pin.devices) & set(keys)]

    def _saved_on(self, keys: tuple[str, ...]) -> list[Pin]:
        return [pin for pin in self._store.pins if set(pin.devices) & set(keys)]

    def _only_tenant(self, place: Place) -> Seat | None:
        tenants = self._seats_on(place.keys)
        for seat in tenants:
            if set(seat.pin.devices) != set(place.keys):
                raise BadRequestError(
                    f"Card {place.gpu} overlaps card {seat.card.gpu}, which holds "
                    f"{seat.pin.model!r}. Unload that first."
                )
        return tenants[0] if tenants else None

    async def _prepare(
        self, pin: Pin, place: Place, progress: Progress, old: Seat | None, strict: bool
    ) -> Launch:
        freed = old.memory_bytes if old else 0
        work = self._launcher.prepare(pin, place, progress, freed=freed, strict=strict)
        self._fetching.append(entry := (pin, task := asyncio.create_task(work)))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._fetching.remove(entry)
        if task.cancelled():
            raise RequestCancelledError(f"The load of {pin.model!r} was stopped by `unload`.")
        return task.result()

    async def _swap(self, old: Seat | None, new: Seat, progress: Progress) -> None:
        """The old card stays listed to the end, so that its waiting requests survive a rollback."""
        renewal = old is not None and old.pin.model == new.pin.model
        if not renewal:
            self._box.add_card(new.card)
        if old is not None:
            await self._close(
                old, CardState.RESTARTING if renewal else CardState.UNLOADING, progress
            )
        progress(f"Loading {new.pin.model}", 0, 0)
        self._run(new)
        await self._box.until(lambda: new.card.state != CardState.LOADING)
        if new.card.state != CardState.FAILED:
            if old is not None:
                self._remove(old)
                why = f"It took the place of {old.pin.model!r} on card {new.card.gpu}."
                self._box.notify(NoticeKind.SWAP, new.pin.model, why)
            if renewal:
                self._box.add_card(new.card)
            self.seats.append(new)
            return
        failure = f"{new.pin.model!r} did not load: {new.card.fault.rstrip('.')}."
        await new.stop()
        if not renewal:
            self._box.remove_card(new.card)
        raise ModelError(f"{failure} {await self._restore(old, progress)}" if old else failure)

    async def _restore(self, seat: Seat, progress: Progress) -> str:
        progress(f"Bringing back {seat.pin.model}", 0, 0)
        seat.card.set_state(CardState.RESTARTING)
        seat.card.close_as(None)
        self._run(seat)
        await self._box.until(lambda: seat.card.state in (CardState.READY, CardState.FAILED))
        if seat.card.state == CardState.FAILED:
            return f"{seat.pin.model!r} did not come back either: {seat.card.fault}"
        return f"{seat.pin.model!r} is back."

    async def _close(self, seat: Seat, shown_as: CardState, progress: Progress) -> None:
        seat.card.close_as(shown_as)
        if seat.card.in_flight:
            progress(f"Letting the requests on {seat.pin.model} finish", 0, 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._box.limits.drain_s):
                await seat.card.traffic.idle()
        await seat.stop()

    def _label(self, pin: Pin) -> tuple[str, str]:
        try:
            place = Place.named(list(pin.devices), self.devices)
        except BadRequestError:
            return shorten(",".join(pin.devices)), "missing"
        return place.gpu, place.name

    def _seat(self, pin: Pin, progress: Progress, flag: str | None = None) -> Seat:
        async def prepare() -> Launch:
            await self._sensors.read()
            place = Place.named(list(pin.devices), self.devices)
            seat.card.gpu, seat.card.gpu_name = place.gpu, place.name
            return await self._launcher.prepare(pin, place, progress)

        seat = Seat(
            pin, self._box.new_card(pin.model, *self._label(pin), pin.source), prepare, flag
        )
        seat.card.options = self._box.options_for(pin.model, pin)
        return seat

    def _open(self, seat: Seat) -> None:
        self.seats.append(seat)
        self._box.add_card(seat.card)
        self._run(seat)

    def _run(self, seat: Seat) -> None:
        seat.task = self._group.create_task(seat.keep(self._box.limits, self._leftovers))

    def _remove(self, seat: Seat) -> None:
        self.seats.remove(seat)
        self._box.remove_card(seat.card)
