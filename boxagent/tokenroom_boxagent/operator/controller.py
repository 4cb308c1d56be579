"""Carries out the operator's orders on a box's managed cards, attached engines and model files."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from tokenroom_boxagent.attached.attachment import Attachment
from tokenroom_boxagent.attached.residency import Residency
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.builds.search import BuildOptions
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.energy import measure_energy
from tokenroom_boxagent.cards.pins import PINS_FILE, Pin, PinStore
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.library.inspection import inspect
from tokenroom_boxagent.library.places import Places
from tokenroom_boxagent.library.residents import Residents
from tokenroom_boxagent.library.stored import StoredLibrary
from tokenroom_boxagent.managed.build_switch import switch_build
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import CardLayout, NoSuchCardError
from tokenroom_boxagent.managed.fit_report import report_fit
from tokenroom_boxagent.managed.inventory import Inventory
from tokenroom_boxagent.managed.launch_planner import EngineOptions
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.managed.whisper_launch import build_for, is_speech_model
from tokenroom_boxagent.rest.pause import Pause
from tokenroom_boxagent.rest.sleep import SleepOptions
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import (
    BoxDetail,
    CardLog,
    Command,
    CommandResult,
    CommandType,
    NoticeKind,
    Order,
)
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS

_DEVICE_LIST_AGE_S = 30
_FROM_LIBRARY = ("source", "draft", "ctx", "slots", "allow_spill")


@dataclass(frozen=True)
class ControllerOptions:
    state_folder: Path
    builds: BuildOptions
    engine: EngineOptions
    models: list[tuple[str, str]]
    attached: list[EngineSpec]
    is_starter: bool = False
    """Whether `models` is the starter model, which nobody asked for by a flag."""
    sleep: SleepOptions | None = None
    yields_gpus: bool = False


class BoxController:
    """Holds the parts of a box that orders act on. Creating it blocks, so use a thread."""

    def __init__(
        self,
        box: Box,
        options: ControllerOptions,
        pid_file: PidFile,
        tasks: asyncio.TaskGroup,
        library: StoredLibrary,
    ) -> None:
        folder, settings = options.state_folder, options.engine
        self._box = box
        self._options = options
        self._tasks = tasks
        self._drain_order: object = None  # a later drain replaces it, which ends the earlier one
        self._draining = False
        self._release = version("tokenroom")
        self._devices_listed_at = time.monotonic()
        self._store = store = PinStore(folder / PINS_FILE)
        self.monitor = monitor = HardwareMonitor(box.limits.list_timeout_s / 2)
        notify = partial(box.notify, NoticeKind.ENGINE, "llama-server")
        notify_of_whisper = partial(box.notify, NoticeKind.ENGINE, "whisper-server")
        self._builds = builds = BuildSelector(
            options.builds, folder, monitor, box.limits, notify, notify_of_whisper
        )
        self._engines = engines = RunningEngines(box, builds, pid_file, tasks)
        self._assignment = assignment = CardAssignment(monitor, builds, engines, settings.cpu_cards)
        self._inventory = inventory = Inventory(settings.model_folders, store, engines.pins)
        self._weights = WeightStore(
            box.node, settings.model_folders, box.limits, inventory.sources_in_use
        )
        self._loader = ModelLoader(box, builds, engines, assignment, settings, store, inventory)
        places = Places(self._loader, has_attached_engines=bool(options.attached))
        self.residents = Residents(library, self._loader, self._weights, places)
        is_only = len(options.attached) == 1 and not options.models and not store.pins
        studios = {studio.address: studio for spec in options.attached for studio in spec.studios}
        specs = studios | {spec.address: spec for spec in options.attached}
        residencies = {at: Residency(box, spec, monitor, folder) for at, spec in specs.items()}
        self._behind_litellm = [residencies[address] for address in studios]
        self._attachments = [
            Attachment(box, spec, store, residencies, self._has_attachment, is_only=is_only)
            for spec in options.attached
        ]
        self.pause = Pause(box, folder, engines, self._attachments)

    async def start(self, progress: Progress) -> None:
        options = self._options
        self._tasks.create_task(self._weights.run())
        await self.pause.restore()
        self._tasks.create_task(measure_energy(self._box, self.monitor))
        await self._loader.start(options.models, progress, is_starter=options.is_starter)
        for residency in self._behind_litellm:
            self._tasks.create_task(residency.run_behind_litellm())
        for attachment in self._attachments:
            self._tasks.create_task(attachment.run())
        for pin in self._store.pins:
            if pin.engine not in (None, *(spec.address for spec in options.attached)):
                why = f"Its engine {pin.engine} is not attached."
                self._box.notify(NoticeKind.PIN, pin.model, why)

    @property
    def weights(self) -> WeightStore:
        return self._weights

    @property
    def layout(self) -> CardLayout:
        return self._assignment.layout

    @property
    def has_asked_engines(self) -> bool:
        return all(attachment.was_contacted for attachment in self._attachments)

    async def detail(self) -> BoxDetail:
        hardware, stored, found = await asyncio.gather(
            self.monitor.read(), self._inventory.unused(), self._weights.found()
        )
        layout, now = self._assignment.layout, time.monotonic()
        if layout.lacks_readings and now - self._devices_listed_at > _DEVICE_LIST_AGE_S:
            self._devices_listed_at = now
            self._tasks.create_task(self._builds.refresh_devices())  # a later call shows them
        return BoxDetail(
            cpu=hardware.cpu,
            devices=layout.cards + layout.unusable,
            build=self._builds.detail(),
            cards=[card.detail() for card in self._box.cards],
            starter=starter.pin.model if (starter := self._loader.unsaved_starter) else None,
            past_cards=self._box.past_cards(),
            engines=[attachment.detail() for attachment in self._attachments],
            notices=list(self._box.notices),
            stored=stored,
            found=found,
            transfers=self._weights.transfers,
            draining=self._draining,
            yielded=self._box.yielded,
            stays_awake=self._box.stays_awake,
            heartbeat_s=self._box.limits.heartbeat_s,
            release=self._release,
        )

    async def carry_out(self, command: Command, progress: Progress) -> CommandResult:
        order = command.order
        match CommandType(command.type):
            case CommandType.UNLOAD if order.drain is not None:
                message = await self._drain(order.drain, progress)
            case CommandType.UNLOAD:
                message = await self._unload(order, progress)
            case CommandType.REMOVE:
                message = await self._inventory.remove(order, progress)
            case CommandType.LOAD if order.pause is not None:
                message = await self.pause.obey_operator(progress, paused=order.pause)
            case CommandType.LOAD if order.engine:
                for engine in self._engines.all:  # each has to be tried with the new build
                    self._box.refuse_if_given_back(engine.card.gpu)
                message = await switch_build(self._loader, order.engine, progress)
            case CommandType.LOAD if order.fit:
                return await self._fit(order, progress)
            case CommandType.LOAD if order.inspect:
                pin, folders = Pin.from_fit_order(order), self._options.engine.model_folders
                found = await inspect(pin, self._weights, folders, progress)
                message = f"It has described {shorten(pin.source)} for the library."
                return CommandResult(message=message, inspection=found)
            case CommandType.LOAD:
                message = await self._load(order, progress)
        return CommandResult(message=message)

    def can_stop_load(self, model: str) -> bool:
        return self._loader.pending.has(model)

    def logs(self, gpu: str | None) -> list[CardLog]:
        return self._engines.logs(gpu and self._assignment.card_name(gpu))

    async def _load(self, order: Order, progress: Progress) -> str:
        if order.model and order.source is None:
            order = await self._completed_from_library(order.model, order, progress)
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

    async def _completed_from_library(self, model: str, order: Order, progress: Progress) -> Order:
        """Give a load the files of the library's entry, and those options that it leaves out."""
        if (entry := self.residents.sizer.entries.get(model)) is None:
            raise BadRequestError(
                f"The library has no model {shorten(model)!r}. Give a source, such as hf:org/repo."
            )
        fetching = self.residents.sizer.pin_for(entry, progress)
        pin = await self._loader.pending.run(model, order.gpu, fetching)
        fields = {name: getattr(order, name) or getattr(pin, name) for name in _FROM_LIBRARY}
        options = (order.options or ModelOptions()).over(pin.options)
        return order.model_copy(update=fields | {"options": options})

    async def _fit(self, order: Order, progress: Progress) -> CommandResult:
        """Say whether a model would fit each card, once the card's present model is gone."""
        pin, options = Pin.from_fit_order(order), self._options.engine
        for source in pin.sources:
            await run_in_thread(sources.confine, source, options.model_folders)
            await run_in_thread(sources.check_present, source, options.model_folders)
        lacks_llama = self._attachments and self._builds.current is None
        if lacks_llama and not await is_speech_model(pin, options, progress):
            raise BadRequestError(
                "This box shares other engines, and has no llama-server to ask. "
                "`tokenroom engine update` fetches one."
            )
        build = await build_for(pin, self._builds, options, progress)
        layout, freed = self._assignment.layout_on(build), self._assignment.memory_held_on
        fits = await report_fit(pin, order.gpu, build, layout, options, progress, freed)
        message = f"It fits {sum(bool(fit.fits) for fit in fits)} of {len(fits)} cards."
        return CommandResult(message=message, fits=fits)

    async def _unload(self, order: Order, progress: Progress) -> str:
        """Stop a download, unload a pin, or both, as `Order.stop_load` says."""
        model, gpu = order.model, order.gpu and self._assignment.card_name(order.gpu)
        stopped = await self._loader.pending.cancel(model, gpu)
        if stopped and order.stop_load != "also":
            return stopped
        if order.stop_load == "only":
            raise BadRequestError("That download is already over, so nothing was stopped.")
        unloaded = await self._unload_pin(model, gpu, progress)
        return f"{unloaded} {stopped}" if stopped else unloaded

    async def _unload_pin(self, model: str | None, gpu: str | None, progress: Progress) -> str:
        """Unload the one pin that matches."""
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
