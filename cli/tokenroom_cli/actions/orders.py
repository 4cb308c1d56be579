"""Gives the operator's orders to a box, and shows how they go on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tokenroom._operator import Operator, RemoteBox, connect_operator
from tokenroom_cli.actions.status import choose_box, notice_line
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandResult, CommandType, Operation, Order
from tokenroom_protocol.errors import UnreachableError
from tokenroom_protocol.text import printable


def give_order(settings: Settings, node: str | None, kind: CommandType, order: Order) -> None:
    async def give() -> CommandResult:
        async with connect_operator(settings) as room:
            return await carry_out(room, choose_box(await room.boxes(), node), kind, order)

    print(printable(asyncio.run(give()).message))


async def carry_out(
    room: Operator, box: RemoteBox, kind: CommandType, order: Order
) -> CommandResult:
    with ProgressDisplay() as progress:
        try:
            return await follow(room, box, kind, order, progress)
        except asyncio.CancelledError:
            tell(f"The box carries on. `{command_name()} status` shows how far it is.")
            raise


async def follow(
    room: Operator, box: RemoteBox, kind: CommandType, order: Order, progress: ProgressDisplay
) -> CommandResult:
    def show(operation: Operation) -> None:
        if operation.task:
            progress(operation.task, operation.done, operation.total)

    return await room.command(box, kind, order, show, lambda notice: tell(notice_line(notice)))


@contextlib.asynccontextmanager
async def room_or_none(
    settings: Settings, node: str | None
) -> AsyncIterator[tuple[Operator | None, list[RemoteBox]]]:
    """The room and its boxes. With no box named and none answering, this machine is meant."""
    async with contextlib.AsyncExitStack() as held:
        room, boxes = None, []
        if node or settings.rvs_token:
            try:
                room = await held.enter_async_context(connect_operator(settings))
                boxes = await room.boxes()
            except UnreachableError:
                if node:
                    raise
        if not boxes and not node:
            tell("No box answers, so this is about this machine alone.")
            room = None
        yield room, boxes
