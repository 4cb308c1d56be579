"""This host's cards as a Backend."""

import asyncio
import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping

import structlog

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.serving import chat, count, embed
from tokenroom_common import embedding_names
from tokenroom_protocol import cards, errors
from tokenroom_protocol.answer import AnyResult, ChatResult, CountResult, Delta, EmbedResult
from tokenroom_protocol.cards import LOADED_STATES, BoxReport, CardState, ModelInfo
from tokenroom_protocol.commands import Notice, NoticeKind
from tokenroom_protocol.errors import (
    ModelNotLoadedError,
    NoModelLoadedError,
    OverloadedError,
    TokenroomError,
)
from tokenroom_protocol.identity import UNKNOWN, Holder, ModelIdentity
from tokenroom_protocol.interfaces import OnDelta
from tokenroom_protocol.jobs import Dispatch
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.request import ChatRequest, estimate_tokens, pool_demand, weigh
from tokenroom_protocol.text import shorten
from tokenroom_protocol.work import CountRequest, EmbedRequest, Work

log = structlog.get_logger()

_KEPT_NOTICES = 50
_LOAD_NEWS_S = 0.02  # a burst of direct requests makes one report


class Box:
    def __init__(
        self, node: str, limits: Limits, model_options: Mapping[str, ModelOptions] | None = None
    ) -> None:
        self.node = node
        self.limits = limits
        self._model_options = model_options or {}
        self.cards: list[Card] = []
        self.changed = asyncio.Event()
        """Set, and replaced by a new one, whenever a card changes."""
        self._closed_as: CardState | None = None
        self.notices: deque[Notice] = deque(maxlen=_KEPT_NOTICES)
        self._held = Counter[tuple[str, bool]]()
        """By model, and by whether they take a slot."""
        self._held_bytes = 0
        self._embedding_models: dict[str, ModelIdentity] = {}
        """The model that each name stands for on this box."""
        self._load_is_news = False
        self.hurries_load_news = True
        """Not through a plain relay, which hands each report to every peer."""

    def new_card(self, model: str, gpu: str, gpu_name: str, source: str = "") -> Card:
        return Card(model, gpu, gpu_name, source, self.limits, self.announce_change)

    def options_for(self, model: str, pin: Pin | None) -> ModelOptions:
        """A pin's own options come before those that the settings give its model."""
        known = self._model_options
        configured = known.get(model) or known.get(model.removesuffix(":latest")) or ModelOptions()
        return pin.options.over(configured) if pin else configured

    def add_card(self, card: Card) -> None:
        self.cards.append(card)
        self.announce_change()

    def remove_card(self, card: Card) -> None:
        self.cards.remove(card)
        self.announce_change()

    def announce_change(self) -> None:
        self._leave_out_clashing_cards()
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _leave_out_clashing_cards(self) -> None:
        """Lets only one embedding model serve under each name."""
        names = {card.model for card in self.cards if card.identity and card.identity.embeds}
        names |= self._embedding_models.keys()
        reports = {card: card.report() for card in self.cards if card.model in names}
        choice = embedding_names.choose(reports, self._embedding_models)
        self._embedding_models = choice.serving
        for card in self.cards:
            why = ""
            if serving := choice.left_out.get(card):
                holder = Holder(node=self.node, gpu=card.gpu, identity=card.identity or UNKNOWN)
                why = embedding_names.why_left_out(card.model, holder, serving)
                if not card.left_out:
                    log.warning("card_left_out", model=card.model, reason=why)
            card.left_out = why

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed.wait()

    def close_as(self, state: CardState | None) -> None:
        """Takes no new requests, and shows this state for its cards. None reopens."""
        self._closed_as = state
        self.announce_change()

    async def idle(self) -> None:
        for card in list(self.cards):
            await card.traffic.idle()

    def notify(self, kind: NoticeKind, model: str, message: str) -> None:
        """Tells the operator, in the log and in `status`."""
        log.warning("notice", kind=kind.value, model=model, message=message)
        number = self.notices[-1].number + 1 if self.notices else 1
        now = time.time_ns() // 1_000_000
        self.notices.append(
            Notice(number=number, time=now, kind=kind, model=model, message=message)
        )

    async def watch_speed(self) -> None:
        """Runs until cancelled."""
        step_s = self.limits.heartbeat_s
        while True:
            await asyncio.sleep(step_s)
            for card in self.cards:
                if card.traffic.watch(step_s, card.facts.slots):
                    self._tell_speed(card)

    def _tell_speed(self, card: Card) -> None:
        speed = f"Card {card.gpu} generates {card.traffic.watchdog.tokens_per_s:.1f} tokens/s."
        if card.traffic.watchdog.degraded:
            resident = [f"{c.model} on {c.gpu}" for c in self.cards if c.state in LOADED_STATES]
            message = f"{speed} Resident: {shorten(', '.join(resident), 600)}."
            self.notify(NoticeKind.DEGRADED, card.model, message)
        else:
            self.notify(NoticeKind.RECOVERED, card.model, speed)
        self.announce_change()

    def report(self) -> BoxReport:
        # Bridges of every release send nothing to a failed card.
        failed = {"state": CardState.FAILED}
        models = [
            card.report().model_copy(update=failed) if card.left_out else card.report()
            for card in self.cards
        ]
        if self._closed_as:
            closed = {"state": self._closed_as}
            models = [
                m.model_copy(update=closed) if m.state in LOADED_STATES else m for m in models
            ]
        return BoxReport(instance_id=cards.instance_id(self.node), node=self.node, models=models)

    def serves(self, model: object) -> bool:
        """Whether a request for this model, or for none, is one for this box."""
        names = self._names()
        return model in names if model else len(names) == 1

    async def models(self) -> list[ModelInfo]:
        return cards.list_models([self.report()])

    async def chat(
        self, request: ChatRequest, on_delta: OnDelta, dispatch: Dispatch | None = None
    ) -> ChatResult:
        job = dispatch.job if dispatch else None
        chunk_s = job.chunk_deadline_ms / 1000 if job else self.limits.deadline_s
        loop, renewed_at, slack_s = asyncio.get_running_loop(), -math.inf, chunk_s / 100

        def answer(card: Card, deadline: asyncio.Timeout) -> Awaitable[ChatResult]:
            def pass_on(delta: Delta) -> None:
                nonlocal renewed_at
                # A new timer for each token would cost more than the token.
                if (now := loop.time()) - renewed_at > slack_s and not deadline.expired():
                    deadline.reschedule((renewed_at := now) + chunk_s + slack_s)
                on_delta(delta)

            return chat.chat(card, request, self.node, pass_on, job)

        return await self._serve(request, dispatch, answer)

    async def embed(self, request: EmbedRequest, dispatch: Dispatch | None = None) -> EmbedResult:
        return await self._serve(request, dispatch, lambda card, _: embed.embed(card, request))

    async def count_tokens(
        self, request: CountRequest, dispatch: Dispatch | None = None
    ) -> CountResult:
        request = request.model_copy(update={"model": request.model or request.chat.model})
        return await self._serve(request, dispatch, lambda card, _: count.count(card, request.chat))

    async def _serve(
        self,
        request: Work,
        dispatch: Dispatch | None,
        run: Callable[[Card, asyncio.Timeout], Awaitable[AnyResult]],
    ) -> AnyResult:
        dispatch = dispatch or Dispatch()
        job, limit_s = dispatch.job, self.limits.deadline_s
        takes_slot = not isinstance(request, CountRequest)
        try:
            with self._admitted(request, takes_slot) as model:
                async with asyncio.timeout(job.deadline_ms / 1000 if job else limit_s) as deadline:
                    card = await self._card_for(model, dispatch, must_be_ready=takes_slot)
                    started_at = time.monotonic()
                    with self._shown_as_load(card, request, is_direct=takes_slot and not job):
                        result = await run(card, deadline)
        except TimeoutError:
            raise errors.timed_out(job.chunk_deadline_ms / 1000 if job else limit_s) from None
        elapsed_ms = round((time.monotonic() - started_at) * 1000)
        return result.model_copy(
            update={"model": model, "node": self.node, "gpu": card.gpu, "elapsed_ms": elapsed_ms}
        )

    @contextlib.contextmanager
    def _shown_as_load(self, card: Card, request: Work, *, is_direct: bool) -> Iterator[None]:
        """The bridge counts its own requests, and must be told of the others."""
        if not is_direct:
            yield
            return
        tokens = 0
        if card.pool and isinstance(request, ChatRequest):
            tokens = pool_demand(estimate_tokens(request), request.max_tokens, card.pool)
        card.traffic.direct.append(tokens)
        self._announce_load()
        try:
            yield
        finally:
            card.traffic.direct.remove(tokens)
            self._announce_load()

    def _announce_load(self) -> None:
        def announce() -> None:
            self._load_is_news = False
            self._wake_watchers()

        if self.hurries_load_news and not self._load_is_news:
            self._load_is_news = True
            asyncio.get_running_loop().call_later(_LOAD_NEWS_S, announce)

    def _names(self) -> list[str]:
        return sorted({card.model for card in self.cards if card.state != CardState.FAILED})

    @contextlib.contextmanager
    def _admitted(self, request: Work, takes_slot: bool) -> Iterator[str]:
        names = self._names()
        if request.model is None and len(names) > 1:
            raise errors.model_required(names)
        if not self.serves(request.model):
            raise self._not_loaded(request.model)
        model, size = request.model or names[0], weigh(request.to_payload(), self.limits)
        slots = sum(card.facts.slots for card in self.cards if card.model == model)
        if self._held[model, takes_slot] >= slots + self.limits.waiting_per_model:
            raise errors.overloaded("waiting_per_model", self.limits.waiting_per_model)
        if self._held_bytes + size > self.limits.waiting_bytes:
            raise errors.overloaded("waiting_bytes", self.limits.waiting_bytes)
        self._held[model, takes_slot] += 1
        self._held_bytes += size
        try:
            yield model
        finally:
            self._held[model, takes_slot] -= 1
            if not self._held[model, takes_slot]:
                del self._held[model, takes_slot]
            self._held_bytes -= size

    async def _card_for(self, model: str, dispatch: Dispatch, *, must_be_ready: bool) -> Card:
        while True:
            if self._closed_as:
                raise OverloadedError(f"The box {self.node!r} is draining, and takes no requests.")
            holders = [c for c in self.cards if c.model == model and dispatch.gpu in (None, c.gpu)]
            holders = [card for card in holders if not card.left_out]
            if ready := [card for card in holders if card.state == CardState.READY]:
                return min(ready, key=lambda card: card.in_flight)
            if holders and not must_be_ready:
                return holders[0]
            # A bridge can look elsewhere; a direct request has only this box to wait for.
            if dispatch.job or all(card.state == CardState.FAILED for card in holders):
                raise self._not_loaded(model)
            await self.changed.wait()

    def _not_loaded(self, model: str | None) -> TokenroomError:
        loaded = sorted({card.model for card in self.cards if card.state in LOADED_STATES})
        if not loaded:
            return NoModelLoadedError(f"The box {self.node!r} has no model loaded.")
        return ModelNotLoadedError(
            f"The box {self.node!r} does not serve {model!r} now. "
            f"Loaded: {shorten(', '.join(loaded), 1000)}.",
            {"loadedModels": loaded},
        )
