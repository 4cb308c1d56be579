"""Stands in for a box agent on this machine, so that commands also work while none runs."""

import contextlib

from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.update import change_build
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.managed.device_group import CardLayout
from tokenroom_boxagent.managed.fit_report import report_fit
from tokenroom_boxagent.managed.whisper_launch import build_for
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_cli.home.box_folder import state_folder
from tokenroom_cli.output.terminal import tell
from tokenroom_cli.roles.box_options import build_options, engine_options
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CardFit, EngineOrder, Order
from tokenroom_protocol.errors import BadRequestError


class LocalBox:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.monitor = HardwareMonitor(settings.limits.list_timeout_s)
        self.builds = BuildSelector(
            build_options(settings), state_folder(settings), self.monitor, settings.limits, tell
        )

    @property
    def layout(self) -> CardLayout:
        return CardLayout(self.monitor.latest, self.builds.current, self._settings.cpu_cards)

    async def change_engine(self, order: EngineOrder, progress: Progress) -> str:
        """Update or roll back the build. The box tests it later, with the first model it loads."""
        with contextlib.ExitStack() as stack:
            if not locks.try_lock_state(state_folder(self._settings), stack):
                raise BadRequestError(
                    "A box is running on this machine, but its room does not answer. "
                    "Stop the box, or repair its connection."
                )
            await self.builds.open()
            return await change_build(self.builds, order, self.builds.adopt, progress)

    async def fit(self, order: Order, progress: Progress) -> list[CardFit]:
        pin, options = Pin.from_fit_order(order), engine_options(self._settings)
        source, *draft = (sources.from_command_line(s, options.model_folders) for s in pin.sources)
        pin = pin.model_copy(update={"source": source, "draft": draft[0] if draft else None})
        await self.builds.open()
        build = await build_for(pin, self.builds, options, progress)
        layout = CardLayout(self.monitor.latest, build, self._settings.cpu_cards)
        return await report_fit(pin, order.gpu, build, layout, options, progress)
