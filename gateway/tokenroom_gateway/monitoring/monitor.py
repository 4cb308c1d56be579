"""Wires up a gateway's monitoring: the counters, the routes and the background tasks."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path

import structlog
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom._room_backend import RoomBackend
from tokenroom_gateway.caller import caller_of
from tokenroom_gateway.monitoring.alerts import Alerts
from tokenroom_gateway.monitoring.channel_routes import channel_routes
from tokenroom_gateway.monitoring.channels import Channel
from tokenroom_gateway.monitoring.counters import RequestCounters
from tokenroom_gateway.monitoring.energy_recorder import EnergyRecorder
from tokenroom_gateway.monitoring.prices import Prices
from tokenroom_gateway.monitoring.snapshot import ClusterSnapshot, take_snapshot
from tokenroom_gateway.monitoring.usage_recorder import UsageRecorder
from tokenroom_gateway.monitoring.usage_routes import usage_routes
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()

_ONLY_ASKS = "An ask-only member cannot watch the boxes. It alerts only if the room is unreachable."


class Monitor:
    def __init__(
        self,
        room: RoomBackend,
        home: Path,
        prices: Prices,
        channel_urls: Mapping[str, str],
        limits: Limits,
    ) -> None:
        self.counters = RequestCounters(limits)
        self.energy = EnergyRecorder(room, home, limits)
        self._room = room
        self._limits = limits
        self._recorder = UsageRecorder(home, self.counters, limits)
        self._channels = {name: Channel(name, url, limits) for name, url in channel_urls.items()}
        self.routes = [
            *usage_routes(self._recorder, self.energy, prices, limits),
            *channel_routes(self._channels, limits),
            Route("/metrics", self._metrics),
        ]

    async def run(self) -> None:
        """Save usage and send alerts. Cancel it after the last request: it then saves the rest."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._recorder.run())
            group.create_task(self.energy.run())
            for channel in self._channels.values():
                group.create_task(channel.run())
            if self._channels:
                group.create_task(self._send_alerts())

    async def _look(self) -> ClusterSnapshot | None:
        snapshot = await take_snapshot(self._room)
        if snapshot and snapshot.overview:
            self.energy.note(snapshot.overview)
        return snapshot

    async def _send_alerts(self) -> None:
        alerts, has_explained = Alerts(self._limits), False
        while True:
            snapshot = await self._look()
            if snapshot and snapshot.is_withheld and not has_explained:
                has_explained = True
                log.info("alerts_limited", reason=_ONLY_ASKS)
            boxes = snapshot.boxes_for_alerts if snapshot else None
            if alert := alerts.observe(boxes, time.monotonic()):
                log.info("recovery" if alert.is_recovery else "alert", text=alert.text)
                for channel in self._channels.values():
                    channel.post(alert.text, "success" if alert.is_recovery else "failure")
            await asyncio.sleep(self._limits.heartbeat_s)

    async def _metrics(self, request: Request) -> Response:
        from tokenroom_gateway.monitoring import metrics  # most gateways are never scraped

        caller_of(request).refuse_limited_key("read the metrics")
        snapshot = await self._look()
        text = metrics.render(self.counters, snapshot, saves_usage=self._recorder.fault is None)
        return Response(text, media_type=metrics.CONTENT_TYPE)
