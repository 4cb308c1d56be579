"""Holds the state of one engine that the box starts itself, for one pinned model."""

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
    has_fixed_card: bool = True
    """False if the box chose the card, and so may choose again when its cards change."""
    may_fall_back: bool = True
    """Whether a failed start may try the next build. An update has its own way back."""
    launch: Launch | None = None
    task: asyncio.Task[None] | None = None
    """The task of its supervisor."""

    @property
    def memory_bytes(self) -> int:
        return self.launch.memory_bytes if self.launch and self.card.warm else 0

    async def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()
            await asyncio.wait([self.task])
