"""`engine` and `logs`: the llama-server of each box, changing it, and what it wrote."""

import asyncio

from tokenroom._operator import connect_operator
from tokenroom_cli.actions.orders import carry_out, room_or_none
from tokenroom_cli.actions.status import choose_box
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import print_json, print_table
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import BuildDetail, CommandType, EngineOrder, Order
from tokenroom_protocol.text import printable

_HEADER = ["NODE", "BUILD", "VARIANT", "FROM", "PREVIOUS"]
_ORIGINS = {"release": "llama.cpp", "own": "your own"}


def show(settings: Settings, node: str | None, *, as_json: bool) -> None:
    builds = asyncio.run(_builds(settings, node))
    if as_json:
        boxes = [{"node": name, "build": build and build.to_payload()} for name, build in builds]
        print_json({"boxes": boxes})
        return
    print_table([_HEADER, *([name, *_cells(build)] for name, build in builds)])
    for name, build in builds:
        if build is None:
            print(printable(f"{name}: It has no llama-server yet, or runs an older tokenroom."))
        for remark in build.remarks if build else ():
            print(printable(f"{name}: {remark}"))


def change(settings: Settings, node: str | None, order: EngineOrder) -> None:
    async def work() -> str:
        async with room_or_none(settings, node) as (room, boxes):
            if room is not None:
                box = choose_box(boxes, node)
                outcome = await carry_out(room, box, CommandType.LOAD, Order(engine=order))
                return outcome.message
        from tokenroom_cli.actions.local_box import ThisMachine

        with ProgressDisplay() as progress:
            return await ThisMachine(settings).change_engine(order, progress)

    print(printable(asyncio.run(work())))


def logs(settings: Settings, node: str | None, gpu: str | None) -> None:
    async def work() -> None:
        async with connect_operator(settings) as room:
            logs = await room.logs(choose_box(await room.boxes(), node), gpu)
        for log in logs:
            heading = [f"== card {log.gpu} =="] if len(logs) > 1 else []
            print("\n".join(map(printable, heading + log.lines)))

    asyncio.run(work())


async def _builds(settings: Settings, node: str | None) -> list[tuple[str, BuildDetail | None]]:
    async with room_or_none(settings, node) as (room, boxes):
        if room is not None:
            chosen = [box.status for box in ([choose_box(boxes, node)] if node else boxes)]
            return [(box.node, box.detail.build if box.detail else None) for box in chosen]
    from tokenroom_cli.actions.local_box import ThisMachine

    builds = ThisMachine(settings).builds
    await builds.own_build()  # raises if the setting names no program
    await builds.open()
    return [(settings.node, builds.detail())]


def _cells(build: BuildDetail | None) -> list[str]:
    if build is None:
        return ["-"] * 4
    origin = _ORIGINS.get(build.origin, build.origin)
    return [cell or "-" for cell in (build.tag, build.variant, origin, build.previous)]
