"""Builds the HTTP app from the settings, for a gateway or for a box's own port."""

import socket

import structlog
from starlette.types import ASGIApp

from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_common.hostnames import is_loopback
from tokenroom_gateway.access import Access
from tokenroom_gateway.agents.agent import Agents
from tokenroom_gateway.app import create_app
from tokenroom_gateway.console.routes import RoomConsole
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.monitoring.monitor import Monitor
from tokenroom_protocol.interfaces import Backend

log = structlog.get_logger()


def build_app(
    settings: Settings,
    backend: Backend,
    listener: socket.socket,
    role: str,
    needs_model: bool,
    monitor: Monitor | None = None,
    room: RoomConsole | None = None,
    agents: Agents | None = None,
) -> ASGIApp:
    """Return the app to serve on `listener`, and log its address."""
    # By default only loopback checks Host: we cannot know the names that other machines use.
    check_host = settings.check_host or is_loopback(listener.getsockname()[0])
    access = Access(
        KeyStore(settings.home),
        api_key=settings.wrapper_api_key,
        hosts=frozenset(map(str.lower, settings.allowed_hosts)) if check_host else None,
        origins=frozenset(origin.rstrip("/") for origin in settings.allowed_origins),
    )
    log.info(f"{role}_listening", url=ports.local_url("http", listener))
    aliases, limits = settings.model_aliases, settings.limits
    return create_app(backend, access, aliases, limits, needs_model, monitor, room, agents)
