"""Answers a chat on a card, or goes on with an answer that another card began."""

import time
from dataclasses import replace

from tokenroom_boxagent.card import Card
from tokenroom_boxagent.engines.base import PoolFullError
from tokenroom_boxagent.engines.draft import Draft
from tokenroom_boxagent.serving import continuation
from tokenroom_boxagent.serving.prepare import prepare
from tokenroom_protocol.answer import ChatResult, Delta
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.interfaces import OnDelta
from tokenroom_protocol.jobs import JobInfo, needs_to_continue
from tokenroom_protocol.request import ChatRequest


async def chat(
    card: Card, request: ChatRequest, node: str, on_delta: OnDelta, job: JobInfo | None
) -> ChatResult:
    request = prepare(request, card.model, card.facts)
    if job is None or job.continues is None:
        return await _answer(card, request, node, on_delta)
    form = request.response_format.type if request.response_format else None
    if not needs_to_continue(bool(job.continues.reasoning), form) <= card.facts.continues:
        raise BoxOfflineError("This card cannot continue such an answer.")
    rest = ChatResult(finish_reason="length")
    if remainder := continuation.rest_of(request, job.continues, job.first_seq):
        rest = await _answer(card, remainder, node, on_delta)
    return continuation.whole(job.continues, job.first_seq, rest)


async def _answer(card: Card, request: ChatRequest, node: str, on_delta: OnDelta) -> ChatResult:
    started_at = time.monotonic()
    streamed = False

    def pass_on(delta: Delta) -> None:
        nonlocal streamed
        if request.stream:
            first, streamed = not streamed, True
            on_delta(replace(delta, model=card.model, node=node, gpu=card.gpu) if first else delta)

    with card.traffic.request():
        try:
            async with card.traffic.turns.together():
                draft = await _generate(card, request, pass_on)
        except PoolFullError:
            if streamed:
                raise
            async with card.traffic.turns.alone():
                draft = await _generate(card, request, pass_on)
    first_at = draft.first_piece_at
    return draft.result().model_copy(
        update={"first_token_ms": first_at and round((first_at - started_at) * 1000)}
    )


async def _generate(card: Card, request: ChatRequest, on_delta: OnDelta) -> Draft:
    draft = Draft(on_delta, card.limits)
    async with card.attempt(draft) as engine:
        await engine.chat(card.facts, request, draft)
        draft.check_finished()
    return draft
