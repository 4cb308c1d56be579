"""Answers a chat on a card, or goes on with an answer that another card began."""

import time
from dataclasses import replace

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pool_gate import Claim
from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.engines.base import OutputLimitError, PoolFullError
from tokenroom_boxagent.output.expectation import Expectation
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.serving import continuation
from tokenroom_boxagent.serving.count import count_exactly
from tokenroom_boxagent.serving.prepare import prepare
from tokenroom_protocol.answer import ChatResult, Delta
from tokenroom_protocol.errors import BoxOfflineError, ModelError
from tokenroom_protocol.interfaces import OnDelta
from tokenroom_protocol.jobs import JobInfo, needs_to_continue
from tokenroom_protocol.request import (
    BYTES_PER_TOKEN,
    REST_OF_CONTEXT,
    ChatRequest,
    estimate_tokens,
    pool_demand,
)

_MOST_REWORDINGS = 8


async def chat(
    card: Card, request: ChatRequest, node: str, on_delta: OnDelta, job: JobInfo | None
) -> ChatResult:
    begun, tokens = (job.continues, job.first_seq) if job else (None, 0)
    form = request.response_format.type if request.response_format else None
    if begun and not needs_to_continue(bool(begun.reasoning), form) <= card.facts.continues:
        raise BoxOfflineError("This card cannot continue such an answer.")
    if job and job.written_by and card.identity and job.written_by.differs_from(card.identity):
        raise BoxOfflineError("This card holds a different model than the one that began.")
    with card.traffic.request():
        rest = await _Answer(card, request, node, on_delta, job).write()
    return continuation.whole(begun, tokens, rest) if begun else rest


class _Answer:
    def __init__(
        self, card: Card, request: ChatRequest, node: str, on_delta: OnDelta, job: JobInfo | None
    ) -> None:
        self._card = card
        self._request = request
        self._node = node
        self._on_delta = on_delta
        self._job = job
        self._streamed = False

    async def write(self) -> ChatResult:
        if (prepared := self._prepare(self._card.quirks)) is None:
            return ChatResult(finish_reason="length")
        started_at = time.monotonic()
        draft = await self._reworded_until_taken(prepared)
        first_at = draft.first_piece_at
        return draft.result().model_copy(
            update={"first_token_ms": first_at and round((first_at - started_at) * 1000)}
        )

    def _prepare(self, quirks: Quirks) -> ChatRequest | None:
        """None if another card has already spent the budget."""
        prepared, job = prepare(self._request, self._card, quirks), self._job
        if job is None or job.continues is None:
            return prepared
        return continuation.rest_of(prepared, job.continues, job.first_seq)

    async def _reworded_until_taken(self, prepared: ChatRequest) -> PartialAnswer:
        """No route tells what a template or a hosted API will refuse, but its refusal does."""
        card, quirks = self._card, self._card.quirks
        limit = await _clamped(card, prepared)
        for tries_left in reversed(range(_MOST_REWORDINGS + 1)):
            try:
                draft = await self._take_turn(prepared.model_copy(update={"max_tokens": limit}))
                break
            except OutputLimitError as error:
                if self._streamed or limit == REST_OF_CONTEXT or not tries_left:
                    raise error.otherwise from None
                limit = REST_OF_CONTEXT  # which is less than what it refused
            except ModelError as error:
                if self._streamed or not error.engine_status or not tries_left:
                    raise
                quirks = quirks.after(error.message, prepared)
                if (reworded := self._prepare(quirks)) is None or reworded == prepared:
                    raise
                prepared = reworded
        if tries_left < _MOST_REWORDINGS:
            card.quirks = quirks
        return draft

    async def _take_turn(self, request: ChatRequest) -> PartialAnswer:
        card, turns = self._card, self._card.traffic.turns
        try:
            async with turns.together(_claim(card, request), card.pool):
                return await self._generate(request)
        except PoolFullError:
            card.shares_context = True
            if self._streamed:
                raise
        async with turns.alone():
            return await self._generate(request)

    async def _generate(self, request: ChatRequest) -> PartialAnswer:
        card = self._card
        expected = Expectation.of(request, opens_thinking=_opens_thinking(card, request))
        draft = PartialAnswer(self._pass_on, card.limits, expected)
        async with card.attempt(draft) as engine:
            await engine.chat(card.facts, request, draft)
            draft.check_finished()
        return draft

    def _pass_on(self, delta: Delta) -> None:
        if not self._request.stream:
            return
        if not self._streamed:
            self._streamed = True
            delta = replace(delta, model=self._card.model, node=self._node, gpu=self._card.gpu)
        self._on_delta(delta)


def _claim(card: Card, request: ChatRequest) -> Claim:
    pool, estimate = card.pool or card.facts.ctx, estimate_tokens(request)

    async def count() -> int:
        return pool_demand(await count_exactly(card, request) or estimate, request.max_tokens, pool)

    # No token is shorter than a byte.
    return Claim(pool_demand(BYTES_PER_TOKEN * estimate, request.max_tokens, pool), count)


def _opens_thinking(card: Card, request: ChatRequest) -> bool:
    wanted = None if request.reasoning_effort is None else request.reasoning_effort != "none"
    if card.options.opens_thinking is None:
        return wanted in card.facts.opens_thinking
    return card.options.opens_thinking and wanted is not False


async def _clamped(card: Card, request: ChatRequest) -> int | None:
    """The output limit, within what the prompt leaves of the context."""
    limit, ctx = request.max_tokens, card.facts.ctx
    if limit is None or limit == REST_OF_CONTEXT or not ctx:
        return limit
    if limit + (estimate := estimate_tokens(request)) <= ctx:
        return limit
    # An estimate may be too high, and must not cut an answer short.
    room = ctx - (await count_exactly(card, request) or estimate // 2)
    return min(limit, room if room > 0 else ctx)  # whether it overflows is for the engine to say
