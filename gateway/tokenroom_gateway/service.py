"""Runs a gateway: its HTTP server, its link to the room and its background work."""

import asyncio
import socket

from starlette.types import ASGIApp

from tokenroom._room_backend import RoomBackend
from tokenroom_gateway.agents.agent import Agents
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_gateway.server import serve_http
from tokenroom_protocol.limits import Limits


class GatewayService:
    def __init__(self, listener: socket.socket, limits: Limits, file_share: float) -> None:
        self._listener = listener
        self._file_share = file_share
        self._limits = limits
        self._closing = asyncio.Event()
        self._closed = asyncio.Event()

    async def run(
        self,
        app: ASGIApp,
        room: RoomBackend,
        dashboard: Dashboard,
        monitor: Monitor,
        agents: Agents,
    ) -> None:
        """Serve until cancelled or finished, or until a part fails."""
        serving = serve_http(app, self._listener, self._limits, self._closing, self._file_share)
        # They stop in this order: the aborted requests must still be counted, and their cancels
        # must still reach the room.
        parts = (serving, agents.run(), dashboard.run(), monitor.run(), room.stay_connected())
        tasks = [asyncio.create_task(part) for part in parts]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self._closed.set()
            for task in tasks:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

    async def finish(self) -> None:
        """Before a planned stop, accept no more connections and wait for the running requests."""
        self._closing.set()
        await self._closed.wait()
