"""Counts a prompt's tokens. It takes no slot, and estimates rather than wait for a card."""

import asyncio
import contextlib

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.serving.prepare import prepare
from tokenroom_boxagent.serving.run import Run
from tokenroom_boxagent.serving.schemas.request_schemas import RequestSchemas
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatRequest, estimate_tokens
from tokenroom_protocol.work.count import CountRequest, CountResult


async def serve(run: Run[CountResult], request: CountRequest) -> CountResult:
    chat = prepare(request.chat, run.card, run.card.quirks)
    if chat.tools or chat.wants_json:
        chat = (await RequestSchemas.of(chat, run.card)).applied_to(chat)
    exact = await count_exactly(run.card, chat)
    tokens = exact or estimate_tokens(chat)
    return CountResult(usage=Usage(prompt_tokens=tokens, total_tokens=tokens), estimated=not exact)


async def count_exactly(card: Card, prepared: ChatRequest) -> int | None:
    """Return the engine's count of the prompt, or None if it cannot give one now."""
    with contextlib.suppress(TimeoutError, TokenroomError):
        async with asyncio.timeout(card.limits.list_timeout_s), card.traffic.counting:
            if card.state == CardState.READY:
                with card.traffic.own_request():
                    return await card.engine.count_tokens(card.engine_model, prepared)
    return None
