"""Runs the bridge's core: feeds it a link's messages and the time, and carries out its actions."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

import structlog

from tokenroom_bridge.core import Bridge
from tokenroom_bridge.events import Event, FailedOver, LogEntry, RequestEnded, Tick
from tokenroom_common.neighbour import Neighbour
from tokenroom_common.request_log import RequestLog
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import (
    BoxRequest,
    BoxResponse,
    ClusterResponse,
    Message,
    SleeperOrder,
    SleepMessage,
)
from tokenroom_protocol.payloads import RawOutcome

log = structlog.get_logger()

_TICKS_PER_TIMEOUT = 4


class BridgeService:
    def __init__(
        self, link: Link, limits: Limits, home: Path, policy: str = "least-in-flight"
    ) -> None:
        self._link = link
        self._tick_s = limits.heartbeat_s / _TICKS_PER_TIMEOUT
        self._busy_tick_s = min(self._tick_s, limits.box_suspect_s / _TICKS_PER_TIMEOUT)
        self._bridge = Bridge(link.address, limits, policy)
        self._request_log = RequestLog("bridge", limits)
        self._neighbour = Neighbour(self._send_as_neighbour, home, limits)

    async def run(self) -> None:
        """Serve until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._link.run(self._receive))
            group.create_task(self._neighbour.run())
            while True:
                self._handle(Tick(self._link.hearing))
                is_busy = bool(self._bridge.jobs.running)
                await asyncio.sleep(self._busy_tick_s if is_busy else self._tick_s)

    async def finish(self) -> None:
        """Before a planned stop, wait until the jobs have ended or a standby can adopt them."""
        bridge, election = self._bridge, self._bridge.election
        while election.active and bridge.jobs.by_key and not election.has_ready_standby:
            bridge.intake.closed = not election.peers
            await asyncio.sleep(self._tick_s)

    def _receive(self, event: Event) -> None:
        self._handle(event)
        if isinstance(event, SleepMessage):
            self._neighbour.take(event)

    def _send_as_neighbour(self, message: Message) -> None:
        """The relay returns nothing to its sender, so our own core gets a copy directly."""
        if message.to in (Role.BRIDGES, self._link.address):
            own = replace(message, sender=self._link.address)
            asyncio.get_running_loop().call_soon(self._handle, own)
        if message.to != self._link.address:
            self._link.send(message)

    def _handle(self, event: Event) -> None:
        for action in self._bridge.handle(event, time.monotonic()):
            match action:
                case SleeperOrder() if action.to == self._link.address:
                    self._neighbour.take(replace(action, sender=action.to))
                case Message():
                    self._send(action)
                case RequestEnded():
                    fields = {"model": action.model, "node": action.node, "ms": action.elapsed_ms}
                    self._request_log.ended(action.request_id, action.outcome, **fields)
                case FailedOver():
                    self._request_log.warn("failover", action.request_id, node=action.node)
                case LogEntry():
                    (log.warning if action.warning else log.info)(action.event, **action.fields)

    def _send(self, message: Message) -> None:
        try:
            self._link.send(message)
        except BadRequestError as too_large:
            log.warning("frame_too_large", type=type(message).__name__)
            request_id = message.request_id
            if isinstance(message, ClusterResponse) and message.outcome.ok:
                error = RawOutcome.of(ModelError(f"The answer could not be sent. {too_large}"))
                self._send(ClusterResponse(request_id=request_id, to=message.to, outcome=error))
            elif isinstance(message, BoxRequest):  # the text to continue has made it too large
                error = RawOutcome.of(ModelError(f"The answer could not be continued. {too_large}"))
                self._handle(BoxResponse(request_id=request_id, outcome=error))
