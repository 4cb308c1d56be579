"""One pin on one place, with the task that keeps its engine running."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.managed.engine_log import EngineLog
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.supervisor import Supervisor
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import TokenroomError

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    """What all the seats of a box share."""

    builds: BuildSelector
    pid_file: PidFile
    log_of: Callable[[str], EngineLog]
    """By card."""


@dataclass(eq=False)
class ManagedEngine:
    pin: Pin
    card: Card
    prepare: Callable[["ManagedEngine"], Awaitable[Launch]]
    progress: Progress
    flag: str | None = None
    """The --model flag that put it here. Such a pin is not saved."""
    names_card: bool = True
    """False if the box chose the card, and so may choose again when its cards change."""
    may_step_down: bool = True
    """False once that has not helped, and during an update, which has its own way back."""
    launch: Launch | None = None
    task: asyncio.Task[None] | None = None
    _stepped_down_for: str = ""
    """The engine's reason, while the next build has yet to be tried."""

    @property
    def memory_bytes(self) -> int:
        """Roughly what its engine holds."""
        return self.launch.memory_bytes if self.launch and self.card.warm else 0

    async def keep(self, services: Services) -> None:
        try:
            while True:
                await self._run(self.launch or await self._prepare(services.builds), services)
                self.launch = None
        except Exception:  # one card's trouble must not end the others
            log.exception("card_failed", model=self.pin.model)
            self.card.set_state(CardState.FAILED, "The box agent failed; its log says where.")
        finally:
            services.builds.withdraw(self)

    async def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()
            await asyncio.wait([self.task])

    async def _prepare(self, builds: BuildSelector) -> Launch:
        # After a power cut the disk, the network or the driver may come up later than we do.
        backoff = Backoff(first_s=2, longest_s=60, healthy_s=1)
        while True:
            try:
                self.launch = await self.prepare(self)
            except TokenroomError as error:
                fault = error.message
                if self._stepped_down_for:
                    # Its next try is on the best build again, and must not start another round.
                    fault = f"{self._stepped_down_for.rstrip('.')}. {fault}"
                    self._stepped_down_for, self.may_step_down = "", False
                    builds.withdraw(self)
                if fault != self.card.fault:
                    log.warning("card_failed", model=self.pin.model, reason=fault)
                self.card.set_state(CardState.FAILED, fault)
                await asyncio.sleep(backoff.next_delay(0))
            else:
                self.card.set_state(CardState.LOADING)
                return self.launch

    async def _run(self, launch: Launch, services: Services) -> None:
        """Returns only if the box has stepped down to another build."""
        builds, card = services.builds, self.card

        async def finds_another_build(failure: EngineFailure) -> bool:
            if self.may_step_down and await builds.step_down(
                self, launch.build, failure, self.progress, on_gpu=launch.on_gpu
            ):
                self._stepped_down_for = failure.message
                return True
            self.may_step_down = False
            builds.withdraw(self)
            return False

        self._stepped_down_for = ""
        log.info("card_loading", model=card.model, gpu=card.gpu)
        card.file_identity = launch.identity
        on_answer = partial(builds.note_answer, self, launch.build, on_gpu=launch.on_gpu)
        engine_log = services.log_of(card.gpu)
        with await run_in_thread(_hold, [*launch.paths, launch.build.program]):
            await Supervisor(
                card, launch, services.pid_file, engine_log, on_answer, finds_another_build
            ).run()


def _hold(paths: list[Path]) -> contextlib.ExitStack:
    """Shared locks tell every box on this machine that the files must not be deleted."""
    held = contextlib.ExitStack()
    for path in paths:
        with contextlib.suppress(OSError):  # the engine will say what is wrong with it
            locks.try_lock(path.resolve(strict=True), held, shared=True)
    return held
