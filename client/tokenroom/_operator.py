"""The operator's side: finds the boxes, sends them signed commands and follows those."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from tokenroom._name_clashes import holders_by_name, one_per_model
from tokenroom_common.link import WebSocketLink
from tokenroom_common.settings import RoomSettings
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol import frames
from tokenroom_protocol.commands import (
    BoxStatus,
    CardLog,
    Command,
    LogsReceipt,
    Notice,
    Operation,
    Order,
    SignedCommand,
)
from tokenroom_protocol.errors import (
    BadRequestError,
    BoxOfflineError,
    TokenroomError,
    UnreachableError,
)
from tokenroom_protocol.frames import Frame, Payload, Role, Type
from tokenroom_protocol.identity import Holder
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import Overview

_POLL_S = 0.2


@dataclass(frozen=True)
class RemoteBox:
    address: str | None
    """None for a box of the base protocol, which takes no commands of ours."""
    status: BoxStatus


class Operator:
    def __init__(self, link: Link, key: OperatorKey | None, limits: Limits) -> None:
        self._link = link
        self.key = key
        self._limits = limits
        self._listeners: dict[str, asyncio.Queue[Frame]] = {}
        self.first_contact: asyncio.Future[LinkUp | LinkDown] = asyncio.Future()
        self.down: LinkDown | None = None

    def handle(self, event: LinkEvent) -> None:
        if isinstance(event, Frame):
            if (replies := self._listeners.get(event.request_id)) and not replies.full():
                replies.put_nowait(event)
            return
        self.down = event if isinstance(event, LinkDown) else None
        if not self.first_contact.done():
            self.first_contact.set_result(event)

    async def boxes(self) -> list[RemoteBox]:
        """Every box that answers within a heartbeat's time, with its details."""
        found: dict[tuple[str, str], RemoteBox] = {}
        asking = Frame(Type.MODELS_REQUEST, {})
        started_at = time.monotonic()
        with self._asking(asking, Frame(asking.type, {"detail": True})) as replies:
            while True:
                # Details can take a while, so the plain answers tell whom to wait for.
                owed = any(box.address and not box.status.detail for box in found.values())
                patience_s = self._limits.list_timeout_s if owed else self._limits.heartbeat_s
                frame = await _next(replies, started_at + patience_s - time.monotonic())
                if frame is None:
                    return [found[key] for key in sorted(found)]
                if status := _status_in(frame):
                    box = RemoteBox(frame.sender if status.agent else None, status)
                    key = (status.node, box.address or "")
                    if status.detail or key not in found:
                        found[key] = box

    async def bridge_listing(self) -> Payload | None:
        """The active bridge's model list with its overview, or None if none answers soon."""
        asking = Frame(Type.CLUSTER_MODELS_REQUEST, {"detail": True}, Role.BRIDGES)
        with self._asking(asking) as replies:
            frame = await _next(replies, self._limits.bridge_silence_s)
        return frame.payload if frame else None

    async def command(
        self,
        box: RemoteBox,
        kind: Type,
        order: Order,
        on_progress: Callable[[Operation], None],
        on_notice: Callable[[Notice], None],
    ) -> str:
        """Returns the box's word on what it did. If we go away, the box still carries on."""
        return str((await self.outcome_of(box, kind, order, on_progress, on_notice)).get("message"))

    async def outcome_of(
        self,
        box: RemoteBox,
        kind: Type,
        order: Order,
        on_progress: Callable[[Operation], None],
        on_notice: Callable[[Notice], None],
    ) -> Payload:
        """As `command`, but returns all the fields of the outcome."""
        node, nonce = box.status.node, await self.submit(box, kind, order)
        told = (
            max((n.number for n in box.status.detail.notices), default=0)
            if box.status.detail
            else 0
        )
        while True:
            detail = (await self._status_of(box)).detail
            assert detail is not None
            operation = next((op for op in detail.operations if op.nonce == nonce), None)
            failure = str(((operation and operation.outcome) or {}).get("error"))
            for notice in detail.notices:
                if notice.number > told:
                    told = notice.number
                    if notice.message not in failure:
                        on_notice(notice)
            if operation is None:
                raise UnreachableError(f"The command did not reach {node!r}. Try again.")
            on_progress(operation)
            if operation.outcome is not None:
                if operation.outcome.get("ok") is not True:
                    raise TokenroomError.from_payload(operation.outcome)
                return operation.outcome
            await asyncio.sleep(_POLL_S)

    async def submit(self, box: RemoteBox, kind: Type, order: Order) -> str:
        """Returns the nonce under which the box's details tell how the command goes on."""
        if kind is Type.PROVISION_MODEL and order.model:
            holders = await self._holders_elsewhere(order.model, box.status.node)
            order = order.model_copy(update={"holders": holders or None})
        nonce = frames.new_id("n")
        await self._send(box, kind, order, nonce)
        return nonce

    async def logs(self, box: RemoteBox, gpu: str | None) -> list[CardLog]:
        """The latest lines of a box's engines, or of the one on this card."""
        order = Order(logs=True, gpu=gpu)
        receipt = await self._send(box, Type.PROVISION_MODEL, order, frames.new_id("n"))
        if receipt is None:
            raise BoxOfflineError(f"The box {box.status.node!r} did not answer. Try again.")
        return LogsReceipt.from_payload(receipt.payload).logs

    async def _send(self, box: RemoteBox, kind: Type, order: Order, nonce: str) -> Frame | None:
        """Returns the box's receipt if one comes soon, and raises its refusal."""
        node = box.status.node
        if box.address is None:
            raise BadRequestError(
                f"The box {node!r} does not run tokenroom, so it takes no orders."
            )
        if box.status.agent and box.status.agent.version < order.first_box_version:
            lack = "does not know that command. Upgrade it."
            if order.options and order.model:
                lack = f"would ignore the options ({order.options.describe()}). "
                lack += "Upgrade it, or leave them out."
            raise BadRequestError(f"The box {node!r} runs an older tokenroom, which {lack}")
        with self._asking(self.signed_frame(box, kind, order, nonce)) as replies:
            receipt = await _next(replies, self._limits.list_timeout_s)
        if receipt is not None and receipt.payload.get("ok") is not True:
            raise TokenroomError.from_payload(receipt.payload)
        return receipt

    async def _holders_elsewhere(self, name: str, node: str) -> list[Holder]:
        """Returns what other boxes hold under a name, so that a box can check a load against it."""
        # The bridge also knows the boxes that are slow to answer.
        boxes, listing = await asyncio.gather(self.boxes(), self.bridge_listing())
        payload = (listing or {}).get("overview")
        overview = Overview.from_payload(payload) if isinstance(payload, dict) else None
        holders = holders_by_name([box.status for box in boxes], overview).get(name, [])
        return one_per_model(holder for holder in holders if holder.node != node)

    def signed_frame(self, box: RemoteBox, kind: Type, order: Order, nonce: str) -> Frame:
        """Without a key it goes unsigned, which a box started with --trust-room accepts."""
        assert box.address is not None
        now = time.time_ns() // 1_000_000
        command = Command(type=kind.value, box=box.address, time=now, nonce=nonce, order=order)
        unsigned = SignedCommand(command=orjson.dumps(command.to_payload()).decode())
        payload = unsigned.to_payload() | {"targetInstance": box.status.instance_id}
        if self.key is not None:
            payload["signature"] = self.key.sign(unsigned.signed_bytes)
        return Frame(kind, payload, to=box.address)

    async def _status_of(self, box: RemoteBox) -> BoxStatus:
        give_up_at = time.monotonic() + self._limits.resume_s
        while time.monotonic() < give_up_at:
            asking = Frame(Type.MODELS_REQUEST, {"detail": True}, to=box.address)
            with self._asking(asking) as replies:
                frame = await _next(replies, self._limits.list_timeout_s)
            if frame is not None and (status := _status_in(frame)) and status.detail:
                return status
        raise BoxOfflineError(
            f"The box {box.status.node!r} stopped answering. `tokenroom status` shows how it ended."
        )

    @contextlib.contextmanager
    def _asking(self, *questions: Frame) -> Iterator[asyncio.Queue[Frame]]:
        request_id = frames.new_id("o")
        replies = self._listeners[request_id] = asyncio.Queue[Frame](2 * self._limits.room_peers)
        try:
            for frame in questions:
                payload = frame.payload | {"requestId": request_id}
                self._link.send(Frame(frame.type, payload, frame.to))
            yield replies
        finally:
            del self._listeners[request_id]


@contextlib.asynccontextmanager
async def connected(settings: RoomSettings) -> AsyncIterator[Operator]:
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


async def _next(replies: asyncio.Queue[Frame], seconds: float) -> Frame | None:
    try:
        async with asyncio.timeout(seconds):
            return await replies.get()
    except TimeoutError:
        return None


def _status_in(frame: Frame) -> BoxStatus | None:
    try:
        return BoxStatus.from_payload(frame.payload) if frame.type is Type.MODELS else None
    except BadRequestError:
        return None
