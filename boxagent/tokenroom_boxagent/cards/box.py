"""Holds a box's state: its cards, whether it takes requests, and its notices to the operator."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping

import structlog

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_common import exclusive_names
from tokenroom_protocol import cards
from tokenroom_protocol.cards import (
    LOADED_STATES,
    AgentInfo,
    BoxReport,
    CardReport,
    CardState,
    EnergyReport,
    Rest,
)
from tokenroom_protocol.commands import KEPT_SAMPLES, CardDetail, Notice, NoticeKind
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.identity import UNKNOWN, Holder, ModelIdentity
from tokenroom_protocol.library import LibraryReport
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import ModelOptions

log = structlog.get_logger()

_KEPT_NOTICES = 50
_KEPT_PAST_CARDS = 32
_LOAD_DELAY_S = 0.02  # a burst of direct requests makes one report


class Box:
    def __init__(
        self, node: str, limits: Limits, model_options: Mapping[str, ModelOptions] | None = None
    ) -> None:
        self.node = node
        self.limits = limits
        self._model_options = model_options or {}
        self.cards: list[Card] = []
        self._past_cards: deque[tuple[CardDetail, float]] = deque(maxlen=_KEPT_PAST_CARDS)
        """Each removed card, and when it was removed."""
        self.changed = asyncio.Event()
        """Set, and replaced by a new one, whenever a card changes."""
        self._closed_as: CardState | None = None
        self.notices: deque[Notice] = deque(maxlen=_KEPT_NOTICES)
        self._embedding_models: dict[str, ModelIdentity] = {}
        """The model that each name stands for on this box."""
        self._load_report_due = False
        self.announces_load = True
        """False behind a plain relay, which would hand each extra heartbeat to every peer."""
        self.is_paused = False
        self.yielded: dict[str, str] = {}
        """By GPU: why it is left to another program. Call `announce_change` after a change."""
        self.is_asleep = False
        self.sleep_id: str | None = None
        self.stays_awake: str | None = None
        self.energy: EnergyReport | None = None
        self.active_at = time.monotonic()
        """When a request or a command last began or ended."""

    def new_card(self, model: str, gpu: str, gpu_name: str, source: str = "") -> Card:
        return Card(model, gpu, gpu_name, source, self.limits, self.announce_change)

    def options_for(self, model: str, pin: Pin | None) -> ModelOptions:
        """Return a model's options. Its pin's own come before those in the settings."""
        known = self._model_options
        configured = known.get(model) or known.get(model.removesuffix(":latest")) or ModelOptions()
        return pin.options.over(configured) if pin else configured

    def add_card(self, card: Card) -> None:
        self.cards.append(card)
        self.announce_change()

    def remove_card(self, card: Card) -> None:
        self.cards.remove(card)
        if samples := list(card.traffic.tokens_per_s):
            past = CardDetail(model=card.model, gpu=card.gpu, tokens_per_s=samples)
            self._past_cards.append((past, time.monotonic()))
            card.traffic.tokens_per_s.clear()  # a card that takes over must not count them again
        self.announce_change()

    def past_cards(self) -> list[CardDetail]:
        """Return the removed cards that wrote tokens lately, with their samples up to now."""
        found = []
        for card, removed_at in self._past_cards:
            missed = round((time.monotonic() - removed_at) / self.limits.heartbeat_s)
            samples = (card.tokens_per_s + [0] * min(missed, KEPT_SAMPLES))[-KEPT_SAMPLES:]
            if any(samples):
                found.append(card.model_copy(update={"tokens_per_s": samples}))
        return found

    def announce_change(self) -> None:
        self._leave_out_clashing_cards()
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _leave_out_clashing_cards(self) -> None:
        """Let only one embedding model serve under each name."""
        names = {card.model for card in self.cards if card.identity and card.identity.is_exclusive}
        names |= self._embedding_models.keys()
        reports = {card: card.report() for card in self.cards if card.model in names}
        choice = exclusive_names.choose(reports, self._embedding_models)
        self._embedding_models = choice.serving
        for card in self.cards:
            why = ""
            if serving := choice.left_out.get(card):
                holder = Holder(node=self.node, gpu=card.gpu, identity=card.identity or UNKNOWN)
                why = exclusive_names.why_left_out(card.model, holder, serving)
                if not card.left_out:
                    log.warning("card_left_out", model=card.model, reason=why)
            card.left_out = why

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed.wait()

    @property
    def is_closed(self) -> bool:
        return self._closed_as is not None

    @property
    def is_draining(self) -> bool:
        return self._closed_as == CardState.DRAINING

    def close_as(self, state: CardState | None) -> None:
        """Take no new requests, and report this state for the loaded cards. None reopens."""
        self._closed_as = state
        self.announce_change()

    def rest_of(self, gpu: str) -> Rest | None:
        """Return why a card takes no requests, if it rests. It may be a group, such as `0,1`."""
        if self.is_paused:
            return Rest.PAUSED
        if self.yielded and not self.yielded.keys().isdisjoint(gpu.split(",")):
            return Rest.YIELDED
        return Rest.ASLEEP if self.is_asleep else None

    def gives_back(self, gpu: str) -> bool:
        """Return whether a card's memory is to be freed for the machine's owner."""
        return self.rest_of(gpu) in (Rest.PAUSED, Rest.YIELDED)

    def why_given_back(self, gpu: str) -> str:
        if self.is_paused:
            return f"The box {self.node!r} is paused. `tokenroom resume` brings it back."
        return f"The box {self.node!r} has left card {gpu} to another program, until that is done."

    def refuse_if_given_back(self, gpu: str) -> None:
        if self.gives_back(gpu):
            raise BadRequestError(self.why_given_back(gpu))

    def note_activity(self) -> None:
        self.active_at = time.monotonic()

    async def idle(self) -> None:
        for card in list(self.cards):
            await card.traffic.idle()

    def notify(self, kind: NoticeKind, model: str, message: str) -> None:
        """Tell the operator, in the log and in `status`."""
        log.warning("notice", kind=kind.value, model=model, message=message)
        number = self.notices[-1].number + 1 if self.notices else 1
        now = time.time_ns() // 1_000_000
        self.notices.append(
            Notice(number=number, time=now, kind=kind, model=model, message=message)
        )

    def report(
        self, agent: AgentInfo | None = None, library: LibraryReport | None = None
    ) -> BoxReport:
        models = [self._card_report(card) for card in self.cards]
        return BoxReport(
            instance_id=cards.instance_id(self.node),
            node=self.node,
            models=models,
            agent=agent,
            library=library,
            rest=Rest.ASLEEP if self.is_asleep else Rest.PAUSED if self.is_paused else None,
            sleep_id=self.sleep_id,
            energy=self.energy,
        )

    def _card_report(self, card: Card) -> CardReport:
        if card.left_out:  # bridges of every release send nothing to a failed card
            return card.report().model_copy(update={"state": CardState.FAILED})
        if (rest := self.rest_of(card.gpu)) and (
            rest != Rest.ASLEEP or card.state in LOADED_STATES
        ):
            return card.report().model_copy(update={"state": CardState.DRAINING, "rest": rest})
        if self._closed_as and card.state in LOADED_STATES:
            return card.report().model_copy(update={"state": self._closed_as})
        return card.report()

    def announce_load(self) -> None:
        """Send a heartbeat soon, because the load of direct requests has changed."""

        def announce() -> None:
            self._load_report_due = False
            self._wake_watchers()

        if self.announces_load and not self._load_report_due:
            self._load_report_due = True
            asyncio.get_running_loop().call_later(_LOAD_DELAY_S, announce)
