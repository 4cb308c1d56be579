"""Watches the cards for engines that hang, keep failing or have become very slow."""

import asyncio
import time

import structlog

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import LOADED_STATES, CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.text import shorten

log = structlog.get_logger()

_CHECKS_PER_HEARTBEAT = 4


async def watch_health(box: Box) -> None:
    """Watch every card, each in a task of its own, until cancelled."""
    watchers: dict[Card, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        group.create_task(_watch_speed(box))
        while True:
            for card in watchers.keys() - set(box.cards):
                watchers.pop(card).cancel()
            for card in set(box.cards) - watchers.keys():
                watchers[card] = group.create_task(_watch_card(box, card))
            await box.changed.wait()


async def _watch_card(box: Box, card: Card) -> None:
    limits = box.limits
    step_s = limits.heartbeat_s
    backoff = Backoff(first_s=2 * step_s, longest_s=60 * step_s, healthy_s=60 * step_s)
    cooled_at = time.monotonic()
    while True:
        await asyncio.sleep(step_s / _CHECKS_PER_HEARTBEAT)
        if card.warm and card.failures >= limits.card_failures:
            await _cool_down(box, card, backoff, time.monotonic() - cooled_at)
            cooled_at = time.monotonic()
        elif card.traffic.silent_s >= step_s and (fault := await _check_for_hang(box, card)):
            log.warning("engine_hung", model=card.model, gpu=card.gpu, reason=fault)
            card.give_up_on_engine(fault)


async def _check_for_hang(box: Box, card: Card) -> str | None:
    """Return the fault if a silent engine hangs. A prompt can take minutes, but a ping cannot."""
    limits = box.limits
    if card.traffic.silent_s >= limits.engine_silence_s and card.traffic.has_read_all_prompts:
        return f"The engine fell silent (limit engine_silence_s: {limits.engine_silence_s:g})."
    try:
        async with asyncio.timeout(limits.box_silence_s):
            await card.engine.ping()
    except TimeoutError:
        if card.traffic.silent_s >= limits.box_silence_s:
            return "The engine hangs: it neither writes nor answers."
    except TokenroomError:
        pass  # its requests will fail by themselves
    await asyncio.sleep(limits.heartbeat_s)
    return None


async def _cool_down(box: Box, card: Card, backoff: Backoff, healthy_s: float) -> None:
    """Take a card out of service until a probe succeeds."""
    log.warning("card_cooling", model=card.model, gpu=card.gpu)
    since = time.monotonic()
    while card.failures and card.warm:
        given_up = time.monotonic() - since >= box.limits.box_grace_s
        card.cool_as(CardState.FAILED if given_up else CardState.COOLING)
        await asyncio.sleep(backoff.next_delay(healthy_s))
        healthy_s = 0
        if not box.gives_back(card.gpu) and await card.probe():
            card.failures = 0
    card.cool_as(None)


async def _watch_speed(box: Box) -> None:
    """Tell the operator when a card becomes very slow, or recovers. No request is stopped."""
    while True:
        await asyncio.sleep(box.limits.heartbeat_s)
        for card in box.cards:
            if card.traffic.sample_speed(box.limits.heartbeat_s, card.engine_model.slots):
                _notify_of_speed(box, card)


def _notify_of_speed(box: Box, card: Card) -> None:
    speed = f"Card {card.gpu} generates {card.traffic.speed.tokens_per_s:.1f} tokens/s."
    if card.traffic.speed.degraded:
        loaded = ", ".join(f"{c.model} on {c.gpu}" for c in box.cards if c.state in LOADED_STATES)
        box.notify(NoticeKind.DEGRADED, card.model, f"{speed} Loaded: {shorten(loaded, 600)}.")
    else:
        box.notify(NoticeKind.RECOVERED, card.model, speed)
    box.announce_change()
