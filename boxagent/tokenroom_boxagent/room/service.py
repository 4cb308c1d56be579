"""Starts, runs and stops a box: its engines, its agent in the room, and its monitors."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.health import watch_health
from tokenroom_boxagent.cards.speed_monitor import watch_speed
from tokenroom_boxagent.operator.commands import CommandRunner
from tokenroom_boxagent.operator.controller import (
    BoxController,
    ControllerOptions,
    running_controller,
)
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_boxagent.room.agent import Agent
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import Link

_FLUSH_S = 0.1  # for the last answers to leave before the link closes


class BoxService:
    def __init__(self, box: Box, options: ControllerOptions, *, has_pins: bool) -> None:
        self.box = box
        self.backend = BoxBackend(box)
        self._options = options
        self._has_pins = has_pins
        self._controller: BoxController | None = None

    @property
    def has_initial_cards(self) -> bool:
        """Whether the box lists every card that it starts with, ready or not."""
        return self._controller is not None and self._controller.has_asked_engines

    async def run(
        self,
        link: Link,
        verifier: CommandVerifier,
        progress: Progress,
        side_tasks: Iterable[Callable[[], Coroutine[Any, Any, None]]],
    ) -> None:
        """Serve until cancelled. `side_tasks` start after the engines, and stop before them."""
        async with (
            running_controller(self.box, self._options, progress) as controller,
            asyncio.TaskGroup() as group,
        ):
            self._controller = controller
            group.create_task(verifier.follow_keys())
            group.create_task(Agent(self.backend, link, CommandRunner(controller, verifier)).run())
            group.create_task(watch_speed(self.box))
            group.create_task(watch_health(self.box))
            for side_task in side_tasks:
                group.create_task(side_task())
            # A box with saved pins or engines stays up, so that its operator can repair it.
            if not self._has_pins and not self._options.attached:
                await self._fail_if_nothing_loads()

    async def finish(self) -> None:
        """Before a planned stop, take no more requests and wait for the running ones."""
        self.box.close_as(CardState.RESTARTING)  # so that requests wait a little for its return
        await self.box.idle()
        await asyncio.sleep(_FLUSH_S)

    async def _fail_if_nothing_loads(self) -> None:
        cards = list(self.box.cards)
        await self.box.until(lambda: all(card.state != CardState.LOADING for card in cards))
        if cards and all(card.state == CardState.FAILED for card in cards):
            raise SetupError(f"Cannot load {cards[0].model!r}: {cards[0].fault.rstrip('.')}.")
