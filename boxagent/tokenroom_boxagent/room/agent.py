"""The box in its room: heartbeats, and answers to the direct messages."""

import asyncio
import contextlib
import math
import time

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.operator.commands import CommandRunner
from tokenroom_boxagent.room.requests import Jobs
from tokenroom_protocol import cards
from tokenroom_protocol.cards import AgentInfo
from tokenroom_protocol.commands import COMMAND_TYPES
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Frame, Payload, Role, Type
from tokenroom_protocol.interfaces import Link, LinkEvent, LinkUp
from tokenroom_protocol.text import shorten

log = structlog.get_logger()


class Agent:
    def __init__(self, box: Box, link: Link, control: CommandRunner) -> None:
        self._box = box
        self._control = control
        self._tasks = asyncio.TaskGroup()
        self._detail_asks: asyncio.Queue[Frame] = asyncio.Queue(box.limits.waiting_per_model)
        self._link = link
        self._limits = box.limits
        self._instance_id = cards.instance_id(box.node)
        self._jobs = Jobs(box, link)
        self._connections = 0
        self._refused_at = -math.inf

    async def run(self) -> None:
        """Serves until cancelled."""
        try:
            async with self._tasks as group:
                group.create_task(self._link.run(self._handle))
                group.create_task(self._beat())
                group.create_task(self._tell_details())
        finally:
            await self._jobs.cancel_all()

    @property
    def _refused(self) -> bool:
        """A bridge repeats its refusal at every heartbeat, for as long as it holds."""
        return time.monotonic() - self._refused_at < 2 * self._limits.heartbeat_s

    async def _beat(self) -> None:
        while True:
            self._send_heartbeat()
            self._jobs.expire()
            changed = self._box.changed
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.heartbeat_s):
                    await changed.wait()

    def _report(self) -> Payload:
        agent = AgentInfo(connection=self._connections, term=self._jobs.term)
        return self._box.report().model_copy(update={"agent": agent}).to_payload()

    def _send_heartbeat(self) -> None:
        self._link.send(Frame(Type.MODELS, self._report() | {"requestId": ""}, to=Role.BRIDGES))

    def _handle(self, event: LinkEvent) -> None:
        if isinstance(event, LinkUp):
            self._connections += 1
            self._box.hurries_load_news = event.extensions
            self._send_heartbeat()
        elif isinstance(event, Frame):
            match event.type:
                case Type.MODELS_REQUEST:
                    self._take_poll(event)
                case Type.REQUEST if self._is_for_us(
                    event, self._box.serves(event.payload.get("model"))
                ):
                    self._jobs.take(event)
                case Type.RESPONSE if event.to == self._link.address and "cancel" in event.payload:
                    self._jobs.cancel(event)
                case kind if kind in COMMAND_TYPES and self._is_for_us(event, unnamed=True):
                    receipt = self._control.take(event, self._tasks)
                    self._reply(event, Type.RESPONSE, receipt | {"instanceId": self._instance_id})

    def _take_poll(self, frame: Frame) -> None:
        refusal = frame.payload.get("refusal")
        if isinstance(refusal, str) and frame.to == self._link.address:
            if not self._refused:
                log.warning("box_refused", reason=shorten(refusal, 1000))
            self._refused_at = time.monotonic()
        elif self._refused and frame.to != self._link.address:
            return
        elif "term" in frame.payload and frame.sender is not None:
            self._send_heartbeat()  # first, so that the bridge knows the cards of the jobs
            self._jobs.tell(frame)
        elif frame.payload.get("detail") is not True:
            self._reply(frame, Type.MODELS, self._report())
        elif (
            not self._detail_asks.full() and len(frame.request_id) <= self._limits.request_id_bytes
        ):
            self._detail_asks.put_nowait(frame.without_payload())

    async def _tell_details(self) -> None:
        """Apart from the rest, because reading the hardware takes a moment."""
        while True:
            asked = await self._detail_asks.get()
            detail = await self._control.detail()
            self._reply(asked, Type.MODELS, self._report() | {"detail": detail.to_payload()})

    def _reply(self, asked: Frame, kind: Type, payload: Payload) -> None:
        with contextlib.suppress(BadRequestError):  # a requestId that fills the whole frame
            self._link.send(asked.reply(kind, payload))

    def _is_for_us(self, frame: Frame, unnamed: bool) -> bool:
        """`unnamed` is the answer for a frame that names no box."""
        if frame.to == self._link.address:
            return True
        target = frame.payload.get("targetInstance")
        return not self._refused and (bool(target == self._instance_id) if target else unnamed)
