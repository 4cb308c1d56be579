"""A room as a Backend: many requests over one link, sent again whenever contact was lost."""

import asyncio
import itertools
import time
from collections import deque
from typing import Any

from tokenroom._embedding_batches import in_batches
from tokenroom._pending_request import Exchange
from tokenroom_protocol import batch, errors, frames
from tokenroom_protocol.answer import AnyResult, ChatResult, CountResult, EmbedResult, Usage
from tokenroom_protocol.cards import ModelInfo, ModelList
from tokenroom_protocol.errors import BadRequestError, TokenroomError, UnreachableError
from tokenroom_protocol.frames import Frame, Payload, Role, Type
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp, OnDelta
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import Overview
from tokenroom_protocol.request import ChatRequest, estimate_tokens, weigh
from tokenroom_protocol.work import CountRequest, EmbedRequest, Work

# The bridge ends a request at its deadline; ours is only for an answer that got lost.
_DEADLINE_MARGIN = 1.1


class RoomBackend:
    def __init__(self, link: Link, limits: Limits) -> None:
        self._link = link
        self._limits = limits
        self._id_prefix = frames.new_id("r")
        self._ids = itertools.count()
        self._lists: dict[str, asyncio.Future[Payload | TokenroomError]] = {}
        self._wants_detail: set[str] = set()
        self._exchanges: dict[str, Exchange[Any]] = {}
        self._unsent: dict[str, Exchange[Any]] = {}
        self._held_bytes = 0
        self._sent_bytes = 0
        self._owed_cancels: deque[str] = deque(maxlen=limits.waiting_per_model)
        self._busy = asyncio.Event()
        self._bridge_heard_at = 0.0
        self._deadline_s = limits.deadline_s
        self.down: LinkDown | None = LinkDown("Not connected to the relay yet.")
        self.tried = asyncio.Event()
        """Set once the first try to connect has ended, either way."""

    async def run(self) -> None:
        watch = asyncio.create_task(self._watch())
        try:
            await self._link.run(self._handle)
        finally:
            watch.cancel()

    def close(self) -> None:
        """Ends what is running here and at the engines. Call it before cancelling `run`."""
        closed = UnreachableError("The client was closed.")
        for request_id, exchange in self._exchanges.items():
            exchange.end(closed)
            self._cancel(request_id)
        for answer in self._lists.values():
            if not answer.done():
                answer.set_result(closed)

    async def models(self) -> list[ModelInfo]:
        return ModelList.from_payload(await self._list(detail=False)).models

    async def overview(self) -> Overview | None:
        """None from a bridge of an earlier release."""
        overview = (await self._list(detail=True)).get("overview")
        return Overview.from_payload(overview) if isinstance(overview, dict) else None

    async def _list(self, *, detail: bool) -> Payload:
        if self.down and self.tried.is_set():
            raise UnreachableError(self.down.reason)
        request_id = self._new_id()
        answer = self._lists[request_id] = asyncio.Future()
        if detail:
            self._wants_detail.add(request_id)
        try:
            self._ask_for_models(request_id)
            async with asyncio.timeout(self._limits.list_timeout_s):
                outcome = await answer
        except TimeoutError:
            raise self._unreachable() from None
        finally:
            del self._lists[request_id]
            self._wants_detail.discard(request_id)
        if isinstance(outcome, TokenroomError):
            raise outcome
        return outcome

    async def chat(self, request: ChatRequest, on_delta: OnDelta) -> ChatResult:
        return await self._ask(request, ChatResult, on_delta)

    async def embed(self, request: EmbedRequest) -> EmbedResult:
        try:
            return await in_batches(request, lambda part: self._ask(part, EmbedResult))
        except BadRequestError as error:
            if _is_from_older_release(error):
                raise BadRequestError(
                    "The bridge or the box is too old for embeddings. Upgrade tokenroom there."
                ) from None
            raise

    async def count_tokens(self, request: CountRequest) -> CountResult:
        try:
            async with asyncio.timeout(self._limits.list_timeout_s):
                return await self._ask(request, CountResult)
        except BadRequestError as error:
            if not _is_from_older_release(error):
                raise
        except TimeoutError:
            pass  # its cards are still starting
        tokens = estimate_tokens(request.chat)
        usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
        return CountResult(model=request.model or "", usage=usage, estimated=True)

    async def _ask(
        self, request: Work, kind: type[AnyResult], on_delta: OnDelta = lambda _: None
    ) -> AnyResult:
        request_id = request.trace_id or self._new_id()
        payload = request.to_payload() | {"requestId": request_id, "batches": True}
        if request.requester:
            payload["requester"] = request.requester
        # Weighed as it would be sent again, so that resuming is never what makes it too large.
        size = weigh(payload | {"resumeFrom": 2**31}, self._limits)
        if self._held_bytes + size > self._limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", self._limits.waiting_bytes)
        exchange = Exchange(payload, size, kind, on_delta)
        self._exchanges[request_id] = self._unsent[request_id] = exchange
        self._held_bytes += size
        self._busy.set()
        try:
            self._send_unsent()
            outcome = await exchange.outcome
        finally:
            self._retire(request_id, exchange)
        if isinstance(outcome, TokenroomError):
            raise outcome
        return outcome

    def _new_id(self) -> str:
        return f"{self._id_prefix}-{next(self._ids)}"

    def _ask_for_models(self, request_id: str) -> None:
        payload = {"requestId": request_id, "detail": request_id in self._wants_detail}
        self._link.send(Frame(Type.CLUSTER_MODELS_REQUEST, payload, Role.BRIDGES))

    def _cancel(self, request_id: str) -> None:
        if self.down:
            self._owed_cancels.append(request_id)
        else:
            self._link.send(Frame(Type.CLUSTER_CANCEL, {"requestId": request_id}, Role.BRIDGES))

    def _send_unsent(self) -> None:
        """A small request may pass large ones that wait for the window."""
        if self.down:
            return
        for request_id, exchange in list(self._unsent.items()):
            if self._limits.window_admits(self._sent_bytes, exchange.size):
                del self._unsent[request_id]
                self._sent_bytes += exchange.size
                self._link.send(exchange.request_frame())

    def _retire(self, request_id: str, exchange: Exchange[Any]) -> None:
        del self._exchanges[request_id]
        self._unsent.pop(request_id, None)
        self._held_bytes -= exchange.size
        if exchange.sent:
            self._sent_bytes -= exchange.size
            if not exchange.answered:
                self._cancel(request_id)
            self._send_unsent()

    def _handle(self, event: LinkEvent) -> None:
        if isinstance(event, Frame):
            self._take(event)
            return
        self.tried.set()
        if isinstance(event, LinkUp):
            self.down = None
            self._send_again()
        else:
            self.down = event

    def _send_again(self) -> None:
        while self._owed_cancels:
            self._cancel(self._owed_cancels.popleft())
        for request_id in self._lists:
            self._ask_for_models(request_id)
        for exchange in self._exchanges.values():
            if exchange.sent and not exchange.outcome.done():
                self._link.send(exchange.request_frame())
        self._send_unsent()

    def _take(self, frame: Frame) -> None:
        if frame.type not in (Type.CLUSTER_CHUNK, Type.CLUSTER_RESPONSE, Type.CLUSTER_MODELS):
            return
        self._bridge_heard_at = time.monotonic()
        if frame.type is Type.CLUSTER_MODELS:
            self._take_models(frame)
            return
        is_response = frame.type is Type.CLUSTER_RESPONSE
        for payload in batch.unpack(frame):
            exchange = self._exchanges.get(payload["requestId"])
            if exchange is None or exchange.outcome.done():
                continue
            if is_response:
                exchange.take_response(payload)
            elif again := exchange.take_chunk(payload):
                self._link.send(again)

    def _take_models(self, frame: Frame) -> None:
        try:
            listing = ModelList.from_payload(frame.payload)
        except BadRequestError:
            return
        if listing.deadline_ms and frame.to is not None:
            self._deadline_s = listing.deadline_ms / 1000
        if frame.to == Role.CLIENTS:  # a bridge has just connected, and may have missed requests
            self._send_again()
        answer = self._lists.get(frame.request_id)
        if answer is not None and not answer.done():
            answer.set_result(frame.payload)

    async def _watch(self) -> None:
        """Asks for a sign of life while requests wait in silence. An idle client sends nothing."""
        step_s = self._limits.heartbeat_s
        asked_at = 0.0
        while True:
            await self._busy.wait()
            before = time.monotonic()
            await asyncio.sleep(step_s)
            heard = self._bridge_heard_at >= before
            if not self._exchanges:
                self._busy.clear()
            # Now and then in any case: a relay that we have left may wrongly report us gone.
            elif not heard or before - asked_at > self._limits.resume_s / 3:
                asked_at = before
                self._ask_for_models(self._new_id())
            self._count_silence(before, heard=heard)

    def _count_silence(self, since: float, *, heard: bool) -> None:
        for exchange in self._exchanges.values():
            if heard:
                exchange.unheard_s = 0.0
            elif exchange.started_at <= since and (self.down or self._link.hearing):
                exchange.unheard_s += self._limits.heartbeat_s
            self._give_up_if_due(exchange)

    def _give_up_if_due(self, exchange: Exchange[Any]) -> None:
        # Once a bridge may hold the job, it is worth waiting for as long as the bridge would.
        under_way = self._bridge_heard_at >= exchange.started_at - self._limits.list_timeout_s
        patience_s = self._limits.resume_s if under_way else self._limits.list_timeout_s
        if exchange.unheard_s >= patience_s:
            exchange.end(self._unreachable())
        elif time.monotonic() - exchange.progress_at > self._deadline_s * _DEADLINE_MARGIN:
            exchange.end(errors.timed_out(self._deadline_s))

    def _unreachable(self) -> UnreachableError:
        if self.down:
            return UnreachableError(self.down.reason)
        return UnreachableError(
            "No bridge answers in this room. Start one with `tokenroom bridge`, "
            "and check that it has the same RVS_TOKEN."
        )


def _is_from_older_release(error: BadRequestError) -> bool:
    """One that knows only chats misses the messages."""
    return error.message == "Invalid `messages`: Field required."
