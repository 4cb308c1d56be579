"""Starts, runs and stops a box: its engines, its agent in the room, and its monitors."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.health import watch_health
from tokenroom_boxagent.library.stored import LIBRARY_FILE, StoredLibrary
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.operator.commands import CommandRunner
from tokenroom_boxagent.operator.controller import BoxController, ControllerOptions
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_boxagent.rest.handover import end_last_answers
from tokenroom_boxagent.rest.idleness import Idleness
from tokenroom_boxagent.rest.sleep import Sleep
from tokenroom_boxagent.rest.yield_check import find_meters
from tokenroom_boxagent.rest.yielding import Yielding
from tokenroom_boxagent.room.agent import Agent
from tokenroom_boxagent.room.library_messages import LibraryMessages
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_common.neighbour import Neighbour
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import Link

log = structlog.get_logger()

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
        box, options = self.box, self._options
        with contextlib.ExitStack() as held:
            await self._lock_state_folder(held)
            pid_file = PidFile(options.state_folder / "engines.toml")
            await run_in_thread(pid_file.kill_leftovers)
            async with asyncio.TaskGroup() as engines, asyncio.TaskGroup() as group:
                notify = partial(box.notify, NoticeKind.LIBRARY, LIBRARY_FILE)
                library = StoredLibrary(options.state_folder, verifier.check_signature, notify)
                controller = await run_in_thread(
                    BoxController, box, options, pid_file, engines, library
                )
                yielding = await self._new_yielding(controller)
                await controller.start(progress)
                if yielding:
                    yielding.take_cards()  # with no wait in between, in which an engine would start
                    group.create_task(yielding.run())
                await verifier.refresh_keys()
                await library.read()
                self._controller = controller
                commands = CommandRunner(controller, verifier)
                messages = LibraryMessages(library, controller.residents, link, box.limits)
                sleep = self._new_sleep(link, controller, commands)
                agent = Agent(self.backend, link, commands, controller.weights, messages, sleep)
                group.create_task(verifier.follow_keys(library.read))
                group.create_task(controller.residents.run())
                group.create_task(agent.run())
                group.create_task(watch_health(box))
                group.create_task(controller.pause.follow_owner())
                group.create_task(end_last_answers(box))
                for side_task in side_tasks:
                    group.create_task(side_task())
                # A box with saved pins or engines stays up, so that its operator can repair it.
                if not self._has_pins and not options.attached:
                    await self._fail_if_nothing_loads()

    async def finish(self) -> None:
        """Before a planned stop, take no more requests and wait for the running ones."""
        self.box.close_as(CardState.RESTARTING)  # so that requests wait a little for its return
        await self.box.idle()
        await asyncio.sleep(_FLUSH_S)

    async def _new_yielding(self, controller: BoxController) -> Yielding | None:
        box, options = self.box, self._options
        if not options.yields_gpus:
            return None
        meters = await find_meters(controller.monitor.latest, options.attached, box.limits)
        yielding = Yielding(box, meters, lambda: controller.layout)
        await yielding.look_first()
        return yielding

    def _new_sleep(self, link: Link, controller: BoxController, commands: CommandRunner) -> Sleep:
        box, options = self.box, self._options.sleep
        neighbour = Neighbour(link.send, self._options.state_folder, box.limits)
        if options is None:
            return Sleep(box, link, neighbour, controller.residents.loadable)

        def is_fetching() -> bool:
            return commands.is_busy or bool(controller.weights.transfers)

        idleness = Idleness(
            box, options.after_s, options.relay_hosts, controller.monitor, is_fetching
        )
        return Sleep(box, link, neighbour, controller.residents.loadable, options.command, idleness)

    async def _lock_state_folder(self, held: contextlib.ExitStack) -> None:
        try_lock = partial(locks.try_lock_state, self._options.state_folder, held)
        if not await run_in_thread(try_lock):
            reason = f"Another box on this machine is already called {self.box.node!r}."
            log.warning("box_waiting", reason=reason, fix="give this one a name with --node")
            while not await run_in_thread(try_lock):  # noqa: ASYNC110 (another process)
                await asyncio.sleep(self.box.limits.heartbeat_s)

    async def _fail_if_nothing_loads(self) -> None:
        cards = list(self.box.cards)
        await self.box.until(lambda: all(card.state != CardState.LOADING for card in cards))
        if (
            cards
            and all(card.state == CardState.FAILED for card in cards)
            and not self.box.is_paused
        ):
            raise SetupError(f"Cannot load {cards[0].model!r}: {cards[0].fault.rstrip('.')}.")
