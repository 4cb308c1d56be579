"""Serves an app on a bound socket."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from tokenroom_gateway.connections import drop_stalled
from tokenroom_protocol.limits import Limits

# Longer than the idle time of most clients' pools, so that it is they who close a connection.
_KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process has other roles too, and stops them all together


async def serve_http(
    app: ASGIApp, listener: socket.socket, limits: Limits, closing: asyncio.Event
) -> None:
    """Serves until cancelled, or after `closing` until the running requests have ended."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        server_header=False,
        limit_concurrency=limits.http_connections + 1,  # it counts the newcomer too
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(limits.drain_s),
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    sweep = asyncio.create_task(drop_stalled(server.server_state.connections, limits.http_stall_s))
    closed = asyncio.create_task(closing.wait())
    closed.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await asyncio.shield(serving)
    finally:
        closed.cancel()
        sweep.cancel()
        server.should_exit = True
        # Seen by each request as its client leaving, which cancels its job.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
