"""Tells the operator when a card has become very slow. It never stops a request."""

import asyncio
from weakref import WeakKeyDictionary

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.traffic import Traffic
from tokenroom_protocol.cards import LOADED_STATES
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten


class SpeedMonitor:
    """Judges a card's speed after each `slow_after_s` of generating, across its requests."""

    def __init__(self, limits: Limits) -> None:
        self.degraded = False
        self.tokens_per_s = 0.0
        self._limits = limits
        self._seconds = 0.0
        self._tokens = 0

    def add(self, seconds: float, tokens: int) -> bool:
        """Add a period in which the card only generated. Return whether `degraded` has changed."""
        self._seconds += seconds
        self._tokens += tokens
        if self._seconds < self._limits.slow_after_s:
            return False
        self.tokens_per_s = self._tokens / self._seconds
        self._seconds, self._tokens = 0.0, 0
        was, self.degraded = self.degraded, self.tokens_per_s < self._limits.slow_tokens_per_s
        return was != self.degraded


async def watch_speed(box: Box) -> None:
    """Sample the speed of every card once per heartbeat, until cancelled."""
    monitors = WeakKeyDictionary[Traffic, SpeedMonitor]()
    step_s = box.limits.heartbeat_s
    while True:
        await asyncio.sleep(step_s)
        for card in box.cards:
            monitor = monitors.setdefault(card.traffic, SpeedMonitor(box.limits))
            tokens = card.traffic.sample_speed(step_s, card.engine_model.slots)
            if tokens is not None and monitor.add(step_s, tokens):
                _announce(box, card, monitor)


def _announce(box: Box, card: Card, monitor: SpeedMonitor) -> None:
    card.traffic.degraded = monitor.degraded
    speed = f"Card {card.gpu} generates {monitor.tokens_per_s:.1f} tokens/s."
    if monitor.degraded:
        loaded = ", ".join(f"{c.model} on {c.gpu}" for c in box.cards if c.state in LOADED_STATES)
        box.notify(NoticeKind.DEGRADED, card.model, f"{speed} Loaded: {shorten(loaded, 600)}.")
    else:
        box.notify(NoticeKind.RECOVERED, card.model, speed)
    box.announce_change()
