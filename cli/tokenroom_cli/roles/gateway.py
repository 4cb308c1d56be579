import asyncio

from tokenroom._room_backend import RoomBackend
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.http import serve_backend
from tokenroom_cli.settings import Settings
from tokenroom_common.link import WebSocketLink
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.logins import Logins
from tokenroom_gateway.console.routes import RoomConsole
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link


class GatewayRole:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        host, port = settings.gateway_host, settings.gateway_port
        self._listener = ports.bind_http(settings, host, port, "gateway", "--port")
        self.url = ports.local_url("http", self._listener)
        self._logins = Logins(settings.home, settings.limits)
        self._closing = asyncio.Event()
        self._closed = asyncio.Event()

    async def finish(self) -> None:
        self._closing.set()
        await self._closed.wait()

    async def run(
        self, room: RoomBackend, *, needs_model: bool = False, console_link: Link | None = None
    ) -> None:
        settings = self._settings
        watch = Dashboard(
            room, console_link or WebSocketLink(settings, Role.CLIENTS), settings.limits
        )
        watching = asyncio.create_task(watch.run())
        monitor = Monitor(
            room, settings.home, settings.cloud_prices, settings.channel_urls, settings.limits
        )
        monitoring = asyncio.create_task(monitor.run())
        linked = asyncio.create_task(room.stay_connected())
        serving = asyncio.create_task(
            serve_backend(
                settings,
                room,
                self._listener,
                "gateway",
                needs_model=needs_model,
                closing=self._closing,
                monitor=monitor,
                room=RoomConsole(watch, self._logins),
            )
        )
        try:
            done, _ = await asyncio.wait(
                [linked, serving, watching, monitoring], return_when=asyncio.FIRST_COMPLETED
            )
            done.pop().result()
        finally:
            self._closed.set()
            # In this order: the cancels of the callers' jobs must still reach the room.
            for task in (serving, watching, monitoring, linked):
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
