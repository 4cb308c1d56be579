"""Builds a gateway's monitoring from the settings."""

from tokenroom.room import RoomBackend
from tokenroom_cli.settings import Settings
from tokenroom_gateway.monitoring.monitor import Monitor


def monitor_of(settings: Settings, room: RoomBackend) -> Monitor:
    return Monitor(
        room, settings.home, settings.cloud_prices, settings.channel_urls, settings.limits
    )
