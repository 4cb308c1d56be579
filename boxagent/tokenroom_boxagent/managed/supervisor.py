"""Keeps one managed engine running: it starts its process, and restarts it whenever it ends."""

import asyncio
import contextlib
import secrets
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause, explain
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.managed import process
from tokenroom_boxagent.managed.engine_log import EngineLog
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.process import EngineProcess
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError

log = structlog.get_logger()

_POLL_S = 0.02  # a request may be waiting for the load
_STARTS_BEFORE_FAILED = 3


@dataclass
class Supervisor:
    box: Box
    engine: ManagedEngine
    builds: BuildSelector
    pid_file: PidFile
    log_of: Callable[[ManagedEngine], EngineLog]
    _has_loaded: bool = False
    _fallback_reason: str = ""
    """Why the last build failed, until the next one has been tried."""

    async def run(self) -> None:
        """Run the engine until cancelled, except while its card is given back."""
        box, engine, card = self.box, self.engine, self.engine.card
        while True:
            await box.until(lambda: not box.gives_back(card.gpu))
            engine.is_running = True
            try:
                async with asyncio.TaskGroup() as group:
                    serving = group.create_task(self._serve())
                    await box.until(lambda: box.gives_back(card.gpu) and not card.in_flight)
                    serving.cancel()
            finally:
                engine.is_running = False
            log.info("card_given_back", model=card.model, gpu=card.gpu)
            # A first load that fails tries other builds. A game's use of memory is no reason to.
            card.set_state(CardState.LOADING if card.is_loading else CardState.RESTARTING)

    async def _serve(self) -> None:
        engine = self.engine
        try:
            while True:
                engine.launch = launch = engine.launch or await self._prepare()
                with await run_in_thread(_lock_files, [*launch.paths, launch.build.program]):
                    await self._run_until_fallback(launch)
                engine.launch = None
        except Exception:  # one card's trouble must not end the others
            log.exception("card_failed", model=engine.pin.model)
            engine.card.set_state(CardState.FAILED, "The box agent failed; its log says where.")
        finally:
            self.builds.undo_fallback(engine)

    async def _prepare(self) -> Launch:
        """Keep trying to prepare a launch, as the disk, network or driver may not be up yet."""
        engine, backoff = self.engine, Backoff(first_s=2, longest_s=60, healthy_s=1)
        while True:
            try:
                launch = await engine.prepare(engine)
            except TokenroomError as error:
                fault = error.message
                if self._fallback_reason:
                    fault = f"{self._fallback_reason.rstrip('.')}. {fault}"
                    self._stop_falling_back()
                if fault != engine.card.fault:
                    log.warning("card_failed", model=engine.pin.model, reason=fault)
                engine.card.set_state(CardState.FAILED, fault)
                await asyncio.sleep(backoff.next_delay(0))
            else:
                engine.card.set_state(CardState.LOADING)
                return launch

    async def _run_until_fallback(self, launch: Launch) -> None:
        """Restart the engine whenever it ends. Return only if another build should be tried."""
        engine, card = self.engine, self.engine.card
        log.info("card_loading", model=card.model, gpu=card.gpu)
        card.file_identity, card.shares_context = launch.identity, True
        card.file_stats = launch.file_stats
        engine_log, self._fallback_reason = self.log_of(engine), ""
        failed_starts, backoff = 0, Backoff(first_s=0.25, longest_s=30, healthy_s=60)
        while True:
            ready_s, failure = await self._run_once(launch, engine_log)
            failed_starts = 0 if ready_s else failed_starts + 1
            engine_log.engine_ends(failure.message)
            log.warning("engine_down", model=card.model, gpu=card.gpu, reason=failure.message)
            if launch.fits_ram and failure.cause is FailureCause.MEMORY:
                # The free RAM does not show a container's limit. Try again with a mapped file.
                launch = replace(launch, fits_ram=False)
                continue
            # A failed first load is not retried quietly, unless another program took the port.
            never_loaded = card.is_loading and failure.cause is not FailureCause.PORT
            if never_loaded:
                may_fall_back = engine.may_fall_back and launch.has_other_builds
                if may_fall_back and await self.builds.fall_back(
                    engine, launch.build, failure, engine.progress, on_gpu=launch.on_gpu
                ):
                    self._fallback_reason = failure.message
                    return
                self._stop_falling_back()
            if never_loaded or failed_starts >= _STARTS_BEFORE_FAILED:
                card.set_state(CardState.FAILED, failure.message)
            await asyncio.sleep(backoff.next_delay(ready_s))

    def _stop_falling_back(self) -> None:
        """Go back to the best build, and stay there even if the model fails on it again."""
        self._fallback_reason, self.engine.may_fall_back = "", False
        self.builds.undo_fallback(self.engine)

    async def _run_once(self, launch: Launch, engine_log: EngineLog) -> tuple[float, EngineFailure]:
        """Run the engine once. Return for how many seconds it was ready, and why it ended."""
        card, limits = self.engine.card, self.engine.card.limits
        port, api_key = _free_port(), secrets.token_hex(16)
        command, environment = launch.command(port, api_key), launch.environment(api_key)
        engine_log.engine_starts(card.model, launch.build.title)
        self._has_loaded = False
        try:
            async with (
                launch.endpoint(port, api_key, limits) as endpoint,
                process.running(
                    command, environment, limits.engine_stop_s, self.pid_file, engine_log.add
                ) as child,
                self._killed_if_given_back(child),
            ):
                async with asyncio.timeout(limits.engine_start_s):
                    ready = await self._warm_up(launch, launch.adapter(endpoint), child)
                if ready:
                    engine_log.engine_serves()
                    ctx = card.engine_model.ctx
                    log.info("card_ready", model=card.model, gpu=card.gpu, ctx=ctx)
                    since = time.monotonic()
                    if launch.has_other_builds:
                        await self.builds.note_answer(
                            self.engine, launch.build, on_gpu=launch.on_gpu
                        )
                    fault = await _until_it_ends(card, child, launch.program_name)
                    card.set_state(CardState.RESTARTING, fault)
                    was_killed = child.exit_code == -signal.SIGKILL
                    cause = FailureCause.MEMORY if was_killed else FailureCause.BUILD
                    return max(time.monotonic() - since, _POLL_S), EngineFailure(fault, cause)
        except TimeoutError:
            late = f"not ready in time (limit engine_start_s: {limits.engine_start_s:g})"
            # A slow disk can delay the load, but not the first tokens after it.
            cause = FailureCause.BUILD if self._has_loaded else FailureCause.MODEL
            return 0, EngineFailure(late, cause)
        except (TokenroomError, OSError) as error:
            logged = explain(engine_log.start_lines, None, launch.program_name)
            return 0, logged if logged.names_gpu else EngineFailure(str(error), FailureCause.MODEL)
        return 0, explain(engine_log.start_lines, child.exit_code, launch.program_name)

    @contextlib.asynccontextmanager
    async def _killed_if_given_back(self, child: EngineProcess) -> AsyncIterator[None]:
        """The owner is waiting for the memory, and an engine has nothing to save."""
        try:
            yield
        finally:
            if self.box.gives_back(self.engine.card.gpu):
                child.signal_group(signal.SIGKILL)

    async def _warm_up(self, launch: Launch, server: Engine, child: EngineProcess) -> bool:
        """Wait until the model has loaded and answered. Return False if the process exits first."""
        while not child.exited.is_set():
            with contextlib.suppress(BoxOfflineError):  # it is still loading
                if models := await server.models():
                    self._has_loaded = True
                    embeds = launch.embedding is not None
                    await self.engine.card.warm_up(server, models[0], embedding=embeds)
                    return True
            await asyncio.sleep(_POLL_S)
        return False


async def _until_it_ends(card: Card, child: EngineProcess, program_name: str) -> str:
    """Wait until the engine exits or hangs, and return what happened."""
    waits = [asyncio.create_task(event.wait()) for event in (child.exited, card.hung)]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    if not child.exited.is_set():
        child.signal_group(signal.SIGKILL)
        return card.fault
    card.crashed = child.exit_code not in (0, -signal.SIGKILL, -signal.SIGTERM)
    return f"{program_name} exited with code {child.exit_code}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def _lock_files(paths: list[Path]) -> contextlib.ExitStack:
    """Take shared locks, which tell every box on this machine not to delete these files."""
    held = contextlib.ExitStack()
    for path in paths:
        with contextlib.suppress(OSError):  # the engine will say what is wrong with it
            locks.try_lock(path.resolve(strict=True), held, shared=True)
    return held
