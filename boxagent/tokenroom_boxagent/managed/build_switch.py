"""`engine update` and `engine rollback`: moves a box's cards to another build, one at a time."""

import contextlib
from dataclasses import dataclass
from functools import partial

from tokenroom_boxagent.builds.search import BuildSearch, UsableBuild
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.update import BusyError, change_build
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import key_of
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_preparer import LaunchPreparer
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.commands import EngineOrder
from tokenroom_protocol.errors import ModelError, TokenroomError


@dataclass
class BuildSwitch:
    builds: BuildSelector
    seats: RunningEngines
    assignment: CardAssignment
    launcher: LaunchPreparer

    async def change(self, order: EngineOrder, progress: Progress) -> str:
        with self.seats.claim(["the engine"], "the engine"):
            if self.seats.changing - {"the engine"}:  # better now than after the download
                raise BusyError("a card")
            move = partial(self._move_all, progress=progress)
            return await change_build(self.builds, order, move, progress)

    async def _move_all(self, usable: UsableBuild, search: BuildSearch, progress: Progress) -> None:
        """Leaves either every card on the new build, or every card where it was."""
        layout = self.assignment.layout
        pinned = [
            key for seat in self.seats.all for key in self.assignment.keys_of(seat.pin.devices)
        ]
        with self.seats.claim([*map(key_of, layout.cards + layout.unusable), *pinned], "a card"):
            moved: list[tuple[ManagedEngine, Launch]] = []
            try:
                for seat in list(self.seats.all):
                    if seat.card.warm and (before := seat.launch):
                        await self._move(seat, usable, progress)
                        moved.append((seat, before))
            except TokenroomError:
                for seat, before in moved:
                    with contextlib.suppress(ModelError):  # then it stays on the new build
                        await self.seats.relaunch(seat, before, progress)
                raise
            await self.builds.adopt(usable, search)
            for seat in self.seats.all:  # a model that was too new for the old build may work now
                if seat not in [done for done, _ in moved]:
                    await self.seats.start_over(seat, progress)

    async def _move(self, seat: ManagedEngine, usable: UsableBuild, progress: Progress) -> None:
        place = self.assignment.layout_on(usable).place(seat.pin.devices)
        launch = await self.launcher.prepare(
            seat.pin, place, usable.build, progress, freed_bytes=seat.memory_bytes
        )
        await self.seats.relaunch(seat, launch, progress)
