"""Keeps one card's llama-server running."""

import asyncio
import secrets
import signal
import socket
import time

import structlog

from tokenroom_boxagent.card import Card
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.llamacpp import LlamaServer
from tokenroom_boxagent.managed import llama, process
from tokenroom_boxagent.managed.leftovers import Leftovers
from tokenroom_boxagent.managed.llama import Launch
from tokenroom_boxagent.managed.process import EngineProcess
from tokenroom_protocol.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()

_POLL_S = 0.05
_STARTS_BEFORE_FAILED = 3


async def supervise(card: Card, launch: Launch, limits: Limits, leftovers: Leftovers) -> None:
    """Restarts the engine whenever it ends, until cancelled."""
    backoff = Backoff(first_s=0.25, longest_s=30, healthy_s=60)
    failed_starts, card.shares_context = 0, True
    while True:
        ready_s, fault = await _run_once(card, launch, limits, leftovers)
        failed_starts = 0 if ready_s else failed_starts + 1
        log.warning("engine_down", model=card.model, gpu=card.gpu, reason=fault)
        # A model that has never loaded gets no benefit of the doubt, unless it lost a port race.
        hopeless = card.state == CardState.LOADING and llama.PORT_TAKEN not in fault
        if hopeless or failed_starts >= _STARTS_BEFORE_FAILED:
            card.set_state(CardState.FAILED, fault)
        await asyncio.sleep(backoff.after(ready_s))


async def _run_once(
    card: Card, launch: Launch, limits: Limits, leftovers: Leftovers
) -> tuple[float, str]:
    """For how long the engine was ready, and why it ended."""
    port, api_key = _free_port(), secrets.token_hex(16)
    try:
        async with (
            Endpoint(f"http://127.0.0.1:{port}", api_key, limits) as endpoint,
            process.running(
                launch.command(port), launch.environment(api_key), limits.engine_stop_s, leftovers
            ) as child,
        ):
            async with asyncio.timeout(limits.engine_start_s):
                ready = await _make_ready(card, LlamaServer(endpoint), child, launch)
            if ready:
                log.info("card_ready", model=card.model, gpu=card.gpu, ctx=card.facts.ctx)
                since = time.monotonic()
                fault = await _until_it_ends(card, child)
                card.set_state(CardState.RESTARTING, fault)
                return max(time.monotonic() - since, _POLL_S), fault
    except TimeoutError:
        return 0, f"not ready in time (limit engine_start_s: {limits.engine_start_s:g})"
    except (TokenroomError, OSError) as error:
        return 0, str(error)
    return 0, llama.start_fault(child.last_lines, child.exit_code)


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


async def _make_ready(
    card: Card, engine: LlamaServer, child: EngineProcess, launch: Launch
) -> bool:
    while not child.exited.is_set():
        try:
            if models := await engine.models():
                await card.warm_up(engine, models[0], embedding=launch.embedding is not None)
                return True
        except BoxOfflineError:
            pass  # still loading
        await asyncio.sleep(_POLL_S)
    return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
