"""The box as a peer in its room: sends heartbeats, and passes each message to its handler."""

import asyncio
import contextlib
import math
import time

import structlog

from tokenroom_boxagent.operator.commands import CommandRunner
from tokenroom_boxagent.rest.sleep import Sleep
from tokenroom_boxagent.room.library_messages import LibraryMessages
from tokenroom_boxagent.room.line_report import steady_report
from tokenroom_boxagent.room.requests import RoomRequests
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol import cards, messages
from tokenroom_protocol.cards import AgentInfo, LineReport
from tokenroom_protocol.commands import BoxDetail, BoxStatus
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link, LinkEvent, LinkUp
from tokenroom_protocol.payloads import Raw, RawOutcome
from tokenroom_protocol.text import shorten

log = structlog.get_logger()

_KEEP_AWAKE = (messages.OperatorCommand, messages.LibraryStep, messages.ReadWeights)


class Agent:
    def __init__(
        self,
        backend: BoxBackend,
        link: Link,
        commands: CommandRunner,
        weights: WeightStore,
        library: LibraryMessages,
        sleep: Sleep,
    ) -> None:
        self._box, self._limits = backend.box, backend.box.limits
        self._admission = backend.admission
        self._link = link
        self._commands = commands
        self._weights = weights
        weights.connect(link)
        self._library = library
        self._sleep = sleep
        self._requests = RoomRequests(backend, link)
        self._tasks = asyncio.TaskGroup()
        self._want_details = asyncio.Queue[tuple[str, str | None]](self._limits.waiting_per_model)
        """The request ids and senders of those who have asked for the box's details."""
        self._instance_id = cards.instance_id(self._box.node)
        self._connections = 0
        self._line = LineReport()
        self._refused_at = -math.inf

    async def run(self) -> None:
        """Serve until cancelled."""
        try:
            async with self._tasks as group:
                group.create_task(self._link.run(self._handle))
                group.create_task(self._send_heartbeats())
                group.create_task(self._send_details())
                group.create_task(self._library.run())
                group.create_task(self._sleep.run())
        finally:
            await self._requests.cancel_all()

    def _handle(self, event: LinkEvent) -> None:  # noqa: C901 (one case for each message)
        self._weights.handle(event)
        if isinstance(event, _KEEP_AWAKE) and event.to == self._link.address:
            self._box.note_activity()
        match event:
            case messages.BoxRequest() if self._is_for_us(event):
                self._requests.take_request(event)
            case messages.DropAttempt() if event.to == self._link.address:
                self._requests.take_drop(event)
            case messages.ListJobs() if self._may_answer(event):
                self._send_report()  # first, so that the bridge knows the cards of the jobs
                self._requests.list_jobs(event)
            case messages.ListCards(request_id=cards.PROBE_ID) if event.to == self._link.address:
                self._send_report()  # a heartbeat is smaller than a reply, and passes other frames
            case messages.RecallJob():
                self._requests.recall(event)
            case messages.ListCards(with_detail=False) if self._may_answer(event):
                self._send_report(event.request_id, event.sender)
            case messages.ListCards() if self._may_answer(event):
                if len(event.request_id) <= self._limits.request_id_bytes:
                    with contextlib.suppress(asyncio.QueueFull):
                        self._want_details.put_nowait((event.request_id, event.sender))
            case messages.RefuseBox(resets_term=True) if event.to == self._link.address:
                self._requests.term = 0
                self._connections += 1  # so that the bridge sends again what we have ignored
                self._send_report()
            case messages.RefuseBox() if event.to == self._link.address:
                if not self._is_refused:
                    log.warning("box_refused", reason=shorten(event.reason, 1000))
                self._refused_at = time.monotonic()
            case messages.OperatorCommand() if self._is_for_us(event):
                receipt = self._commands.take(event, self._tasks)
                outcome = RawOutcome.of(receipt, instanceId=self._instance_id)
                self._reply(
                    messages.BoxResponse(
                        request_id=event.request_id, to=event.sender, outcome=outcome
                    )
                )
            case messages.AskLibrary() | messages.LibraryCopy() if event.to == self._link.address:
                self._library.take(event)
            case messages.LibraryStep() if event.to == self._link.address:
                if self._requests.accept_term(event.step.term):
                    self._library.residents.take_step(event.step)
            case messages.AnnounceSleep() | messages.WakeOffer() | messages.SleeperOrder():
                self._sleep.take(event)
            case LinkUp():
                self._connections += 1
                self._box.announces_load = event.extensions
                self._send_report()

    @property
    def _is_refused(self) -> bool:
        # A bridge repeats its refusal after every heartbeat, for as long as it holds.
        return time.monotonic() - self._refused_at < 2 * self._limits.heartbeat_s

    def _may_answer(self, message: messages.Message) -> bool:
        """A refused box may have another's name, so it answers only at its own address."""
        return message.to == self._link.address or not self._is_refused

    def _is_for_us(self, message: messages.BoxRequest | messages.OperatorCommand) -> bool:
        if message.to == self._link.address:
            return True
        if self._is_refused or message.target not in (None, self._instance_id):
            return False
        if message.target or isinstance(message, messages.OperatorCommand):
            return True
        return len(self._admission.models_meant(message.work.kind, message.work.model)) == 1

    async def _send_heartbeats(self) -> None:
        """Send one at every interval, and one whenever a card changes."""
        while True:
            self._send_report()
            self._requests.expire()
            changed = self._box.changed
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._limits.heartbeat_s):
                    await changed.wait()

    async def _send_details(self) -> None:
        """Answer in a task of its own, because reading the hardware takes a moment."""
        while True:
            request_id, sender = await self._want_details.get()
            self._send_report(request_id, sender, await self._commands.detail())

    def _send_report(
        self, request_id: str = "", to: str | None = Role.BRIDGES, detail: BoxDetail | None = None
    ) -> None:
        """Describe the box. Without arguments, this is a heartbeat."""
        self._line = steady_report(self._line, self._link.line_speed)
        agent = AgentInfo(connection=self._connections, term=self._requests.term, line=self._line)
        report = self._box.report(agent, self._library.residents.report())
        status = Raw.of(BoxStatus(**dict(report), detail=detail))
        self._reply(
            messages.CardsReply(
                request_id=request_id, to=to, instance_id=self._instance_id, report=status
            )
        )

    def _reply(self, message: messages.Message) -> None:
        with contextlib.suppress(BadRequestError):  # a request id that fills the whole frame
            self._link.send(message)
