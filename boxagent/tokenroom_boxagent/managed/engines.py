"""The engines that a box starts itself. This joins the parts of the package for the host."""

import asyncio
import math
import time

from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.inventory import Inventory
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.build_switch import BuildSwitch
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.fit_report import report_fit
from tokenroom_boxagent.managed.launch_planner import EngineOptions
from tokenroom_boxagent.managed.launch_preparer import LaunchPreparer
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.commands import CardFit, CardLog, Device, NoticeKind, Order
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import shorten

_LISTING_AGE_S = 30


class ManagedEngines:
    def __init__(
        self,
        box: Box,
        monitor: HardwareMonitor,
        builds: BuildSelector,
        options: EngineOptions,
        store: PinStore,
        inventory: Inventory,
        pid_file: PidFile,
        group: asyncio.TaskGroup,
    ) -> None:
        self.builds = builds
        self.seats = seats = RunningEngines(box, builds, pid_file, group)
        self.assignment = assignment = CardAssignment(monitor, builds, seats, options.cpu_cards)
        self._launcher = launcher = LaunchPreparer(box, options, lambda: assignment.layout)
        self.cards = ModelLoader(box, builds, seats, assignment, launcher, store, inventory)
        self.upgrader = BuildSwitch(builds, seats, assignment, launcher)
        self._box = box
        self._group = group
        self._listed_at = -math.inf

    async def start(
        self, flags: list[tuple[str, str]], progress: Progress, *, is_starter: bool
    ) -> None:
        await self.builds.open(self._box.limits.list_timeout_s)  # a driver may hang
        self._listed_at = time.monotonic()
        usable = self.builds.current
        if (
            usable
            and usable.build.variant is None
            and (unusable := self.assignment.layout.unusable)
        ):
            names = shorten(", ".join(gpu.name for gpu in unusable))
            why = f"{usable.build.title} cannot use {names}."
            why += " Set TOKENROOM_LLAMA_SERVER to a build for it."
            self._box.notify(NoticeKind.ENGINE, "llama-server", why)
        await self.cards.start(flags, progress, is_starter=is_starter)

    def running_pins(self) -> list[Pin]:
        return [seat.pin for seat in self.seats.all]

    def devices(self) -> list[Device]:
        """The cards. Memory that only the engine reports is read again for the next caller."""
        layout = self.assignment.layout
        if layout.lacks_readings and time.monotonic() - self._listed_at > _LISTING_AGE_S:
            self._listed_at = time.monotonic()
            self._group.create_task(self.builds.refresh_devices())
        return layout.cards + layout.unusable

    def logs(self, gpu: str | None) -> list[CardLog]:
        wanted = gpu and self.assignment.card_name(gpu)
        kept = sorted(self.seats.logs.items())
        logs = [CardLog(gpu=at, lines=list(log.lines)) for at, log in kept if wanted in (None, at)]
        if not logs:
            where = f" on card {shorten(gpu)}" if gpu else ""
            others = ", ".join(at for at, _ in kept)
            raise BadRequestError(
                f"This box has not started an engine{where}. "
                + (f"It has logs for: {others}." if others else "Attached engines keep their own.")
            )
        return logs

    async def fit(self, order: Order, progress: Progress) -> list[CardFit]:
        """Judges each card as a load would, with its present model gone."""
        pin, options = Pin.to_judge(order), self._launcher.options
        for source in pin.sources:
            await run_in_thread(sources.confine, source, options.model_folder)
        await self._launcher.check_sources(pin)
        build = (await self.builds.choose(progress)).build
        layout = self.assignment.layout
        return await report_fit(pin, order.gpu, build, layout, options, progress, self._freed_on)

    def _freed_on(self, place: DeviceGroup) -> int:
        tenants, keys_of = self.assignment.seats_on(place.keys), self.assignment.keys_of
        return sum(s.memory_bytes for s in tenants if keys_of(s.pin.devices) <= set(place.keys))
