"""One request on this box, from its admission to its result: its deadline, abort and output."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, Generic

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.base import Engine
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_boxagent.serving.admission import Admission
from tokenroom_protocol import errors
from tokenroom_protocol.errors import OverloadedError, TokenroomError
from tokenroom_protocol.jobs import NO_DISPATCH, Dispatch
from tokenroom_protocol.payloads import RawWork
from tokenroom_protocol.work.base import AnyResult, Delta, OnDelta, Work
from tokenroom_protocol.work.generation import pool_demand
from tokenroom_protocol.work.kinds import kind_of

Serve = Callable[["Run[Any]", Any], Awaitable[Any]]
"""Does one kind of work: takes the run and its request, and returns the result."""


class Run(Generic[AnyResult]):
    card: Card
    """Set before the work begins."""

    def __init__(
        self,
        work: Work[AnyResult],
        box: Box,
        dispatch: Dispatch | None = None,
        on_delta: OnDelta | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_progress` is called now and then while a stream advances without a delta."""
        self.work, self.kind = work, kind_of(work)
        self.dispatch = dispatch or NO_DISPATCH
        self.has_sent_text = False
        self.direct_tokens: int | None = None
        """Its share of the card's pool, if no bridge sent it."""
        job, limit_s = self.dispatch.job, box.limits.deadline_s
        self._box = box
        self._on_delta = on_delta if work.streams else None
        self._on_progress = on_progress
        self._time = asyncio.get_running_loop().time
        self._timeout_s = job.chunk_deadline_ms / 1000 if job else limit_s
        self._expires_at = self._time() + (job.deadline_ms / 1000 if job else limit_s)
        self._deadline = asyncio.timeout_at(self._expires_at)
        self._renewed_at = -math.inf
        self._abort_error: TokenroomError | None = None
        self._has_reached_engine = False
        self._at_engine: PartialText | None = None

    @property
    def seconds_left(self) -> float:
        return max(self._expires_at - self._time(), 0)

    async def execute(self, admission: Admission, serve: Serve) -> AnyResult:
        """Admit the request, wait for a card, and do the work, all within the deadline."""
        size = RawWork.of(self.work).size(self._box.limits)
        try:
            with admission.admit(self.kind, self.work.model, size) as model:
                async with self._deadline:
                    self.card = await admission.choose_card(self.work, model, self.dispatch)
                    started_at = time.monotonic()
                    with self._counted_as_load():
                        result: AnyResult = await serve(self, self.work)
        except TimeoutError:
            raise self._abort_error or errors.timed_out(self._timeout_s) from None
        place = {"model": model, "node": self._box.node, "gpu": self.card.gpu}
        elapsed_ms, hosted = round((time.monotonic() - started_at) * 1000), self.card.hosted
        return result.model_copy(update=place | {"elapsed_ms": elapsed_ms, "hosted": hosted})

    @contextlib.asynccontextmanager
    async def calling_engine(self, answer: PartialText) -> AsyncIterator[Engine]:
        """Wrap one call to the engine, so that the card's health checks can follow it."""
        self._at_engine, self._has_reached_engine = answer, True
        try:
            async with self.card.calling_engine(answer) as engine:
                yield engine
        finally:
            self._at_engine = None

    def send(self, delta: Delta) -> None:
        """Pass on a piece of the answer, if the request streams."""
        if self._on_delta is None:
            return
        if not self.has_sent_text:
            self.has_sent_text = True
            card, node = self.card, self._box.node
            delta = replace(delta, model=card.model, node=node, gpu=card.gpu, hosted=card.hosted)
        self._renew_deadline()
        self._on_delta(delta)

    def note_progress(self) -> None:
        """Note that the engine has written something that cannot be passed on yet."""
        if self._on_delta is not None and self._renew_deadline():
            self._on_progress()

    def abort(self, engine_fault: str | None) -> None:
        """End the run with an error that sends it elsewhere. None means a drain or a pause."""
        if self._abort_error or self._deadline.expired():
            return
        if engine_fault is not None:
            # A request that crashes an engine mostly does so while its prompt is being read.
            is_suspect = self._at_engine is not None and not self._at_engine.tokens
            self._abort_error = EngineDownError(
                engine_fault, {"suspect": True, "hung": True} if is_suspect else {}
            )
        elif self._box.gives_back(self.card.gpu):
            self._abort_error = EngineDownError(self._box.why_given_back(self.card.gpu))
        elif self._has_reached_engine:
            self._abort_error = EngineDownError("The card was drained.")
        else:
            self._abort_error = OverloadedError(f"The box {self._box.node!r} was drained.")
        self._deadline.reschedule(0)

    def _renew_deadline(self) -> bool:
        # A new timer for each token would cost more than the token, hence the slack.
        now, slack_s = self._time(), self._timeout_s / 100
        if now - self._renewed_at <= slack_s or self._abort_error or self._deadline.expired():
            return False
        self._renewed_at, self._expires_at = now, now + self._timeout_s + slack_s
        self._deadline.reschedule(self._expires_at)
        return True

    @contextlib.contextmanager
    def _counted_as_load(self) -> Iterator[None]:
        card = self.card
        # The bridge counts its own requests, and must be told of the others.
        is_direct = self.kind.takes_slot and self.dispatch.job is None
        if is_direct:
            demand = self.work.demand()
            self.direct_tokens = pool_demand(
                demand.context_tokens, demand.max_tokens, card.pool or 0
            )
            self._box.announce_load()
        try:
            with card.traffic.running(self) if self.kind.takes_slot else contextlib.nullcontext():
                yield
        finally:
            if is_direct:
                self._box.announce_load()
