"""Keeps one card's llama-server running."""

import asyncio
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import structlog

from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause, explain
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.llamacpp import LlamaServer
from tokenroom_boxagent.managed import process
from tokenroom_boxagent.managed.engine_log import EngineLog
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.pid_file import PidFile
from tokenroom_boxagent.managed.process import EngineProcess
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError

log = structlog.get_logger()

_POLL_S = 0.05
_STARTS_BEFORE_FAILED = 3


@dataclass
class Supervisor:
    card: Card
    launch: Launch
    pid_file: PidFile
    engine_log: EngineLog
    on_answer: Callable[[], Awaitable[None]]
    """Called when the engine has written its first tokens."""
    finds_another_build: Callable[[EngineFailure], Awaitable[bool]]
    """Called if it never has."""
    _has_loaded: bool = False

    async def run(self) -> None:
        """Restarts the engine whenever it ends. Returns only if another build should be tried."""
        card, backoff = self.card, Backoff(first_s=0.25, longest_s=30, healthy_s=60)
        failed_starts, card.shares_context = 0, True
        while True:
            ready_s, failure = await self._run_once()
            failed_starts = 0 if ready_s else failed_starts + 1
            self.engine_log.engine_ends(failure.message)
            log.warning("engine_down", model=card.model, gpu=card.gpu, reason=failure.message)
            if self.launch.fits_ram and failure.cause is FailureCause.MEMORY:
                # The free RAM hides a container's limit, so it gets a try with a mapped file.
                self.launch = replace(self.launch, fits_ram=False)
                continue
            # A model that has never loaded fails at once, unless another program took its port.
            hopeless = card.is_loading and failure.cause is not FailureCause.PORT
            if hopeless and await self.finds_another_build(failure):
                return
            if hopeless or failed_starts >= _STARTS_BEFORE_FAILED:
                card.set_state(CardState.FAILED, failure.message)
            await asyncio.sleep(backoff.next_delay(ready_s))

    async def _run_once(self) -> tuple[float, EngineFailure]:
        """For how long the engine was ready, and why it ended."""
        card, launch, limits = self.card, self.launch, self.card.limits
        port, api_key = _free_port(), secrets.token_hex(16)
        self.engine_log.engine_starts(card.model, launch.build.title)
        self._has_loaded = False
        try:
            async with (
                Endpoint(f"http://127.0.0.1:{port}", api_key, limits) as endpoint,
                process.running(
                    launch.command(port),
                    launch.environment(api_key),
                    limits.engine_stop_s,
                    self.pid_file,
                    self.engine_log.add,
                ) as child,
            ):
                async with asyncio.timeout(limits.engine_start_s):
                    ready = await self._make_ready(LlamaServer(endpoint), child)
                if ready:
                    log.info(
                        "card_ready", model=card.model, gpu=card.gpu, ctx=card.engine_model.ctx
                    )
                    since = time.monotonic()
                    await self.on_answer()
                    fault = await _until_it_ends(card, child)
                    card.set_state(CardState.RESTARTING, fault)
                    cause = (
                        FailureCause.MEMORY
                        if child.exit_code == -signal.SIGKILL
                        else FailureCause.BUILD
                    )
                    return max(time.monotonic() - since, _POLL_S), EngineFailure(fault, cause)
        except TimeoutError:
            late = f"not ready in time (limit engine_start_s: {limits.engine_start_s:g})"
            # A slow disk can delay the load, but not the first tokens after it.
            return 0, EngineFailure(
                late, FailureCause.BUILD if self._has_loaded else FailureCause.MODEL
            )
        except (TokenroomError, OSError) as error:
            logged = explain(self.engine_log.start_lines, None)
            return 0, logged if logged.names_gpu else EngineFailure(str(error), FailureCause.MODEL)
        return 0, explain(self.engine_log.start_lines, child.exit_code)

    async def _make_ready(self, engine: LlamaServer, child: EngineProcess) -> bool:
        while not child.exited.is_set():
            try:
                if models := await engine.models():
                    self._has_loaded = True
                    embeds = self.launch.embedding is not None
                    await self.card.warm_up(engine, models[0], embedding=embeds)
                    self.engine_log.engine_serves()
                    return True
            except BoxOfflineError:
                pass  # still loading
            await asyncio.sleep(_POLL_S)
        return False


async def _until_it_ends(card: Card, child: EngineProcess) -> str:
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
    return f"llama-server exited with code {child.exit_code}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
