"""Sends the operator's orders to a box, and shows their progress."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tokenroom._operator import Operator, RemoteBox, connect_operator
from tokenroom_cli.actions.box_choice import choose_box
from tokenroom_cli.actions.status_rows import notice_line
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import command_name, print_lines, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.commands import CommandResult, CommandType, Operation, Order
from tokenroom_protocol.errors import UnreachableError


def give_order(settings: Settings, node: str | None, kind: CommandType, order: Order) -> None:
    async def give() -> None:
        async with connect_operator(settings) as room:
            box = await choose_box(room, await room.boxes(), node, has_flag=order.pause is None)
            await run_order(room, box, kind, order)

    asyncio.run(give())


def print_logs(settings: Settings, node: str | None, gpu: str | None) -> None:
    async def fetch() -> None:
        async with connect_operator(settings) as room:
            box = await choose_box(room, await room.boxes(), node, has_flag=False)
            logs = await room.logs(box, gpu)
        for log in logs:
            title = f"== card {log.gpu}{f', {log.model}' if log.model else ''} =="
            print_lines([title, *log.lines] if len(logs) > 1 else log.lines)

    asyncio.run(fetch())


async def run_order(room: Operator, box: RemoteBox, kind: CommandType, order: Order) -> None:
    """Send an order, and print its progress and its result."""
    with ProgressDisplay() as progress:
        try:
            result = await follow_order(room, box, kind, order, progress)
        except asyncio.CancelledError:
            tell(f"The box carries on. `{command_name()} status` shows how far it is.")
            raise
    print_lines([result.message])


async def follow_order(
    room: Operator, box: RemoteBox, kind: CommandType, order: Order, progress: ProgressDisplay
) -> CommandResult:
    """Send an order, show its progress and notices, and return its result."""

    def show(operation: Operation) -> None:
        if operation.task:
            progress(operation.task, operation.done, operation.total)

    return await room.command(box, kind, order, show, lambda notice: tell(notice_line(notice)))


@contextlib.asynccontextmanager
async def room_or_none(
    settings: Settings, node: str | None
) -> AsyncIterator[tuple[Operator | None, list[RemoteBox]]]:
    """Yield the room with the named box, or with all. Yield no room if this machine is meant."""
    async with contextlib.AsyncExitStack() as stack:
        room, boxes = None, []
        if node or settings.rvs_token:
            try:
                room = await stack.enter_async_context(connect_operator(settings))
                boxes = await room.boxes()
            except UnreachableError:
                if node:
                    raise
        if node and room:
            boxes = [await choose_box(room, boxes, node)]
        elif not boxes:
            tell("No box answers, so this is about this machine alone.")
        yield room if boxes else None, boxes
