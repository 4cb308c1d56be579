"""This machine as the operator sees it: managed cards, attached engines and model files."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.attached.attachment import Attachment
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.builds.search import BuildOptions
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files.inventory import Inventory
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.device_group import NoSuchCardError
from tokenroom_boxagent.managed.engines import ManagedEngines
from tokenroom_boxagent.managed.launch_planner import EngineOptions
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import BoxDetail, CardFit, NoticeKind, Order
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS

log = structlog.get_logger()

PINS_FILE = "pins.toml"


@dataclass(frozen=True)
class ControllerOptions:
    state_folder: Path
    builds: BuildOptions
    engine: EngineOptions
    models: list[tuple[str, str]]
    attached: list[EngineSpec]
    is_starter: bool = False
    """Whether `models` is the starter model, which nobody asked for by a flag."""


@dataclass(frozen=True)
class _SavedState:
    pins: PinStore
    pid_file: PidFile
    ownerships: dict[str, Ownership]
    """By engine address."""


@contextlib.asynccontextmanager
async def running_controller(
    box: Box, options: ControllerOptions, progress: Progress
) -> AsyncIterator["BoxController"]:
    """Starts what is pinned. The block must run until it is cancelled, which stops it all."""
    with contextlib.ExitStack() as held:
        await _take_folder(box, options.state_folder, held)
        saved = await run_in_thread(_open_state, options)
        monitor = await run_in_thread(HardwareMonitor, box.limits.list_timeout_s / 2)
        async with asyncio.TaskGroup() as group:
            host = BoxController(box, options, saved, monitor, group)
            await host.start(options, progress)
            yield host


async def _take_folder(box: Box, folder: Path, held: contextlib.ExitStack) -> None:
    try_lock = partial(locks.try_lock_state, folder, held)
    if not await run_in_thread(try_lock):
        reason = f"Another box on this machine is already called {box.node!r}."
        log.warning("box_waiting", reason=reason, fix="give this one a name with --node")
        while not await run_in_thread(try_lock):  # noqa: ASYNC110 (another process)
            await asyncio.sleep(box.limits.heartbeat_s)


def _open_state(options: ControllerOptions) -> _SavedState:
    """Reads the box's files, and ends the engines that a crash left behind."""
    folder = options.state_folder
    pins, pid_file = PinStore(folder / PINS_FILE), PidFile(folder / "engines.toml")
    pid_file.reap()
    ownerships = {spec.address: Ownership(folder, spec.address) for spec in options.attached}
    return _SavedState(pins, pid_file, ownerships)


class BoxController:
    def __init__(
        self,
        box: Box,
        options: ControllerOptions,
        saved: _SavedState,
        monitor: HardwareMonitor,
        group: asyncio.TaskGroup,
    ) -> None:
        self._box = box
        self._drain_order: object = None
        self._draining = False
        self._group = group
        self._store = store = saved.pins
        self._monitor = monitor
        self._inventory = Inventory(options.engine.model_folder, store)
        builds = BuildSelector(
            options.builds,
            options.state_folder,
            monitor,
            box.limits,
            partial(box.notify, NoticeKind.ENGINE, "llama-server"),
        )
        self.managed = ManagedEngines(
            box, monitor, builds, options.engine, store, self._inventory, saved.pid_file, group
        )
        is_only = len(options.attached) == 1 and not options.models and not store.pins
        self._attachments = [
            Attachment(
                box,
                spec,
                store,
                monitor,
                saved.ownerships[spec.address],
                self._taken,
                is_only=is_only,
            )
            for spec in options.attached
        ]

    async def start(self, options: ControllerOptions, progress: Progress) -> None:
        await self.managed.start(options.models, progress, is_starter=options.is_starter)
        for attachment in self._attachments:
            self._group.create_task(attachment.run())
        for pin in self._store.pins:
            if pin.engine not in (None, *(spec.address for spec in options.attached)):
                why = f"Its engine {pin.engine} is not attached."
                self._box.notify(NoticeKind.PIN, pin.model, why)

    @property
    def has_asked_engines(self) -> bool:
        return all(attachment.was_contacted for attachment in self._attachments)

    async def detail(self) -> BoxDetail:
        hardware, stored = await asyncio.gather(
            self._monitor.read(), self._inventory.unused(self.managed.running_pins())
        )
        return BoxDetail(
            cpu=hardware.cpu,
            devices=self.managed.devices(),
            build=self.managed.builds.detail(),
            cards=[card.detail() for card in self._box.cards],
            engines=[attachment.detail() for attachment in self._attachments],
            notices=list(self._box.notices),
            stored=stored,
            draining=self._draining,
            heartbeat_s=self._box.limits.heartbeat_s,
        )

    async def load(self, order: Order, progress: Progress) -> str:
        if order.model is None or order.source is None or len(order.model) > NAME_CHARS:
            raise BadRequestError(
                f"A load needs a source, and a name of up to {NAME_CHARS} letters."
            )
        pin, holders = Pin.ordered(order.model, order.source, order), order.holders or ()
        for attachment in self._attachments:
            has_it = any(other.model == order.model for other in attachment.pins)
            if attachment.gpu == order.gpu or (order.gpu is None and has_it):
                return await attachment.pin(pin, progress, holders)
        try:
            pin = pin.model_copy(update={"allow_spill": order.allow_spill})
            return await self.managed.cards.load(pin, order.gpu, progress, holders)
        except NoSuchCardError as error:
            engines = ", ".join(attachment.gpu for attachment in self._attachments)
            raise BadRequestError(
                f"{error} Engines: {engines}." if engines else str(error)
            ) from None

    async def fit(self, order: Order, progress: Progress) -> list[CardFit]:
        if self._attachments and self.managed.builds.current is None:
            raise BadRequestError(
                "This box shares other engines, and has no llama-server to ask. "
                "`tokenroom engine update` fetches one."
            )
        return await self.managed.fit(order, progress)

    async def unload(self, order: Order, progress: Progress) -> str:
        if order.drain is not None:
            return await self._drain(order.drain, progress)
        model, gpu = order.model, order.gpu and self.managed.assignment.card_name(order.gpu)
        if stopped := self.managed.cards.abandon_fetch(model, gpu):
            return stopped
        choices = [
            (seat.pin, seat.card.gpu, partial(self.managed.cards.unload, seat))
            for seat in self.managed.seats.all
        ] + [
            (pin, attachment.gpu, partial(attachment.unpin, pin))
            for attachment in self._attachments
            for pin in attachment.pins
        ]
        seated = [pin for pin, _, _ in choices]
        choices += [(p, "", partial(self._forget, p)) for p in self._store.pins if p not in seated]
        chosen = [c for c in choices if model in (None, c[0].model) and gpu in (None, c[1])]
        chosen = [choice for choice in chosen if choice[1]] or chosen
        if len(chosen) == 1:
            return await chosen[0][2](progress)
        pinned = shorten(", ".join(f"{pin.model} ({at or 'idle'})" for pin, at, _ in choices), 600)
        problem = "Several pins match; give the model and --gpu" if chosen else "No pin matches"
        raise BadRequestError(f"{problem}. Pinned: {pinned or 'nothing'}.")

    async def remove(self, order: Order, progress: Progress) -> str:
        return await self._inventory.remove(order, self.managed.running_pins, progress)

    async def _drain(self, wanted: bool, progress: Progress) -> str:
        box = self._box
        box.close_as(CardState.DRAINING if wanted else None)
        self._draining = wanted
        self._drain_order = order = object()
        if not wanted:
            return f"{box.node!r} takes requests again."
        progress("Letting the running requests finish", 0, 0)
        give_up_at = time.monotonic() + box.limits.drain_s
        while self._drain_order is order:
            if not any(card.in_flight for card in box.cards):
                return f"{box.node!r} is drained."
            if time.monotonic() >= give_up_at:
                for card in box.cards:
                    card.traffic.abort_all()
                await box.idle()
                return f"{box.node!r} is drained. Its last requests were handed to other cards."
            await asyncio.sleep(box.limits.heartbeat_s / 4)
        raise RequestCancelledError("A later `drain` has taken this one's place.")

    async def _forget(self, pin: Pin, _: Progress) -> str:
        await run_in_thread(self._store.change, drop=[pin])
        return f"The pin of {pin.model!r}, which was not running, is gone."

    def _taken(self, gpu: str) -> bool:
        return any(attachment.gpu == gpu for attachment in self._attachments)
