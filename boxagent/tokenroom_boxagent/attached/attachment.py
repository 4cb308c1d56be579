"""One engine that someone else runs: found, followed, and pinned on if the operator asks."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import structlog

from tokenroom_boxagent.attached.connect import connect
from tokenroom_boxagent.attached.engine_cards import EngineCards
from tokenroom_boxagent.attached.ownership import Ownership
from tokenroom_boxagent.attached.pin_keeper import PinKeeper
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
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


class Attachment:
    def __init__(
        self,
        box: Box,
        spec: EngineSpec,
        store: PinStore,
        sensors: HardwareMonitor,
        ownership: Ownership,
        is_taken: Callable[[str], bool],
        *,
        is_only: bool,
    ) -> None:
        self.gpu = shorten(spec.kind or spec.address)
        """What its cards are called: its kind, once that is known."""
        self._box = box
        self._spec = spec
        self._store = store
        self._sensors = sensors
        self._ownership = ownership
        self._is_taken = is_taken
        self._is_only = is_only
        self._cards: EngineCards | None = None
        self._keeper: PinKeeper | None = None
        self._arriving: Pin | None = None
        self._turn = asyncio.Lock()
        self._following = asyncio.Lock()
        self._answered_at: float | None = None
        self._fault = ""

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin in self._store.pins if pin.engine == self._spec.address]

    @property
    def was_contacted(self) -> bool:
        return self._answered_at is not None or bool(self._fault)

    def detail(self) -> EngineDetail:
        return EngineDetail(gpu=self.gpu, address=self._spec.address, fault=self._fault)

    async def run(self) -> None:
        """Runs until cancelled. The engine may start later, and come and go."""
        async with Endpoint(self._spec.url, self._spec.api_key, self._box.limits) as endpoint:
            try:
                async with asyncio.TaskGroup() as group:
                    while True:
                        try:
                            if self._cards is None:
                                await self._connect(endpoint, group)
                            await self._follow()
                        except TokenroomError as error:
                            self._mark_down(error)
                        except Exception:  # one engine's odd answer must not end the box
                            log.exception("engine_failed")
                        await asyncio.sleep(self._box.limits.heartbeat_s)
            finally:
                if self._keeper is not None:
                    await self._keeper.release_all()

    async def pin(self, pin: Pin, progress: Progress, holders: Iterable[Holder]) -> str:
        """`holders` are the cards of other boxes that serve this name."""
        residency = self._controls()
        if pin.slots or pin.draft or pin.options.pooling:
            raise BadRequestError(
                f"{self.gpu} takes slots, drafts and pooling only from its own settings."
            )
        if (tuning := pin.options.tuning).is_set:
            names = ", ".join(tuning.to_payload())
            raise BadRequestError(f"{self.gpu} takes {names} only from its own settings.")
        async with self._turn:
            source = await residency.resolve(pin.source)
            cards = self._cards.cards if self._cards else {}
            if pin.model != source and pin.model in cards and not cards[pin.model].source:
                raise BadRequestError(
                    f"{self.gpu} already serves a {pin.model!r}. Choose another name."
                )
            pin = pin.model_copy(update={"source": source, "engine": self._spec.address})
            others = [p for p in self.pins if p.source != source and p.model != pin.model]
            progress(f"Loading {source} on {self.gpu}", 0, 0)
            self._arriving = pin
            try:
                displaced = await residency.admit(pin, others)
                ctx = await self._ready(pin)
                assert self._cards is not None
                identity = self._cards.cards[source].identity
                warning = check_load(self._box, pin.model, self.gpu, identity, holders)
                gone = [p for p in self.pins if p not in others or p.source in displaced]
                await run_in_thread(partial(self._store.change, drop=gone, add=pin))
            except ModelError as error:
                raise ModelError(f"{pin.model!r} did not load. {error.message}") from None
            finally:
                self._arriving = None
                if not (task := asyncio.current_task()) or not task.cancelling():
                    await self._settle()  # restores what a failed load displaced
        for earlier in gone:
            if (earlier.source, earlier.model) != (source, pin.model):
                why = (
                    f"It took the place of {earlier.model!r} on {self.gpu}, which is now unpinned."
                )
                self._box.notify(NoticeKind.SWAP, pin.model, why)
        theirs = "" if residency.owns(source) else " Someone else loaded it, so it stays as it is."
        ready = f"{pin.model!r} is ready on {self.gpu}, with a context of {ctx or 'unknown'}."
        return f"{ready}{theirs} {warning}".rstrip()

    async def unpin(self, pin: Pin, progress: Progress) -> str:
        async with self._turn:
            await run_in_thread(partial(self._store.change, drop=[pin]))
            owned = self._keeper is not None and self._keeper.owns(pin.source)
            await self._settle()
        if not owned:
            return (
                f"{pin.model!r} is unpinned. tokenroom had not loaded it, so it is left as it is."
            )
        if self._controls().owns(pin.source):
            return f"{pin.model!r} is unpinned, and will be unloaded once its requests have ended."
        return f"{pin.model!r} is unloaded from {self.gpu}."

    def _controls(self) -> PinKeeper:
        if self._keeper is not None:
            return self._keeper
        if self._cards is None:
            raise BadRequestError(self._fault or f"{self.gpu} has not answered yet.")
        raise BadRequestError(
            f"tokenroom only observes {self.gpu}. Load the model with its own tools."
        )

    async def _connect(self, endpoint: Endpoint, group: asyncio.TaskGroup) -> None:
        kind, engine = await connect(self._spec, endpoint)
        self.gpu = ""
        self.gpu = shorten(f"{kind.key}@{endpoint.name}") if self._is_taken(kind.key) else kind.key
        self._cards = EngineCards(self._box, group, engine, self.gpu, kind.title)
        log.info("engine_attached", kind=kind.key, address=endpoint.name)
        if isinstance(engine, SharedEngine):
            self._keeper = PinKeeper(
                self._box, engine, self._spec, self._ownership, self._sensors, self._cards.cards
            )
            group.create_task(self._keep_pins(self._keeper))

    async def _follow(self) -> None:
        assert self._cards is not None
        async with self._following:  # an older list must not overwrite a newer one
            models = await self._cards.engine.models()
            pins = [*self.pins, self._arriving] if self._arriving else self.pins
            names = {pin.source: pin for pin in pins}
            chosen = {*self._spec.models, *(f"{name}:latest" for name in self._spec.models), *names}
            shared = [
                replace(model, ctx=model.ctx or self._spec.ctx or 0)
                for model in models
                if 0 < len(model.name) <= NAME_CHARS
                and (model.name in chosen or not self._spec.models)
            ]
            faults = self._keeper.faults if self._keeper else {}
            ours = {model.name for model in models} & self._ownership.models.keys()
            self._cards.show(shared[:_MOST_MODELS], names, faults, ours)
        self._answered_at, self._fault = time.monotonic(), ""

    def _mark_down(self, error: TokenroomError) -> None:
        if isinstance(error, SetupError) and self._is_only and not self.was_contacted:
            raise error
        if error.message != self._fault:
            log.warning("engine_unreachable", reason=error.message)
            self._fault = error.message
        if self._cards is not None:
            down_s = time.monotonic() - (self._answered_at or 0)
            self._cards.mark_down(error.message, for_good=down_s >= self._box.limits.box_grace_s)

    async def _keep_pins(self, residency: PinKeeper) -> None:
        """Backs off while loads keep being needed: another program may be undoing them."""
        step_s = self._box.limits.heartbeat_s
        backoff = Backoff(first_s=2 * step_s, longest_s=60 * step_s, healthy_s=120 * step_s)
        loaded_at = time.monotonic()
        while True:
            pause_s = step_s
            try:
                async with self._turn:
                    if await residency.keep(self.pins):
                        pause_s = backoff.next_delay(time.monotonic() - loaded_at)
                        loaded_at = time.monotonic()
            except TokenroomError:
                pass  # `_follow` reports an engine that is down
            except Exception:
                log.exception("engine_failed")
                pause_s = backoff.next_delay(0)
            await asyncio.sleep(pause_s)

    async def _settle(self) -> None:
        with contextlib.suppress(TokenroomError):
            if self._keeper is not None:
                await self._keeper.keep(self.pins)
                await self._follow()

    async def _ready(self, pin: Pin) -> int:
        """Waits for the warm-up token, and returns the context size."""
        assert self._cards is not None
        self._cards.renew(pin.source)
        give_up_at = time.monotonic() + self._box.limits.engine_start_s
        while time.monotonic() < give_up_at:
            await self._follow()
            card = self._cards.cards[pin.source]
            if card.warm:
                return card.engine_model.ctx
            if card.state == CardState.FAILED:
                raise ModelError(card.fault)
            await asyncio.sleep(self._box.limits.heartbeat_s / 4)
        raise ModelError("No first token came in time (limit engine_start_s).")
