"""The operator's commands: `load`, `unload`, `remove` and `drain`."""

import asyncio

from tokenroom import operator
from tokenroom_cli.progress import ProgressDisplay
from tokenroom_cli.settings import Settings
from tokenroom_cli.status import choose_box, notice_line
from tokenroom_cli.terminal import command_name, tell
from tokenroom_protocol.commands import Operation, Order
from tokenroom_protocol.frames import Type
from tokenroom_protocol.text import printable


def give_order(settings: Settings, node: str | None, kind: Type, order: Order) -> None:
    async def give() -> str:
        async with operator.connected(settings) as room:
            box = choose_box(await room.boxes(), node)
            with ProgressDisplay() as progress:

                def show(operation: Operation) -> None:
                    if operation.task:
                        progress(operation.task, operation.done, operation.total)

                try:
                    return await room.command(
                        box, kind, order, show, lambda notice: tell(notice_line(notice))
                    )
                except asyncio.CancelledError:
                    tell(f"The box carries on. `{command_name()} status` shows how far it is.")
                    raise

    print(printable(asyncio.run(give())))
