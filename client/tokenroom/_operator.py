"""The operator's client: finds the boxes, sends them signed commands and follows those."""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import orjson

from tokenroom._name_clashes import holders_by_name, one_per_model
from tokenroom_common.link import WebSocketLink
from tokenroom_common.settings import RoomSettings
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol import frames, messages
from tokenroom_protocol.commands import (
    BoxDetail,
    BoxStatus,
    CardLog,
    Command,
    CommandResult,
    CommandType,
    Notice,
    Operation,
    Order,
    Receipt,
    SignedCommand,
)
from tokenroom_protocol.errors import (
    BadRequestError,
    BoxOfflineError,
    ForbiddenError,
    TokenroomError,
    UnreachableError,
)
from tokenroom_protocol.frames import Role
from tokenroom_protocol.identity import Holder
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Message
from tokenroom_protocol.overview import ModelListing
from tokenroom_protocol.payloads import Raw, RawOutcome

_POLL_S = 0.2
_ASK_BRIDGE = messages.ListModels(to=Role.BRIDGES, with_overview=True)


@dataclass(frozen=True)
class RemoteBox:
    address: str | None
    """None for a box of the base protocol, which takes no commands of ours."""
    status: BoxStatus


class Operator:
    """Talks to boxes directly, so it works without a bridge. Pass the link's events to `handle`."""

    def __init__(self, link: Link, key: OperatorKey | None, limits: Limits) -> None:
        self.key = key
        self.first_contact: asyncio.Future[LinkUp | LinkDown] = asyncio.Future()
        self.down: LinkDown | None = None
        self._link = link
        self._limits = limits
        self._replies: dict[str, asyncio.Queue[Message]] = {}

    def handle(self, event: LinkEvent) -> None:
        if isinstance(event, Message):
            if (replies := self._replies.get(event.request_id)) and not replies.full():
                replies.put_nowait(event)
            return
        self.down = event if isinstance(event, LinkDown) else None
        if not self.first_contact.done():
            self.first_contact.set_result(event)

    def with_key(self, key: OperatorKey | None) -> "Operator":
        """Return an operator that shares this one's link and replies, and signs with `key`."""
        other = copy.copy(self)
        other.key = key
        return other

    async def boxes(self) -> list[RemoteBox]:
        """Return the boxes, with their details.

        It listens for one heartbeat interval, and longer for a box that is known to be there:
        the bridge lists it as online, or it has answered but its details are yet to come.
        """
        found: dict[tuple[str, str], RemoteBox] = {}
        online: set[str] = set()
        limits, started_at = self._limits, time.monotonic()
        timeout_s = max(limits.bridge_silence_s, limits.heartbeat_s)  # for the first reply
        questions = messages.ListCards(), messages.ListCards(with_detail=True), _ASK_BRIDGE
        with self._ask(*questions) as replies:
            while reply := await _next(replies, started_at + timeout_s - time.monotonic()):
                if isinstance(reply, messages.BoxResponse) and not (reply.sender or reply.member):
                    _raise_if_forbidden(reply)  # by the relay, for an ask-only member
                elif status := _status_in(reply):
                    box = RemoteBox(reply.sender if status.agent else None, status)
                    key = (status.node, box.address or "")
                    if status.detail or key not in found:
                        found[key] = box
                elif (listing := _listing_in(reply)) and listing.overview:
                    online = {load.node for load in listing.overview.boxes if load.online}
                    online -= {load.node for load in listing.overview.asleep}
                lacks_box = online - {node for node, _ in found}
                lacks_detail = any(box.address and not box.status.detail for box in found.values())
                timeout_s = (
                    limits.list_timeout_s if lacks_box or lacks_detail else limits.heartbeat_s
                )
        return [found[key] for key in sorted(found)]

    async def bridge_listing(self, wake: str | None = None) -> ModelListing | None:
        """Return the active bridge's models and overview, or None if no bridge answers soon."""
        question = replace(_ASK_BRIDGE, wake=wake)
        return _listing_in(await self.exchange(question, self._limits.bridge_silence_s))

    async def exchange(self, question: Message, timeout_s: float | None = None) -> Message | None:
        """Send a message, and return its first reply, or None if none comes soon."""
        with self._ask(question) as replies:
            return await _next(replies, timeout_s or self._limits.list_timeout_s)

    async def command(
        self,
        box: RemoteBox,
        kind: CommandType,
        order: Order,
        on_progress: Callable[[Operation], None],
        on_notice: Callable[[Notice], None],
    ) -> CommandResult:
        """Send a command and follow it to its end. If we go away, the box carries on."""
        nonce = await self.submit(box, kind, order)
        earlier = box.status.detail.notices if box.status.detail else []
        last_notice = max((notice.number for notice in earlier), default=0)
        while True:
            detail = await self._detail_of(box)
            operation = next((op for op in detail.operations if op.nonce == nonce), None)
            fields = operation.outcome if operation else None
            outcome = None if fields is None else RawOutcome(fields).read(CommandResult)
            failure = outcome.message if isinstance(outcome, TokenroomError) else ""
            for notice in detail.notices:
                if notice.number > last_notice:
                    last_notice = notice.number
                    if notice.message not in failure:
                        on_notice(notice)
            if operation is None:
                raise UnreachableError(f"The command did not reach {box.status.node!r}. Try again.")
            on_progress(operation)
            if isinstance(outcome, TokenroomError):
                raise outcome
            if outcome is not None:
                return outcome
            await asyncio.sleep(_POLL_S)

    async def submit(self, box: RemoteBox, kind: CommandType, order: Order) -> str:
        """Send a command. Return the nonce under which the box's details report on it."""
        if kind is CommandType.LOAD and order.model:
            holders = await self._holders_elsewhere(order.model, box.status.node)
            order = order.model_copy(update={"holders": holders or None})
        nonce = frames.new_id("n")
        await self._send(box, kind, order, nonce)
        return nonce

    async def logs(self, box: RemoteBox, gpu: str | None) -> list[CardLog]:
        """Return the latest lines of a box's engines, or of the engine on one card."""
        order = Order(logs=True, gpu=gpu)
        receipt = await self._send(box, CommandType.LOAD, order, frames.new_id("n"))
        if receipt is None:
            raise BoxOfflineError(f"The box {box.status.node!r} did not answer. Try again.")
        return receipt.logs or []

    def sign(
        self, box: RemoteBox, kind: CommandType, order: Order, nonce: str
    ) -> messages.OperatorCommand:
        """Return the command's message. Without a key it is unsigned, for --trust-room."""
        assert box.address is not None
        now = time.time_ns() // 1_000_000
        command = Command(type=kind.value, box=box.address, time=now, nonce=nonce, order=order)
        signed = SignedCommand(command=orjson.dumps(command.to_payload()).decode())
        if self.key is not None:
            signed = signed.model_copy(update={"signature": self.key.sign(signed.signed_bytes)})
        return messages.OperatorCommand(
            to=box.address, type=kind, target=box.status.instance_id, signed=Raw.of(signed)
        )

    async def _send(
        self, box: RemoteBox, kind: CommandType, order: Order, nonce: str
    ) -> Receipt | None:
        """Return the box's receipt, or None if none comes soon. Raise the box's refusal."""
        node = box.status.node
        if box.address is None:
            raise BadRequestError(
                f"The box {node!r} does not run tokenroom, so it takes no orders."
            )
        if box.status.agent and box.status.agent.version < order.first_box_version:
            lack = "does not know that command, or one of its flags. Upgrade it."
            if order.options and order.model:
                lack = f"would ignore the options ({order.options.describe()}). "
                lack += "Upgrade it, or leave them out."
            raise BadRequestError(f"The box {node!r} runs an older tokenroom, which {lack}")
        reply = await self.exchange(self.sign(box, kind, order, nonce))
        receipt = reply.outcome.read(Receipt) if isinstance(reply, messages.BoxResponse) else None
        if isinstance(receipt, TokenroomError):
            raise receipt
        return receipt

    async def _holders_elsewhere(self, name: str, node: str) -> list[Holder]:
        """Return what other boxes hold under a name, so that a box can check a load against it."""
        # The bridge also knows the boxes that are slow to answer.
        boxes, listing = await asyncio.gather(self.boxes(), self.bridge_listing())
        overview = listing.overview if listing else None
        holders = holders_by_name([box.status for box in boxes], overview).get(name, [])
        return one_per_model(holder for holder in holders if holder.node != node)

    async def _detail_of(self, box: RemoteBox) -> BoxDetail:
        give_up_at = time.monotonic() + self._limits.resume_s
        while time.monotonic() < give_up_at:
            reply = await self.exchange(messages.ListCards(to=box.address, with_detail=True))
            if (status := _status_in(reply)) and status.detail:
                return status.detail
        raise BoxOfflineError(
            f"The box {box.status.node!r} stopped answering. `tokenroom status` shows how it ended."
        )

    @contextlib.contextmanager
    def _ask(self, *questions: Message) -> Iterator[asyncio.Queue[Message]]:
        """Send messages under one new id, and collect the replies while the block runs."""
        request_id = frames.new_id("o")
        replies = self._replies[request_id] = asyncio.Queue[Message](2 * self._limits.room_peers)
        try:
            for question in questions:
                self._link.send(replace(question, request_id=request_id))
            yield replies
        finally:
            del self._replies[request_id]


@contextlib.asynccontextmanager
async def connect_operator(settings: RoomSettings) -> AsyncIterator[Operator]:
    """Yield an operator on a link of its own, with this machine's key if it has one."""
    link = WebSocketLink(settings, Role.CLIENTS)
    operator = Operator(link, OperatorKey.load(settings.home), settings.limits)
    running = asyncio.create_task(link.run(operator.handle))
    try:
        either: list[asyncio.Future[Any]] = [running, operator.first_contact]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        if isinstance(contact := operator.first_contact.result(), LinkDown):
            raise UnreachableError(contact.reason)
        yield operator
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def _next(replies: asyncio.Queue[Message], timeout_s: float) -> Message | None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await replies.get()
    return None


def _raise_if_forbidden(reply: messages.BoxResponse) -> None:
    if isinstance(outcome := reply.outcome.read(Receipt), ForbiddenError):
        raise outcome


def _listing_in(reply: Message | None) -> ModelListing | None:
    if not isinstance(reply, messages.ModelsReply):
        return None
    try:
        return reply.listing.read(ModelListing)
    except BadRequestError:  # another program's bridge must not keep us from the boxes
        return ModelListing(models=[])


def _status_in(reply: Message | None) -> BoxStatus | None:
    with contextlib.suppress(BadRequestError):
        if isinstance(reply, messages.CardsReply):
            return reply.report.read(BoxStatus)
    return None
