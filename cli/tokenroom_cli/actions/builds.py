"""Shows and changes each box's build of llama-server, for `tokenroom engine`."""

import asyncio

from tokenroom_cli.actions.box_choice import choose_box
from tokenroom_cli.actions.orders import room_or_none, run_order
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import print_json, print_lines, print_table
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import BuildDetail, CommandType, EngineOrder, Order

_HEADER = ["NODE", "BUILD", "VARIANT", "FROM", "PREVIOUS"]
_ORIGINS = {"release": "llama.cpp", "own": "your own"}
_NO_BUILD = "It has no llama-server yet, or runs an older tokenroom."


def show(settings: Settings, node: str | None, *, as_json: bool) -> None:
    builds = asyncio.run(_builds(settings, node))
    if as_json:
        boxes = [{"node": name, "build": build and build.to_payload()} for name, build in builds]
        print_json({"boxes": boxes})
        return
    print_table(_HEADER, ([name, *_cells(build)] for name, build in builds))
    for name, build in builds:
        print_lines(f"{name}: {remark}" for remark in (build.remarks if build else [_NO_BUILD]))


def change(settings: Settings, node: str | None, order: EngineOrder) -> None:
    async def apply() -> None:
        async with room_or_none(settings, node) as (room, boxes):
            if room is not None:
                box = await choose_box(room, boxes, node)
                await run_order(room, box, CommandType.LOAD, Order(engine=order))
                return
        from tokenroom_cli.actions.local_box import LocalBox

        with ProgressDisplay() as progress:
            result = await LocalBox(settings).change_engine(order, progress)
        print_lines([result])

    asyncio.run(apply())


async def _builds(settings: Settings, node: str | None) -> list[tuple[str, BuildDetail | None]]:
    async with room_or_none(settings, node) as (room, boxes):
        if room is not None:
            statuses = [box.status for box in boxes]
            return [(box.node, box.detail.build if box.detail else None) for box in statuses]
    from tokenroom_cli.actions.local_box import LocalBox

    builds = LocalBox(settings).builds
    await builds.own_build()  # raises if the setting names no program
    await builds.open()
    return [(settings.node, builds.detail())]


def _cells(build: BuildDetail | None) -> list[str]:
    if build is None:
        return ["-"] * 4
    origin = _ORIGINS.get(build.origin, build.origin)
    return [cell or "-" for cell in (build.tag, build.variant, origin, build.previous)]
