"""Sends requests to a room's bridge over one link, and sends them again after lost contact."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from typing import cast

from tokenroom._embedding_batches import in_batches
from tokenroom._pending_request import PendingRequest
from tokenroom_protocol import errors, frames, messages
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import BadRequestError, TokenroomError, UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.library import KeepLoaded
from tokenroom_protocol.limits import PIECE_BYTES, Limits
from tokenroom_protocol.overview import ModelListing, Overview
from tokenroom_protocol.work.base import AnyResult, OnDelta, Work
from tokenroom_protocol.work.count import CountRequest, CountResult
from tokenroom_protocol.work.embed import EmbedRequest, EmbedResult

# The bridge ends a request at its deadline. Our own, later one is for a response that got lost.
_DEADLINE_MARGIN = 1.1

_FROM_A_BRIDGE = (
    messages.ClusterChunks,
    messages.ClusterProgress,
    messages.ClusterResponse,
    messages.ModelsReply,
)
_ListingFuture = asyncio.Future[ModelListing | TokenroomError]


class RoomBackend:
    """A room as a `Backend`. It works while `stay_connected` runs."""

    def __init__(self, link: Link, limits: Limits) -> None:
        self.down: LinkDown | None = LinkDown("Not connected to the relay yet.")
        self.tried = asyncio.Event()
        """Set once the first try to connect has ended, either way."""
        self._link = link
        self._limits = limits
        self._ids = map(f"{frames.new_id('r')}-{{}}".format, itertools.count())
        self._listings: dict[str, tuple[messages.ListModels, _ListingFuture]] = {}
        self._pending: dict[str, PendingRequest] = {}
        self._unsent: dict[str, PendingRequest] = {}
        self._pending_bytes = 0
        self._sent_bytes = 0
        self._unsent_cancels: deque[str] = deque(maxlen=limits.waiting_per_model)
        self._has_pending = asyncio.Event()
        self._bridge_heard_at = 0.0
        self._deadline_s = limits.deadline_s
        self._bridge_knows_features = False

    async def stay_connected(self) -> None:
        """Run the link until cancelled."""
        watch = asyncio.create_task(self._watch_bridge())
        try:
            await self._link.run(self._handle)
        finally:
            watch.cancel()

    def close(self) -> None:
        """End all requests, here and at the engines. Call it while the link still runs."""
        closed = UnreachableError("The client was closed.")
        for request_id, request in self._pending.items():
            request.end(closed)
            self._cancel(request_id)
        for _, reply in self._listings.values():
            if not reply.done():
                reply.set_result(closed)

    async def models(self) -> list[ModelInfo]:
        return (await self._list(self._list_models())).models

    async def keep_loaded(self, wish: KeepLoaded) -> list[ModelInfo]:
        return (await self._list(self._list_models(keep=wish))).models

    async def overview(self) -> Overview | None:
        """Return the bridge's view of the cluster, or None if the bridge is too old to have one."""
        return (await self.listing()).overview

    async def listing(self) -> ModelListing:
        """Return the bridge's models together with its overview."""
        return await self._list(self._list_models(with_overview=True))

    async def run(self, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        if isinstance(work, EmbedRequest):
            return cast(AnyResult, await self._embed(work))
        if isinstance(work, CountRequest):
            return cast(AnyResult, await self._count(work))
        return await self._request(work, on_delta)

    async def _embed(self, request: EmbedRequest) -> EmbedResult:
        try:
            return await in_batches(request, self._request)
        except BadRequestError as error:
            if _knows_only_chat(error):
                raise BadRequestError(
                    "The bridge or the box is too old for embeddings. Upgrade tokenroom there."
                ) from None
            raise

    async def _count(self, request: CountRequest) -> CountResult:
        """Return the engine's count, or an estimate if none can be had soon."""
        try:
            async with asyncio.timeout(self._limits.list_timeout_s):
                return await self._request(request)
        except BadRequestError as error:
            if not _knows_only_chat(error):
                raise
        except TimeoutError:
            pass  # the model's cards are still starting
        return request.estimate()

    async def _request(self, work: Work[AnyResult], on_delta: OnDelta | None = None) -> AnyResult:
        request_id = work.trace_id or next(self._ids)
        request = PendingRequest(request_id, work, on_delta, self._limits)
        # An older bridge would pass the request on without the options that it does not know.
        if request.features and not self._bridge_knows_features:
            await self.models()
            if not self._bridge_knows_features:
                raise _bridge_too_old(request)
        if self._pending_bytes + request.size > self._limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", self._limits.waiting_bytes)
        self._pending[request_id] = self._unsent[request_id] = request
        self._pending_bytes += request.size
        self._has_pending.set()
        try:
            self._send_unsent()
            outcome = await request.outcome
        finally:
            self._remove(request_id, request)
        if isinstance(outcome, TokenroomError):
            raise outcome
        return cast(AnyResult, outcome)

    async def _list(self, question: messages.ListModels) -> ModelListing:
        if self.down and self.tried.is_set():
            raise UnreachableError(self.down.reason)
        reply = _ListingFuture()
        self._listings[question.request_id] = (question, reply)
        try:
            self._link.send(question)
            async with asyncio.timeout(self._limits.list_timeout_s):
                outcome = await reply
        except TimeoutError:
            raise self._unreachable() from None
        finally:
            del self._listings[question.request_id]
        if isinstance(outcome, TokenroomError):
            raise outcome
        return outcome

    def _list_models(
        self, *, with_overview: bool = False, keep: KeepLoaded | None = None
    ) -> messages.ListModels:
        return messages.ListModels(
            request_id=next(self._ids), to=Role.BRIDGES, with_overview=with_overview, keep=keep
        )

    def _cancel(self, request_id: str) -> None:
        if self.down:
            self._unsent_cancels.append(request_id)
        else:
            self._link.send(messages.ClusterCancel(request_id=request_id, to=Role.BRIDGES))

    def _send_unsent(self) -> None:
        """Send the requests that fit the window. A small one may pass large ones."""
        if self.down:
            return
        for request_id, request in list(self._unsent.items()):
            if self._limits.window_admits(self._sent_bytes, request.size):
                del self._unsent[request_id]
                self._sent_bytes += request.size
                self._link.send(request.message())

    def _send_again(self) -> None:
        while self._unsent_cancels:
            self._cancel(self._unsent_cancels.popleft())
        for question, _ in self._listings.values():
            self._link.send(question)
        for request in self._pending.values():
            if request.sent and request.resend_asked_at is None:
                request.resend_asked_at = time.monotonic()
        self._resend()
        self._send_unsent()

    def _resend(self) -> None:
        """Send the requests that a bridge has asked for, but none whose last copy may be unsent.

        That copy will reach the new bridge too. A link that is never idle ends the wait in time.
        """
        is_uploading, overdue = self._is_uploading, time.monotonic() - self._limits.resume_s
        for request in self._pending.values():
            if (asked_at := request.resend_asked_at) is None or request.outcome.done():
                continue
            if not (is_uploading and request.may_be_uploading) or asked_at < overdue:
                self._link.send(request.message())

    @property
    def _is_uploading(self) -> bool:
        return self._link.unsent_bytes > PIECE_BYTES

    def _remove(self, request_id: str, request: PendingRequest) -> None:
        del self._pending[request_id]
        self._unsent.pop(request_id, None)
        self._pending_bytes -= request.size
        if request.sent:
            self._sent_bytes -= request.size
            if not request.answered:
                self._cancel(request_id)
            self._send_unsent()

    def _handle(self, event: LinkEvent) -> None:
        match event:
            case messages.ClusterChunks():
                for chunk in event.chunks:
                    request = self._unfinished(chunk.request_id)
                    if request and (again := request.take_chunk(chunk)):
                        self._link.send(again)
            case messages.ClusterResponse() if request := self._unfinished(event.request_id):
                if again := request.take_response(event.outcome):
                    self._link.send(again)
            case messages.ClusterProgress() if request := self._unfinished(event.request_id):
                request.progress_at = time.monotonic()
            case messages.ModelsReply():
                with contextlib.suppress(BadRequestError):
                    self._take_listing(event)
            case LinkUp():
                self.down = None
                self.tried.set()
                self._send_again()
            case LinkDown():
                self.down = event
                self.tried.set()
        if isinstance(event, _FROM_A_BRIDGE):
            self._bridge_heard_at = time.monotonic()

    def _unfinished(self, request_id: str) -> PendingRequest | None:
        request = self._pending.get(request_id)
        return None if request is None or request.outcome.done() else request

    def _take_listing(self, message: messages.ModelsReply) -> None:
        if message.to is None and message.request_id not in self._listings:
            return  # the answer to another program
        listing = message.listing.read(ModelListing)
        if listing.deadline_ms and message.to is not None:
            self._deadline_s = listing.deadline_ms / 1000
        self._bridge_knows_features = listing.version is not None
        if isinstance(message, messages.BridgeAnnouncement):
            for request in self._pending.values():
                if request.features and not self._bridge_knows_features:
                    request.end(_bridge_too_old(request))
            self._send_again()
        elif (asked := self._listings.get(message.request_id)) and not asked[1].done():
            asked[1].set_result(listing)

    async def _watch_bridge(self) -> None:
        """Ask the bridge for a sign of life while requests wait. An idle client sends nothing."""
        asked_at = 0.0
        while True:
            await self._has_pending.wait()
            before = time.monotonic()
            await asyncio.sleep(self._limits.heartbeat_s)
            heard = self._bridge_heard_at >= before
            if not self._pending:
                self._has_pending.clear()
            # Also now and then while we hear it: a relay that we have left may report us gone.
            elif not heard or before - asked_at > self._limits.resume_s / 3:
                asked_at = before
                self._link.send(self._list_models())
            self._count_silence(before, heard=heard)
            self._resend()

    def _count_silence(self, since: float, *, heard: bool) -> None:
        for request in self._pending.values():
            # Behind a large request, our question to the bridge may take many seconds.
            if heard or (request.may_be_uploading and self._is_uploading):
                request.bridge_silent_s = 0.0
            elif request.started_at <= since and (self.down or self._link.hearing):
                request.bridge_silent_s += self._limits.heartbeat_s
            self._give_up_if_due(request)

    def _give_up_if_due(self, request: PendingRequest) -> None:
        # Once a bridge may hold the request, wait as long as that bridge would wait for us.
        may_be_held = self._bridge_heard_at >= request.started_at - self._limits.list_timeout_s
        timeout_s = self._limits.resume_s if may_be_held else self._limits.list_timeout_s
        if request.bridge_silent_s >= timeout_s:
            request.end(self._unreachable())
        elif time.monotonic() - request.progress_at > self._deadline_s * _DEADLINE_MARGIN:
            request.end(errors.timed_out(self._deadline_s))

    def _unreachable(self) -> UnreachableError:
        if self.down:
            return UnreachableError(self.down.reason)
        if not self._link.hearing:
            return UnreachableError(
                "The relay does not answer. Check that it runs, and this machine's connection."
            )
        return UnreachableError(
            "No bridge answers in this room. Start one with `tokenroom bridge`, "
            "and check that it has the same RVS_TOKEN."
        )


def _bridge_too_old(request: PendingRequest) -> BadRequestError:
    feature = min(request.features)
    return BadRequestError(f"The bridge is too old for `{feature}`. Upgrade tokenroom there.")


def _knows_only_chat(error: BadRequestError) -> bool:
    """Return whether the refusal came from an old release, which takes every request for a chat."""
    return error.message.startswith("Invalid `messages`")
