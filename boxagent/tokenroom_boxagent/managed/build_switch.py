"""Moves a box's running engines to another build, one at a time, in an update or a rollback."""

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
    engines: RunningEngines
    assignment: CardAssignment
    preparer: LaunchPreparer

    async def change(self, order: EngineOrder, progress: Progress) -> str:
        with self.engines.claim(["the engine"], "the engine"):
            if self.engines.claimed - {"the engine"}:  # better now than after the download
                raise BusyError("a card")
            move = partial(self._move_all, progress=progress)
            return await change_build(self.builds, order, move, progress)

    async def _move_all(self, usable: UsableBuild, search: BuildSearch, progress: Progress) -> None:
        """Move every engine to the new build. If one fails, move them all back."""
        layout = self.assignment.layout
        pinned = [
            key
            for engine in self.engines.all
            for key in self.assignment.keys_of(engine.pin.devices)
        ]
        with self.engines.claim([*map(key_of, layout.cards + layout.unusable), *pinned], "a card"):
            moved: list[tuple[ManagedEngine, Launch]] = []
            try:
                for engine in list(self.engines.all):
                    if engine.card.warm and (before := engine.launch):
                        await self._move(engine, usable, progress)
                        moved.append((engine, before))
            except TokenroomError:
                for engine, before in moved:
                    with contextlib.suppress(ModelError):  # then it stays on the new build
                        await self.engines.relaunch(engine, before, progress)
                raise
            await self.builds.adopt(usable, search)
            # A model that was too new for the old build may work now.
            for engine in self.engines.all:
                if engine not in [done for done, _ in moved]:
                    await self.engines.prepare_again(engine, progress)

    async def _move(self, engine: ManagedEngine, usable: UsableBuild, progress: Progress) -> None:
        group = self.assignment.layout_on(usable).group_of(engine.pin.devices)
        launch = await self.preparer.prepare(
            engine.pin, group, usable.build, progress, freed_bytes=engine.memory_bytes
        )
        await self.engines.relaunch(engine, launch, progress)
