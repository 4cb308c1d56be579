"""Holds a box's managed engines, and adds, unloads, swaps or relaunches them on command."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.managed.claims import Claims
from tokenroom_boxagent.managed.engine_log import EngineLog
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.supervisor import Supervisor
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import CardLog, NoticeKind
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.text import shorten

_MOST_LOGS = 16


@dataclass
class RunningEngines:
    box: Box
    builds: BuildSelector
    pid_file: PidFile
    tasks: asyncio.TaskGroup

    def __post_init__(self) -> None:
        self.all: list[ManagedEngine] = []
        self.claims = Claims(self.box)
        self._logs: dict[tuple[str, str], EngineLog] = {}
        """By card, and by model if that is shared. The log of a failed load outlives its engine."""
        self._starting: list[ManagedEngine] = []

    @property
    def including_starting(self) -> list[ManagedEngine]:
        """All engines, with those that a load is still starting."""
        return self.all + self._starting

    def pins(self) -> list[Pin]:
        return [engine.pin for engine in self.all]

    def logs(self, gpu: str | None) -> list[CardLog]:
        """Return the latest lines that one card's engine wrote, or those of every card."""
        kept = sorted(self._logs.items())
        logs = [
            CardLog(gpu=at, model=model or None, lines=list(log.lines))
            for (at, model), log in kept
            if gpu in (None, at)
        ]
        if logs:
            return logs
        where = f" on card {shorten(gpu)}" if gpu else ""
        others = ", ".join(dict.fromkeys(at for (at, _), _ in kept))
        raise BadRequestError(
            f"This box has not started an engine{where}. "
            + (f"It has logs for: {others}." if others else "Attached engines keep their own.")
        )

    def add(self, engine: ManagedEngine) -> None:
        self.all.append(engine)
        self.box.add_card(engine.card)
        self._run(engine)

    async def unload(self, engine: ManagedEngine, progress: Progress) -> None:
        await self._stop(engine, CardState.UNLOADING, progress)
        self._remove(engine)

    async def swap(self, old: ManagedEngine | None, new: ManagedEngine, progress: Progress) -> None:
        """Replace `old` with `new`, and bring `old` back if `new` does not load.

        The old card stays listed to the end, so that its waiting requests survive a rollback.
        """
        same_model = old is not None and old.pin.model == new.pin.model
        if not same_model:
            self.box.add_card(new.card)
        if old is not None:
            shown_as = CardState.RESTARTING if same_model else CardState.UNLOADING
            await self._stop(old, shown_as, progress)
        progress(f"Loading {new.pin.model}", 0, 0)
        self._run(new)
        self._starting.append(new)
        try:
            await self._until(lambda: new.card.state != CardState.LOADING, new, progress)
        finally:
            self._starting.remove(new)
        if new.card.state != CardState.FAILED:
            if old is not None:
                self._remove(old)
                why = f"It took the place of {old.pin.model!r} on card {new.card.gpu}."
                if old.pin.model == new.pin.model:
                    why = f"It was loaded anew on card {new.card.gpu}."
                self.box.notify(NoticeKind.SWAP, new.pin.model, why)
            if same_model:
                self.box.add_card(new.card)
            self.all.append(new)
            return
        failure = f"{new.pin.model!r} did not load: {new.card.fault.rstrip('.')}."
        await new.stop()
        if not same_model:
            self.box.remove_card(new.card)
        raise ModelError(f"{failure} {await self._restore(old, progress)}" if old else failure)

    async def relaunch(self, engine: ManagedEngine, launch: Launch, progress: Progress) -> None:
        """Restart an engine with a new launch while requests wait. On failure, restore the old."""
        card, before = engine.card, engine.launch
        await self._stop(engine, CardState.RESTARTING, progress)
        progress(f"Starting {engine.pin.model} on {launch.build.title}", 0, 0)
        engine.launch, engine.may_fall_back = launch, False
        card.set_state(CardState.LOADING)
        self._run(engine)
        await self._until(lambda: not card.is_loading, engine, progress)
        engine.may_fall_back = True
        if card.warm:
            card.close_as(None)
            return
        failure = f"{engine.pin.model!r} did not answer: {card.fault.rstrip('.')}."
        await engine.stop()
        engine.launch = before
        raise ModelError(f"{failure} {await self._restore(engine, progress)}")

    async def prepare_again(self, engine: ManagedEngine, progress: Progress) -> None:
        """Have an engine that is not serving prepare a new launch, in the background."""
        await self._stop(engine, engine.card.state, progress)
        engine.launch, engine.may_fall_back = None, True
        engine.card.set_state(CardState.LOADING)
        engine.card.close_as(None)
        self._run(engine)

    async def _restore(self, engine: ManagedEngine, progress: Progress) -> str:
        progress(f"Bringing back {engine.pin.model}", 0, 0)
        engine.card.set_state(CardState.RESTARTING)
        engine.card.close_as(None)
        self._run(engine)
        ends = (CardState.READY, CardState.FAILED)
        await self._until(lambda: engine.card.state in ends, engine, progress)
        if engine.card.state == CardState.FAILED:
            return f"{engine.pin.model!r} did not come back either: {engine.card.fault}"
        return f"{engine.pin.model!r} is back."

    async def _until(
        self, has_started: Callable[[], bool], engine: ManagedEngine, progress: Progress
    ) -> None:
        """Wait for a start, and say so if a pause or a yield holds it up."""
        box, card = self.box, engine.card
        await box.until(lambda: has_started() or box.gives_back(card.gpu))
        if not has_started():
            progress(f"The load goes on later. {box.why_given_back(card.gpu)}", 0, 0)
            await box.until(has_started)

    async def _stop(self, engine: ManagedEngine, shown_as: CardState, progress: Progress) -> None:
        engine.card.close_as(shown_as)
        if engine.card.in_flight:
            progress(f"Letting the requests on {engine.pin.model} finish", 0, 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.box.limits.drain_s):
                await engine.card.traffic.idle()
        await engine.stop()

    def _run(self, engine: ManagedEngine) -> None:
        supervisor = Supervisor(self.box, engine, self.builds, self.pid_file, self._log_of)
        engine.task = self.tasks.create_task(supervisor.run())

    def _remove(self, engine: ManagedEngine) -> None:
        self.all.remove(engine)
        self.box.remove_card(engine.card)

    def _log_of(self, engine: ManagedEngine) -> EngineLog:
        # Two running engines must never share one: it keeps every line while an engine starts.
        key = engine.card.gpu, engine.pin.model if engine.shares_card else ""
        self._logs[key] = self._logs.pop(key, EngineLog())  # the newest last
        while len(self._logs) > max(_MOST_LOGS, len(self.all) + 1):
            del self._logs[next(iter(self._logs))]
        return self._logs[key]
