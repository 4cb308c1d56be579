"""Holds the state of one engine that the box starts itself, for one model."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.system.threads import Progress


@dataclass(eq=False)
class ManagedEngine:
    pin: Pin
    card: Card
    prepare: Callable[["ManagedEngine"], Awaitable[Launch]]
    """Works out a new launch, and fetches the build and the files that it needs."""
    progress: Progress
    flag: str | None = None
    """The --model flag that asked for this engine. The pin of such an engine is not saved."""
    is_from_library: bool = False
    """Whether the planner has asked for this engine. Its pin is not saved, and it gives way."""
    has_fixed_card: bool = True
    """False if the box chose the card, and so may choose again when its cards change."""
    may_fall_back: bool = True
    """Whether a failed start may try the next build. An update has its own way back."""
    launch: Launch | None = None
    task: asyncio.Task[None] | None = None
    """The task of its supervisor."""
    is_running: bool = False
    """Whether it may have a process. It has none while its card is given back."""

    @property
    def memory_bytes(self) -> int:
        return self.launch.memory_bytes if self.launch and self.card.warm else 0

    @property
    def shares_card(self) -> bool:
        """Whether it is on its card besides the one engine that may have it otherwise."""
        return self.is_from_library or self.pin.beside

    async def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()
            await asyncio.wait([self.task])
