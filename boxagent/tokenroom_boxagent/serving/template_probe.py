"""Finds out what a chat template drops without an error, such as all calls after the first."""

import asyncio
import contextlib
import itertools
from dataclasses import replace

from tokenroom_boxagent.cards.card import Card
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.chat import ChatMessage, ChatRequest, FunctionCall, ToolCall

_SHOWN, _IN_DOUBT = "Marzipan", "Liquorice"
_QUESTION = ChatMessage(role="user", content="Hi")


async def probe_if_needed(card: Card, request: ChatRequest) -> None:
    """Probe the template once, before the first conversation that could lose something."""
    if card.quirks.probed or not _is_at_risk(request.messages):
        return
    with contextlib.suppress(TimeoutError, TokenroomError):
        async with asyncio.timeout(card.limits.list_timeout_s):
            drops_system = await _drops(card, _with_late_system())
            drops_calls = await _drops(card, _with_two_calls())
        card.quirks = replace(
            card.quirks,
            probed=True,
            leading_system_only=card.quirks.leading_system_only or drops_system,
            single_calls=card.quirks.single_calls or drops_calls,
        )


def _is_at_risk(turns: list[ChatMessage]) -> bool:
    for before, turn in itertools.pairwise(turns):
        if turn.role == "system" != before.role:
            return True
        if turn.tool_calls and (len(turn.tool_calls) > 1 or before.tool_calls):
            return True
    return bool(turns[0].tool_calls)


async def _drops(card: Card, turns: list[ChatMessage]) -> bool:
    prompt = await card.engine.render(card.engine_model, ChatRequest(messages=turns))
    return (_SHOWN in prompt) != (_IN_DOUBT in prompt)


def _with_late_system() -> list[ChatMessage]:
    first, late = (ChatMessage(role="system", content=word) for word in (_SHOWN, _IN_DOUBT))
    return [first, _QUESTION, ChatMessage(role="assistant", content="Hello"), late, _QUESTION]


def _with_two_calls() -> list[ChatMessage]:
    calls = [
        ToolCall(
            id=f"call0000{number}",
            function=FunctionCall(name="order", arguments=f'{{"sweet":"{word}"}}'),
        )
        for number, word in enumerate((_SHOWN, _IN_DOUBT))
    ]
    results = [ChatMessage(role="tool", tool_call_id=call.id, content="Done") for call in calls]
    return [_QUESTION, ChatMessage(role="assistant", tool_calls=calls), *results]
