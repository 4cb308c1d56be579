"""Carries out the operator's orders on a box's managed cards, attached engines and model files."""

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
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.inventory import Inventory
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.build_switch import BuildSwitch
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import NoSuchCardError
from tokenroom_boxagent.managed.fit_report import report_fit
from tokenroom_boxagent.managed.launch_planner import EngineOptions
from tokenroom_boxagent.managed.launch_preparer import LaunchPreparer
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import BoxDetail, CardFit, CardLog, NoticeKind, Order
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS

log = structlog.get_logger()

PINS_FILE = "pins.toml"
_DEVICE_LIST_AGE_S = 30


@dataclass(frozen=True)
class ControllerOptions:
    state_folder: Path
    builds: BuildOptions
    engine: EngineOptions
    models: list[tuple[str, str]]
    attached: list[EngineSpec]
    is_starter: bool = False
    """Whether `models` is the starter model, which nobody asked for by a flag."""


@contextlib.asynccontextmanager
async def running_controller(
    box: Box, options: ControllerOptions, progress: Progress
) -> AsyncIterator["BoxController"]:
    """Start what is pinned. The block must run until it is cancelled, which stops it all."""
    folder = options.state_folder
    with contextlib.ExitStack() as held:
        await _lock_state_folder(box, folder, held)
        store = await run_in_thread(PinStore, folder / PINS_FILE)
        pid_file = PidFile(folder / "engines.toml")
        await run_in_thread(pid_file.kill_leftovers)
        monitor = await run_in_thread(HardwareMonitor, box.limits.list_timeout_s / 2)
        ownerships = [await run_in_thread(Ownership, folder, s.address) for s in options.attached]
        async with asyncio.TaskGroup() as tasks:
            controller = BoxController(box, options, store, pid_file, ownerships, monitor, tasks)
            await controller.start(progress)
            yield controller


async def _lock_state_folder(box: Box, folder: Path, held: contextlib.ExitStack) -> None:
    try_lock = partial(locks.try_lock_state, folder, held)
    if not await run_in_thread(try_lock):
        reason = f"Another box on this machine is already called {box.node!r}."
        log.warning("box_waiting", reason=reason, fix="give this one a name with --node")
        while not await run_in_thread(try_lock):  # noqa: ASYNC110 (another process)
            await asyncio.sleep(box.limits.heartbeat_s)


class BoxController:
    def __init__(
        self,
        box: Box,
        options: ControllerOptions,
        store: PinStore,
        pid_file: PidFile,
        ownerships: list[Ownership],
        monitor: HardwareMonitor,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._box = box
        self._options = options
        self._store = store
        self._monitor = monitor
        self._tasks = tasks
        self._drain_order: object = None
        self._draining = False
        self._devices_listed_at = time.monotonic()
        self._inventory = inventory = Inventory(options.engine.model_folder, store)
        notify = partial(box.notify, NoticeKind.ENGINE, "llama-server")
        builds = BuildSelector(options.builds, options.state_folder, monitor, box.limits, notify)
        self._builds = builds
        self._engines = engines = RunningEngines(box, builds, pid_file, tasks)
        self._cards = cards = CardAssignment(monitor, builds, engines, options.engine.cpu_cards)
        self._preparer = preparer = LaunchPreparer(box, options.engine, cards)
        self._loader = ModelLoader(box, builds, engines, cards, preparer, store, inventory)
        self.build_switch = BuildSwitch(builds, engines, cards, preparer)
        is_only = len(options.attached) == 1 and not options.models and not store.pins
        self._attachments = [
            Attachment(box, spec, store, monitor, ownership, self._has_attachment, is_only=is_only)
            for spec, ownership in zip(options.attached, ownerships, strict=True)
        ]

    async def start(self, progress: Progress) -> None:
        options = self._options
        await self._loader.start(options.models, progress, is_starter=options.is_starter)
        for attachment in self._attachments:
            self._tasks.create_task(attachment.run())
        for pin in self._store.pins:
            if pin.engine not in (None, *(spec.address for spec in options.attached)):
                why = f"Its engine {pin.engine} is not attached."
                self._box.notify(NoticeKind.PIN, pin.model, why)

    @property
    def has_asked_engines(self) -> bool:
        return all(attachment.was_contacted for attachment in self._attachments)

    async def detail(self) -> BoxDetail:
        hardware, stored = await asyncio.gather(
            self._monitor.read(), self._inventory.unused(self._engines.pins())
        )
        layout, now = self._cards.layout, time.monotonic()
        if layout.lacks_readings and now - self._devices_listed_at > _DEVICE_LIST_AGE_S:
            self._devices_listed_at = now
            self._tasks.create_task(self._builds.refresh_devices())  # for the next caller
        return BoxDetail(
            cpu=hardware.cpu,
            devices=layout.cards + layout.unusable,
            build=self._builds.detail(),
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
        pin, holders = Pin.from_order(order.model, order.source, order), order.holders or ()
        for attachment in self._attachments:
            has_it = any(other.model == order.model for other in attachment.pins)
            if attachment.gpu == order.gpu or (order.gpu is None and has_it):
                return await attachment.pin(pin, progress, holders)
        try:
            pin = pin.model_copy(update={"allow_spill": order.allow_spill})
            return await self._loader.load(pin, order.gpu, progress, holders)
        except NoSuchCardError as error:
            engines = ", ".join(attachment.gpu for attachment in self._attachments)
            also = f" Engines: {engines}." if engines else ""
            raise BadRequestError(f"{error}{also}") from None

    async def fit(self, order: Order, progress: Progress) -> list[CardFit]:
        """Say whether a model would fit each card, once the card's present model is gone."""
        if self._attachments and self._builds.current is None:
            raise BadRequestError(
                "This box shares other engines, and has no llama-server to ask. "
                "`tokenroom engine update` fetches one."
            )
        pin, options = Pin.from_fit_order(order), self._options.engine
        for source in pin.sources:
            await run_in_thread(sources.confine, source, options.model_folder)
        await self._preparer.check_sources(pin)
        build = (await self._builds.choose(progress)).build
        layout, freed = self._cards.layout, self._cards.memory_held_on
        return await report_fit(pin, order.gpu, build, layout, options, progress, freed)

    def logs(self, gpu: str | None) -> list[CardLog]:
        return self._engines.logs(gpu and self._cards.card_name(gpu))

    async def unload(self, order: Order, progress: Progress) -> str:
        """Unload the one pin that the order matches. The order may also ask for a drain."""
        if order.drain is not None:
            return await self._drain(order.drain, progress)
        model, gpu = order.model, order.gpu and self._cards.card_name(order.gpu)
        if stopped := self._loader.cancel_load(model, gpu):
            return stopped
        choices = [
            (engine.pin, engine.card.gpu, partial(self._loader.unload, engine))
            for engine in self._engines.all
        ] + [
            (pin, attachment.gpu, partial(attachment.unpin, pin))
            for attachment in self._attachments
            for pin in attachment.pins
        ]
        running = [pin for pin, _, _ in choices]
        choices += [(p, "", partial(self._forget, p)) for p in self._store.pins if p not in running]
        chosen = [c for c in choices if model in (None, c[0].model) and gpu in (None, c[1])]
        chosen = [choice for choice in chosen if choice[1]] or chosen
        if len(chosen) == 1:
            return await chosen[0][2](progress)
        pinned = shorten(", ".join(f"{pin.model} ({at or 'idle'})" for pin, at, _ in choices), 600)
        problem = "Several pins match; give the model and --gpu" if chosen else "No pin matches"
        raise BadRequestError(f"{problem}. Pinned: {pinned or 'nothing'}.")

    async def remove(self, order: Order, progress: Progress) -> str:
        return await self._inventory.remove(order, self._engines.pins, progress)

    async def _drain(self, wanted: bool, progress: Progress) -> str:
        """Stop taking requests and wait for the running ones, or take requests again."""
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

    def _has_attachment(self, gpu: str) -> bool:
        return any(attachment.gpu == gpu for attachment in self._attachments)
