"""One attached engine: connects to it, follows its models, and pins models on it when asked."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from tokenroom_boxagent.attached.connect import connect
from tokenroom_boxagent.attached.engine_cards import NO_FIRST_TOKEN, EngineCards
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.pin_keeper import PinKeeper
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.name_check import check_load
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.engines.base import SharedEngine
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_common.backoff import Backoff
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import EngineDetail, NoticeKind
from tokenroom_protocol.errors import BadRequestError, ModelError, SetupError, TokenroomError
from tokenroom_protocol.identity import Holder
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS

log = structlog.get_logger()

_MOST_MODELS = 256


@dataclass
class Attachment:
    """Creating one reads the disk, so use a thread."""

    box: Box
    spec: EngineSpec
    store: PinStore
    hardware: HardwareMonitor
    state_folder: Path
    is_gpu_name_taken: Callable[[str], bool]
    is_only: bool = field(kw_only=True)
    """The box has nothing else to serve, so a mistake in this engine's set-up ends it."""

    def __post_init__(self) -> None:
        self.ownership = Ownership(self.state_folder, self.spec.address)
        self.gpu = shorten(self.spec.kind or self.spec.address)
        """What its cards are called: its kind, once that is known."""
        self._cards: EngineCards | None = None  # set once the engine has answered
        self._keeper: PinKeeper | None = None  # set if the engine can load models
        self._new_pin: Pin | None = None  # being loaded, and not yet saved
        self._changing_pins = asyncio.Lock()
        self._refreshing = asyncio.Lock()
        self._answered_at: float | None = None
        self._fault = ""

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin in self.store.pins if pin.engine == self.spec.address]

    @property
    def _wanted_pins(self) -> list[Pin]:
        return [] if self.box.is_paused else self.pins

    @property
    def was_contacted(self) -> bool:
        return self._answered_at is not None or bool(self._fault)

    def detail(self) -> EngineDetail:
        return EngineDetail(gpu=self.gpu, address=self.spec.address, fault=self._fault)

    async def run(self) -> None:
        """Follow the engine until cancelled. It may start later, and come and go."""
        async with Endpoint(self.spec.url, self.spec.api_key, self.box.limits) as endpoint:
            try:
                async with asyncio.TaskGroup() as group:
                    while True:
                        try:
                            if self._cards is None:
                                await self._connect(endpoint, group)
                            await self._refresh_cards()
                        except TokenroomError as error:
                            self._mark_down(error)
                        except Exception:  # one engine's odd answer must not end the box
                            log.exception("engine_failed")
                        await asyncio.sleep(self.box.limits.heartbeat_s)
            finally:
                if self._keeper is not None:
                    await self._keeper.release_all()

    async def pin(self, pin: Pin, progress: Progress, holders: Iterable[Holder]) -> str:
        """Load a model and save its pin. `holders` are other boxes' cards with the same name."""
        keeper = self._require_keeper()
        self.box.refuse_if_given_back(self.gpu)
        if pin.slots or pin.draft or pin.options.pooling:
            raise BadRequestError(
                f"{self.gpu} takes slots, drafts and pooling only from its own settings."
            )
        if (tuning := pin.options.tuning).is_set:
            names = ", ".join(tuning.to_payload())
            raise BadRequestError(f"{self.gpu} takes {names} only from its own settings.")
        async with self._changing_pins:
            source = await keeper.resolve(pin.source)
            if pin.model != source and (card := keeper.cards.get(pin.model)) and not card.source:
                raise BadRequestError(
                    f"{self.gpu} already serves a {pin.model!r}. Choose another name."
                )
            pin = pin.model_copy(update={"source": source, "engine": self.spec.address})
            others = [p for p in self.pins if p.source != source and p.model != pin.model]
            progress(f"Loading {source} on {self.gpu}", 0, 0)
            self._new_pin = pin
            try:
                displaced = await keeper.add(pin, others)
                card = await self._wait_until_warm(pin)
                warning = check_load(self.box, pin.model, self.gpu, card.identity, holders)
                dropped = [p for p in self.pins if p not in others or p.source in displaced]
                await run_in_thread(self.store.change, drop=dropped, add=pin)
            except ModelError as error:
                raise ModelError(f"{pin.model!r} did not load. {error.message}") from None
            finally:
                self._new_pin = None
                if not (task := asyncio.current_task()) or not task.cancelling():
                    await self._apply_pins()  # restores what a failed load displaced
        for old in dropped:
            if (old.source, old.model) != (source, pin.model):
                why = f"It took the place of {old.model!r} on {self.gpu}, which is now unpinned."
                self.box.notify(NoticeKind.SWAP, pin.model, why)
        theirs = "" if keeper.owns(source) else " Someone else loaded it, so it stays as it is."
        ctx = card.engine_model.ctx or "unknown"
        ready = f"{pin.model!r} is ready on {self.gpu}, with a context of {ctx}."
        return f"{ready}{theirs} {warning}".rstrip()

    async def unpin(self, pin: Pin, progress: Progress) -> str:
        """Remove a pin, and unload its model if we loaded it."""
        async with self._changing_pins:
            await run_in_thread(self.store.change, drop=[pin])
            was_ours = self._keeper is not None and self._keeper.owns(pin.source)
            await self._apply_pins()
        name = repr(pin.model)
        if not was_ours:
            return f"{name} is unpinned. tokenroom had not loaded it, so it is left as it is."
        if pin.source in self.ownership.models:
            return f"{name} is unpinned, and will be unloaded once its requests have ended."
        return f"{name} is unloaded from {self.gpu}."

    def _require_keeper(self) -> PinKeeper:
        if self._keeper is not None:
            return self._keeper
        if self._cards is None:
            raise BadRequestError(self._fault or f"{self.gpu} has not answered yet.")
        raise BadRequestError(
            f"tokenroom only observes {self.gpu}. Load the model with its own tools."
        )

    async def _connect(self, endpoint: Endpoint, group: asyncio.TaskGroup) -> None:
        kind, engine = await connect(self.spec, endpoint)
        self.gpu = ""  # so that its own provisional name does not count as taken
        is_taken = self.is_gpu_name_taken(kind.key)
        self.gpu = shorten(f"{kind.key}@{endpoint.name}") if is_taken else kind.key
        self._cards = EngineCards(self.box, group, engine, self.gpu, kind.title)
        log.info("engine_attached", kind=kind.key, address=endpoint.name)
        if isinstance(engine, SharedEngine):
            cards = self._cards.by_name
            self._keeper = PinKeeper(
                self.box, engine, self.spec, self.ownership, self.hardware, cards
            )
            group.create_task(self._keep_pins(self._keeper))

    async def _refresh_cards(self) -> None:
        assert self._cards is not None
        async with self._refreshing:  # an older list must not overwrite a newer one
            models = await self._cards.engine.models()
            pins = {pin.source: pin for pin in (*self.pins, self._new_pin) if pin}
            chosen = {*self.spec.models, *(f"{name}:latest" for name in self.spec.models), *pins}
            shared = [
                replace(model, ctx=model.ctx or self.spec.ctx or 0)
                for model in models
                if 0 < len(model.name) <= NAME_CHARS
                and (model.name in chosen or not self.spec.models)
            ]
            faults = self._keeper.faults if self._keeper else {}
            ours = {model.name for model in models} & self.ownership.models.keys()
            self._cards.update(shared[:_MOST_MODELS], pins, faults, ours)
        self._answered_at, self._fault = time.monotonic(), ""

    def _mark_down(self, error: TokenroomError) -> None:
        if isinstance(error, SetupError) and self.is_only and not self.was_contacted:
            raise error
        if error.message != self._fault:
            log.warning("engine_unreachable", reason=error.message)
            self._fault = error.message
        if self._cards is not None:
            down_s = time.monotonic() - (self._answered_at or 0)
            self._cards.mark_down(error.message, failed=down_s >= self.box.limits.box_grace_s)

    async def _keep_pins(self, keeper: PinKeeper) -> None:
        """Keep the pins loaded. Back off after each load: another program may be undoing it."""
        step_s = self.box.limits.heartbeat_s
        backoff = Backoff(first_s=2 * step_s, longest_s=60 * step_s, healthy_s=120 * step_s)
        loaded_at = time.monotonic()
        while True:
            pause_s, was_paused = step_s, self.box.is_paused
            try:
                async with self._changing_pins:
                    if await keeper.apply(self._wanted_pins):
                        pause_s = backoff.next_delay(time.monotonic() - loaded_at)
                        loaded_at = time.monotonic()
            except TokenroomError:
                pass  # `run` reports an engine that is down
            except Exception:
                log.exception("engine_failed")
                pause_s = backoff.next_delay(0)
            await self._wait_for_change_of_pause(pause_s, was_paused=was_paused)

    async def _wait_for_change_of_pause(self, timeout_s: float, *, was_paused: bool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.box.until(lambda: self.box.is_paused != was_paused)

    async def _apply_pins(self) -> None:
        with contextlib.suppress(TokenroomError):
            if self._keeper is not None:
                await self._keeper.apply(self._wanted_pins)
                await self._refresh_cards()

    async def _wait_until_warm(self, pin: Pin) -> Card:
        assert self._cards is not None
        self._cards.note_reload(pin.source)
        give_up_at = time.monotonic() + self.box.limits.engine_start_s
        while time.monotonic() < give_up_at:
            await self._refresh_cards()
            if (card := self._cards.by_name[pin.source]).warm:
                return card
            if card.state == CardState.FAILED:
                raise ModelError(card.fault)
            await asyncio.sleep(self.box.limits.heartbeat_s / 4)
        raise ModelError(NO_FIRST_TOKEN)
