"""The seats of one box, and the steps by which one is opened, swapped or restarted."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.update import BusyError
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.managed.engine_log import EngineLog
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.managed_engine import ManagedEngine, Services
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import ModelError

_MOST_LOGS = 16


class RunningEngines:
    def __init__(
        self, box: Box, builds: BuildSelector, pid_file: PidFile, group: asyncio.TaskGroup
    ) -> None:
        self.all: list[ManagedEngine] = []
        self.changing: set[str] = set()
        """The keys of the cards that a command is working on."""
        self.logs: dict[str, EngineLog] = {}
        """By card, so that the log of a failed load outlives its seat."""
        self._arriving: list[ManagedEngine] = []
        self._box = box
        self._services = Services(builds, pid_file, self._log_of)
        self._group = group

    @property
    def with_arriving(self) -> list[ManagedEngine]:
        """Also those that a load is still starting."""
        return self.all + self._arriving

    @contextlib.contextmanager
    def claim(self, keys: Iterable[str], what: str = "that card") -> Iterator[None]:
        claimed = set(keys)
        if self.changing & claimed:
            raise BusyError(what)
        self.changing |= claimed
        try:
            yield
        finally:
            self.changing -= claimed

    def open(self, seat: ManagedEngine) -> None:
        self.all.append(seat)
        self._box.add_card(seat.card)
        self._run(seat)

    async def close(self, seat: ManagedEngine, progress: Progress) -> None:
        await self._stop(seat, CardState.UNLOADING, progress)
        self._remove(seat)

    async def swap(self, old: ManagedEngine | None, new: ManagedEngine, progress: Progress) -> None:
        """The old card stays listed to the end, so that its waiting requests survive a rollback."""
        renewal = old is not None and old.pin.model == new.pin.model
        if not renewal:
            self._box.add_card(new.card)
        if old is not None:
            await self._stop(
                old, CardState.RESTARTING if renewal else CardState.UNLOADING, progress
            )
        progress(f"Loading {new.pin.model}", 0, 0)
        self._run(new)
        self._arriving.append(new)
        try:
            await self._box.until(lambda: new.card.state != CardState.LOADING)
        finally:
            self._arriving.remove(new)
        if new.card.state != CardState.FAILED:
            if old is not None:
                self._remove(old)
                why = f"It took the place of {old.pin.model!r} on card {new.card.gpu}."
                self._box.notify(NoticeKind.SWAP, new.pin.model, why)
            if renewal:
                self._box.add_card(new.card)
            self.all.append(new)
            return
        failure = f"{new.pin.model!r} did not load: {new.card.fault.rstrip('.')}."
        await new.stop()
        if not renewal:
            self._box.remove_card(new.card)
        raise ModelError(f"{failure} {await self._restore(old, progress)}" if old else failure)

    async def relaunch(self, seat: ManagedEngine, launch: Launch, progress: Progress) -> None:
        """Starts a seat's model anew while its requests wait. A failure restores the old launch."""
        card, before = seat.card, seat.launch
        await self._stop(seat, CardState.RESTARTING, progress)
        progress(f"Starting {seat.pin.model} on {launch.build.title}", 0, 0)
        seat.launch, seat.may_step_down = launch, False
        card.set_state(CardState.LOADING)
        self._run(seat)
        await self._box.until(lambda: not card.is_loading)
        seat.may_step_down = True
        if card.warm:
            card.close_as(None)
            return
        failure = f"{seat.pin.model!r} did not answer: {card.fault.rstrip('.')}."
        await seat.stop()
        seat.launch = before
        raise ModelError(f"{failure} {await self._restore(seat, progress)}")

    async def start_over(self, seat: ManagedEngine, progress: Progress) -> None:
        """Lets a seat that does not serve prepare itself again, and does not wait for that."""
        await self._stop(seat, seat.card.state, progress)
        seat.launch, seat.may_step_down = None, True
        seat.card.set_state(CardState.LOADING)
        seat.card.close_as(None)
        self._run(seat)

    async def _restore(self, seat: ManagedEngine, progress: Progress) -> str:
        progress(f"Bringing back {seat.pin.model}", 0, 0)
        seat.card.set_state(CardState.RESTARTING)
        seat.card.close_as(None)
        self._run(seat)
        await self._box.until(lambda: seat.card.state in (CardState.READY, CardState.FAILED))
        if seat.card.state == CardState.FAILED:
            return f"{seat.pin.model!r} did not come back either: {seat.card.fault}"
        return f"{seat.pin.model!r} is back."

    async def _stop(self, seat: ManagedEngine, shown_as: CardState, progress: Progress) -> None:
        seat.card.close_as(shown_as)
        if seat.card.in_flight:
            progress(f"Letting the requests on {seat.pin.model} finish", 0, 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._box.limits.drain_s):
                await seat.card.traffic.idle()
        await seat.stop()

    def _run(self, seat: ManagedEngine) -> None:
        seat.task = self._group.create_task(seat.keep(self._services))

    def _remove(self, seat: ManagedEngine) -> None:
        self.all.remove(seat)
        self._box.remove_card(seat.card)

    def _log_of(self, gpu: str) -> EngineLog:
        self.logs[gpu] = self.logs.pop(gpu, EngineLog())  # the newest last
        while len(self.logs) > max(_MOST_LOGS, len(self.all) + 1):
            del self.logs[next(iter(self.logs))]
        return self.logs[gpu]
