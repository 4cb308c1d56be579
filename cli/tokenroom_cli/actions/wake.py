"""Has a sleeping box woken, for `tokenroom wake`."""

import asyncio

from tokenroom._operator import connect_operator
from tokenroom._waking import wake
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import print_lines
from tokenroom_cli.settings import Settings


def wake_box(settings: Settings, node: str) -> None:
    async def ask() -> str:
        async with connect_operator(settings) as room:
            with ProgressDisplay() as progress:
                progress(f"Waking {node}", 0, 0)
                return await wake(room, node)

    print_lines([asyncio.run(ask())])
