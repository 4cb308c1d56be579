"""Ends the answers that are still on a card some time after it was given back.

The bridge moves an answer at once if another card can take it. Only the others stay this long.
"""

import asyncio
import time

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card

_POLL_S = 0.02


async def end_last_answers(box: Box) -> None:
    """Run until cancelled."""

    def busy() -> list[Card]:
        return [card for card in box.cards if card.in_flight and box.gives_back(card.gpu)]

    since: dict[Card, float] = {}
    while True:
        if not since:
            await box.until(busy)
        before, now = since, time.monotonic()
        since = {card: before.get(card, now) for card in busy()}
        for card, given_back_at in since.items():
            if now - given_back_at >= box.limits.pause_grace_s:
                card.traffic.abort_all()
        if before.keys() - since.keys():
            box.announce_change()  # so that their engines stop
        await asyncio.sleep(_POLL_S)
