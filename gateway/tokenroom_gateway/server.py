"""Serves an ASGI app with uvicorn, on a socket that is already bound."""

import asyncio
import contextlib
import math
import signal
import socket
from collections.abc import Callable
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from tokenroom_common.open_files import open_file_limit
from tokenroom_gateway.capacity import capacity_of
from tokenroom_gateway.connections import KEEP_ALIVE_S, Connections
from tokenroom_protocol.limits import Limits

_BACKLOG = 4096
_ACCEPTS_AT_ONCE = 128
_ACCEPT_RETRY_S = 0.05


async def serve_http(
    app: ASGIApp,
    listener: socket.socket,
    limits: Limits,
    closing: asyncio.Event,
    file_share: float = 1,
) -> None:
    """Serve until cancelled, or after `closing` is set until the running requests have ended.

    `file_share` is the share of the process's open files that the connections may take.
    """
    capacity = capacity_of(limits, open_file_limit(), file_share)
    connections = Connections(app, capacity, limits.http_stall_s)
    protocol_class = connections.protocol_class()
    config = uvicorn.Config(
        connections.run_app,
        http=protocol_class,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(limits.drain_s),
    )
    server = uvicorn.Server(config)
    # uvicorn gets no socket, since it would accept connections until the process has no file left.
    serving = asyncio.create_task(server.serve(sockets=[]))
    _keep_signal_handlers()
    protocol = partial(
        protocol_class, config=config, server_state=server.server_state, app_state={}
    )
    accepting = asyncio.create_task(_accept(listener, connections, protocol))
    dropping = asyncio.create_task(connections.drop_stalled())
    waiting = asyncio.create_task(closing.wait())
    try:
        await asyncio.wait([serving, accepting, waiting], return_when=asyncio.FIRST_COMPLETED)
        if accepting.done():
            accepting.result()
        accepting.cancel()
        server.should_exit = True
        await asyncio.shield(serving)
    finally:
        for task in (accepting, dropping, waiting):
            task.cancel()
        server.should_exit = True
        await asyncio.wait([accepting])
        listener.close()
        connections.abort_all()
        await serving


async def _accept(
    listener: socket.socket, connections: Connections, protocol: Callable[[], asyncio.Protocol]
) -> None:
    """Accept connections while there is room, until cancelled. The others wait in the kernel."""
    loop = asyncio.get_running_loop()
    with listener:
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        while True:
            room = min(await connections.wait_for_room(), _ACCEPTS_AT_ONCE)
            try:
                clients = [(await loop.sock_accept(listener))[0]]
            except OSError:  # the client has left, or the process has no file to spare
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            with contextlib.suppress(OSError):  # once no more are waiting
                while len(clients) < room:
                    clients.append(listener.accept()[0])
            await asyncio.gather(*(_connect(client, protocol) for client in clients))


async def _connect(client: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol, client)
    except OSError:  # the client has left already
        client.close()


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
