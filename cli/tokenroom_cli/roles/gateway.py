"""Builds a gateway from the settings."""

from tokenroom._room_backend import RoomBackend
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.http import build_app
from tokenroom_cli.settings import Settings
from tokenroom_common.invitation_line import urls_for_others
from tokenroom_common.link import WebSocketLink
from tokenroom_gateway.agents.agent import Agents
from tokenroom_gateway.console.dashboard import Dashboard
from tokenroom_gateway.console.logins import Logins
from tokenroom_gateway.console.membership import Membership
from tokenroom_gateway.console.operator_link import OperatorLink
from tokenroom_gateway.console.routes import RoomConsole
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_gateway.service import GatewayService
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link


class GatewayRole:
    """Binds the gateway's port at once, and wires its parts when it is given a room."""

    def __init__(self, settings: Settings, *, beside_box: bool = False) -> None:
        self._settings = settings
        self._agents = Agents(settings.agents, settings.agent, settings.limits)
        host, port = settings.gateway_host, settings.gateway_port
        self._listener = ports.bind_http(settings, host, port, "gateway", "--port")
        self.url = ports.local_url("http", self._listener)
        self._logins = Logins(settings.home, settings.limits)
        # Beside a box, a request also takes a file for its engine, and the box has a port too.
        file_share = 0.4 if beside_box else 1
        self._service = GatewayService(self._listener, settings.limits, file_share)
        self.finish = self._service.finish

    async def run(
        self,
        room: RoomBackend,
        *,
        needs_model: bool = False,
        console_link: Link | None = None,
        relay_urls: list[str] | None = None,
    ) -> None:
        """`relay_urls` are for invitations, if the settings do not have the relay's addresses."""
        settings, limits = self._settings, self._settings.limits
        link = OperatorLink(console_link or WebSocketLink(settings, Role.CLIENTS), limits)
        membership = Membership(
            link, lambda: relay_urls or urls_for_others(settings), settings.operator_keys, limits
        )
        monitor = Monitor(room, settings.home, settings.cloud_prices, settings.channel_urls, limits)
        dashboard = Dashboard(
            room, link, settings.home, settings.operator_keys, limits, monitor.energy.note
        )
        console = RoomConsole(dashboard, membership, self._logins)
        app = build_app(
            settings, room, self._listener, "gateway", needs_model, monitor, console, self._agents
        )
        await self._service.run(app, room, dashboard, monitor, self._agents)
