"""Serves an ASGI app with uvicorn, on a socket that is already bound."""

import asyncio
import math
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from tokenroom_gateway.connections import KEEP_ALIVE_S, Connections
from tokenroom_protocol.limits import Limits


async def serve_http(
    app: ASGIApp, listener: socket.socket, limits: Limits, closing: asyncio.Event
) -> None:
    """Serve until cancelled, or after `closing` is set until the running requests have ended."""
    connections = Connections(app, limits.http_stall_s)
    config = uvicorn.Config(
        connections.run_app,
        http=connections.protocol_class(),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        server_header=False,
        limit_concurrency=limits.http_connections + 1,  # it counts the new connection too
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(limits.drain_s),
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    _keep_signal_handlers()
    dropping = asyncio.create_task(connections.drop_stalled())
    waiting = asyncio.create_task(closing.wait())
    waiting.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await asyncio.shield(serving)
    finally:
        waiting.cancel()
        dropping.cancel()
        server.should_exit = True
        connections.abort_all()
        await serving


def _keep_signal_handlers() -> None:
    """Put the present signal handlers back, right after the task that was just created starts.

    uvicorn installs its own, but the process has other roles too, and stops them all together.
    """
    handlers = {number: signal.getsignal(number) for number in signal.Signals}

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)

    asyncio.get_running_loop().call_soon(restore)
