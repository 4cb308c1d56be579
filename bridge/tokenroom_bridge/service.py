"""Runs the bridge's core on a link and a clock."""

import asyncio
import time

import structlog

from tokenroom_bridge.core import Bridge
from tokenroom_bridge.events import Event, Note, RequestNote, Tick
from tokenroom_common.request_log import RequestLog
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()

_TICKS_PER_HEARTBEAT = 4


async def finish_jobs(bridge: Bridge, limits: Limits) -> None:
    """Before a planned stop. A standby that has all the requests can adopt them instead."""
    while (
        bridge.scheduler.active
        and bridge.scheduler.by_key
        and not bridge.election.has_ready_standby
    ):
        bridge.intake.closed = not bridge.election.peers
        await asyncio.sleep(limits.heartbeat_s / _TICKS_PER_HEARTBEAT)


def _write(note: Note, requests: RequestLog) -> None:
    if not isinstance(note, RequestNote):
        (log.warning if note.warning else log.info)(note.event, **note.fields)
    elif note.event == "failover":
        requests.trouble(note.event, note.request_id, **note.fields)
    else:
        requests.ended(note.request_id, note.event, **note.fields)


async def serve_bridge(link: Link, limits: Limits, bridge: Bridge | None = None) -> None:
    """Serves until cancelled."""
    bridge = bridge or Bridge(link.address, limits)
    requests = RequestLog("bridge", limits)
    bridge.scheduler.notes_successes = requests.verbose

    def send(frame: Frame) -> None:
        try:
            link.send(frame)
        except BadRequestError as too_large:
            log.warning("frame_too_large", type=frame.type.value)
            if frame.type is Type.CLUSTER_RESPONSE and frame.payload["ok"]:
                error = ModelError(f"The answer could not be sent. {too_large.message}")
                payload = error.to_payload() | {"requestId": frame.request_id}
                send(Frame(frame.type, payload, frame.to))
            elif frame.type is Type.REQUEST:  # the text to continue has made it too large
                error = ModelError(f"The answer could not be continued. {too_large.message}")
                handle(Frame(Type.RESPONSE, error.to_payload() | {"requestId": frame.request_id}))

    def handle(event: Event) -> None:
        for action in bridge.handle(event, time.monotonic()):
            if isinstance(action, Note):
                _write(action, requests)
            else:
                send(action)

    async with asyncio.TaskGroup() as group:
        group.create_task(link.run(handle))
        while True:
            handle(Tick(link.hearing))
            await asyncio.sleep(limits.heartbeat_s / _TICKS_PER_HEARTBEAT)
