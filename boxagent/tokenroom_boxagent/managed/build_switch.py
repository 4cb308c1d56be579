"""Moves a box's running engines to another build, one at a time, in an update or a rollback."""

import contextlib
from functools import partial

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.search import BuildSearch
from tokenroom_boxagent.builds.update import BusyError, change_build
from tokenroom_boxagent.managed.device_group import key_of
from tokenroom_boxagent.managed.launch_preparer import prepare_launch
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.commands import EngineOrder
from tokenroom_protocol.errors import ModelError, TokenroomError


async def switch_build(loader: ModelLoader, order: EngineOrder, progress: Progress) -> str:
    claims = loader.engines.claims
    with claims.for_command(["the engine"], "the engine"):
        if claims.by_commands - {"the engine"}:  # refuse before the download, not after
            raise BusyError("a card")
        return await change_build(loader.builds, order, partial(_move_all, loader), progress)


async def _move_all(loader: ModelLoader, build: Build, search: BuildSearch) -> None:
    """Move every engine to the new build. If one fails, move them all back."""
    engines, layout, progress = loader.engines, loader.assignment.layout, search.progress
    pinned = layout.keys_of(name for pin in engines.pins() for name in pin.devices)
    keys = [*map(key_of, layout.cards + layout.unusable), *pinned]
    with engines.claims.for_command(keys, "a card"):
        await engines.claims.wait_for_library(keys, progress)
        earlier_launches = {}
        movable = [e for e in engines.all if e.launch is None or e.launch.has_other_builds]
        try:
            for engine in movable:
                if engine.card.warm and (before := engine.launch):
                    group = loader.assignment.layout_on(build).group_of(engine.pin.devices)
                    pin = engine.pin
                    if engine.is_from_library and not before.embedding:
                        # A larger context would take memory that the planner counts on.
                        pin = pin.model_copy(update={"ctx": before.ctx})
                    planner = loader.planner(pin, group, build, replacing=engine)
                    launch = await prepare_launch(loader.box, planner, progress)
                    await engines.relaunch(engine, launch, progress)
                    earlier_launches[engine] = before
        except TokenroomError:
            for engine, before in earlier_launches.items():
                with contextlib.suppress(ModelError):  # then it stays on the new build
                    await engines.relaunch(engine, before, progress)
            raise
        await loader.builds.adopt(build, search)
        # A model that was too new for the old build may work now.
        for engine in movable:
            if engine not in earlier_launches:
                await engines.prepare_again(engine, progress)
