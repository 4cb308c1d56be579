"""One attached engine: connects to it, follows its models, and pins models on it when asked."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import structlog

from tokenroom_boxagent.attached.connect import connect
from tokenroom_boxagent.attached.engine_cards import NO_FIRST_TOKEN, EngineCards
from tokenroom_boxagent.attached.residency import Residency
from tokenroom_boxagent.attached.route_notices import RouteNotices
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.cards.name_check import check_load
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.engines.base import Engine, EngineModel, Location, SharedEngine
from tokenroom_boxagent.engines.endpoint import Endpoint, address_of
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.engines.litellm import LiteLLM
from tokenroom_boxagent.engines.lmstudio import LMStudio
from tokenroom_boxagent.system.threads import Progress, run_in_thread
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
    box: Box
    spec: EngineSpec
    store: PinStore
    residencies: Mapping[str, Residency]
    """By address. Its pins are kept on its own engine, or for LiteLLM on the LM Studios behind."""
    is_gpu_name_taken: Callable[[str], bool]
    is_only: bool = field(kw_only=True)
    """The box has nothing else to serve, so a mistake in this engine's set-up ends it."""

    def __post_init__(self) -> None:
        addresses = {spec.address for spec in (self.spec, *self.spec.studios)}
        self._reachable = [self.residencies[address] for address in addresses]
        for residency in self._reachable:
            residency.holders.append(self)
        self.gpu = shorten(self.spec.kind or self.spec.address)
        """What its cards are called: its kind, once that is known."""
        self._cards: EngineCards | None = None  # set once the engine has answered
        self._litellm: LiteLLM | None = None  # set if the engine is LiteLLM
        self._route_notices: RouteNotices | None = None
        self._manages_engine = False  # whether it is this task that keeps the engine's pins
        self._new_pin: Pin | None = None  # being loaded, and not yet saved
        self._changing_pins = asyncio.Lock()
        self._refreshing = asyncio.Lock()
        self._answered_at: float | None = None
        self._fault = ""

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin in self.store.pins if pin.engine == self.spec.address]

    @property
    def cards(self) -> dict[str, Card]:
        return self._cards.by_name if self._cards else {}

    @property
    def owned_models(self) -> list[str]:
        return [name for residency in self._reachable for name in residency.ownership.models]

    @property
    def knows_locations(self) -> bool:
        """False until LiteLLM has said which models on the named LM Studios its routes are."""
        return self._litellm.routes is not None if self._litellm else not self.spec.studios

    def locate(self, name: str) -> Location | None:
        """Return where one of its models is loaded, or None if that is out of our reach."""
        return self._litellm.locate(name) if self._litellm else Location(self.spec.address, name)

    @property
    def was_contacted(self) -> bool:
        return self._answered_at is not None or bool(self._fault)

    def detail(self) -> EngineDetail:
        return EngineDetail(gpu=self.gpu, address=self.spec.address, fault=self._fault)

    async def run(self) -> None:
        """Follow the engine until cancelled. It may start later, and come and go."""
        async with contextlib.AsyncExitStack() as stack:
            endpoint, *studios = [
                await stack.enter_async_context(spec.endpoint(self.box.limits))
                for spec in (self.spec, *self.spec.studios)
            ]
            try:
                async with asyncio.TaskGroup() as group:
                    while True:
                        try:
                            if self._cards is None:
                                await self._connect(endpoint, studios, group)
                            await self._refresh_cards()
                        except TokenroomError as error:
                            self._mark_down(error)
                        except Exception:  # one engine's odd answer must not end the box
                            log.exception("engine_failed")
                        await asyncio.sleep(self.box.limits.heartbeat_s)
            finally:
                if self._manages_engine:
                    await self.residencies[self.spec.address].release_all()

    async def pin(self, pin: Pin, progress: Progress, holders: Iterable[Holder]) -> str:
        """Load a model and save its pin. `holders` are other boxes' cards with the same name."""
        self._refuse_if_only_observed()
        self.box.refuse_if_given_back(self.gpu)
        if pin.slots or pin.draft or pin.options.pooling:
            raise BadRequestError(
                f"{self.gpu} takes slots, drafts and pooling only from its own settings."
            )
        if (tuning := pin.options.tuning).is_set:
            names = ", ".join(tuning.to_payload())
            raise BadRequestError(f"{self.gpu} takes {names} only from its own settings.")
        async with self._changing_pins:
            source, location = await self._resolve(pin.source)
            if pin.model != source and (card := self.cards.get(pin.model)) and not card.source:
                raise BadRequestError(
                    f"{self.gpu} already serves a {pin.model!r}. Choose another name."
                )
            pin = pin.model_copy(update={"source": source, "engine": self.spec.address})
            replaced = [p for p in self.pins if p.source == source or p.model == pin.model]
            residency = self.residencies[location.address]
            async with residency.changing:
                progress(f"Loading {source} on {self.gpu}", 0, 0)
                self._new_pin = pin
                try:
                    displaced = await residency.add(location.model, pin, replaced)
                    card = await self._wait_until_warm(pin)
                    warning = check_load(self.box, pin.model, self.gpu, card.identity, holders)
                    dropped = replaced + [p for p in displaced if p not in replaced]
                    await run_in_thread(self.store.change, drop=dropped, add=pin)
                except ModelError as error:
                    raise ModelError(f"{pin.model!r} did not load. {error.message}") from None
                finally:
                    self._new_pin = None
                    if not (task := asyncio.current_task()) or not task.cancelling():
                        await self._apply_pins(residency)  # restores what a failed load displaced
        for old in dropped:
            if (old.source, old.model) != (source, pin.model):
                why = f"It took the place of {old.model!r} on {self.gpu}, which is now unpinned."
                self.box.notify(NoticeKind.SWAP, pin.model, why)
        theirs = "" if self._owns(location) else " Someone else loaded it, so it stays as it is."
        ctx = card.engine_model.ctx or "unknown"
        ready = f"{pin.model!r} is ready on {self.gpu}, with a context of {ctx}."
        return f"{ready}{theirs} {warning}".rstrip()

    async def unpin(self, pin: Pin, progress: Progress) -> str:
        """Remove a pin, and unload its model if we loaded it."""
        name = repr(pin.model)
        async with self._changing_pins:
            if (location := self.locate(pin.source)) is None or not self.knows_locations:
                await run_in_thread(self.store.change, drop=[pin])
                return f"{name} is unpinned."
            residency = self.residencies[location.address]
            async with residency.changing:
                await run_in_thread(self.store.change, drop=[pin])
                was_ours = residency.keeper is not None and self._owns(location)
                await self._apply_pins(residency)
        if not was_ours:
            return f"{name} is unpinned. tokenroom had not loaded it, so it is left as it is."
        if others := residency.pins_of(location.model):
            return f"{name} is unpinned. Its model stays loaded for the pin {others[0].model!r}."
        if self._owns(location):
            return f"{name} is unpinned, and will be unloaded once its requests have ended."
        return f"{name} is unloaded from {self.gpu}."

    def _owns(self, location: Location) -> bool:
        return location.model in self.residencies[location.address].ownership.models

    def _refuse_if_only_observed(self) -> None:
        if self._cards is None:
            raise BadRequestError(self._fault or f"{self.gpu} has not answered yet.")
        if self._litellm is None and not isinstance(self._cards.engine, SharedEngine):
            raise BadRequestError(
                f"tokenroom only observes {self.gpu}. Load the model with its own tools."
            )

    async def _resolve(self, source: str) -> tuple[str, Location]:
        """Return this engine's own name for a source, and where its model is to be loaded."""
        if self._litellm is not None:
            await self._refresh_cards()  # the operator may just have changed the route
            if why := self._litellm.why_no_pin(source):
                raise BadRequestError(f"{shorten(source)!r} cannot be pinned on {self.gpu}. {why}")
        location = self.locate(source)
        assert location is not None
        keeper = self.residencies[location.address].keeper
        if keeper is None:
            raise BadRequestError(f"The LM Studio at {location.address} has not answered yet.")
        try:
            model = await keeper.resolve(location.model)
        except (SetupError, EngineDownError) as error:  # it refuses our key, or is down
            raise BadRequestError(error.message) from None
        return source if self._litellm else model, Location(location.address, model)

    async def _connect(
        self, endpoint: Endpoint, studios: list[Endpoint], group: asyncio.TaskGroup
    ) -> None:
        kind, engine = await connect(self.spec, endpoint)
        self.gpu = ""  # so that its own provisional name does not count as taken
        is_taken = self.is_gpu_name_taken(kind.key)
        self.gpu = shorten(f"{kind.key}@{endpoint.name}") if is_taken else kind.key
        self._cards = EngineCards(self.box, group, engine, self.gpu, kind.title)
        log.info("engine_attached", kind=kind.key, address=endpoint.name)
        residency = self.residencies[self.spec.address]
        residency.has_answered = True
        if isinstance(engine, LiteLLM):
            engine.studios = {
                address_of(studio.url): LMStudio(studio, ENGINE_KINDS["lmstudio"])
                for studio in studios
            }
            self._litellm, self._route_notices = engine, RouteNotices(self.box, engine)
        # An LM Studio that is also behind a LiteLLM has had its keeper from the box's start.
        elif isinstance(engine, SharedEngine) and residency.keeper is None:
            residency.manage(engine)
            self._manages_engine = True
            group.create_task(residency.keep_pins())

    def _find_attached_studios(self, litellm: LiteLLM) -> None:
        """Let routes lead to the box's other engines that are LM Studios, or may turn out to be."""
        others = [other for other in self.residencies.values() if other not in self._reachable]
        litellm.attached = {o.spec.address: o.studio for o in others if o.may_be_studio}

    def _join_attached_studios(self, litellm: LiteLLM) -> None:
        """Have our pins count on each attached LM Studio that a route leads to."""
        for address in litellm.addresses_in_use:
            if self not in (holders := self.residencies[address].holders):
                holders.append(self)

    async def _list_models(self, engine: Engine) -> list[EngineModel]:
        if not isinstance(engine, LiteLLM):
            return await engine.models()
        self._find_attached_studios(engine)
        models = await engine.models()
        self._join_attached_studios(engine)
        return models

    async def _refresh_cards(self) -> None:
        assert self._cards is not None
        async with self._refreshing:  # an older list must not overwrite a newer one
            models = await self._list_models(self._cards.engine)
            pins = {pin.source: pin for pin in (*self.pins, self._new_pin) if pin}
            chosen = {*self.spec.models, *(f"{name}:latest" for name in self.spec.models), *pins}
            shared = [
                replace(model, ctx=model.ctx or self.spec.ctx or 0)
                for model in models
                if 0 < len(model.name) <= NAME_CHARS
                and (model.name in chosen or not self.spec.models)
            ]
            leaving = {model.name for model in models if self._is_to_be_unloaded(model.name)}
            self._cards.update(shared[:_MOST_MODELS], pins, self._faults(pins), leaving)
            for name, card in self.cards.items():
                if self.locate(name) is None:  # a keeper may have closed it before its route moved
                    card.close_as(None)
        self._answered_at, self._fault = time.monotonic(), ""

    def _is_to_be_unloaded(self, name: str) -> bool:
        if (location := self.locate(name)) is None or not self._owns(location):
            return False
        return not self.residencies[location.address].pins_of(location.model)

    def _faults(self, pins: dict[str, Pin]) -> dict[str, str]:
        """Return why pins are not loaded, by their source."""
        faults = {}
        for source in pins:
            if location := self.locate(source):
                keeper = self.residencies[location.address].keeper
                if keeper is not None and location.model in keeper.faults:
                    faults[source] = keeper.faults[location.model]
        return faults | (self._route_notices.update(pins) if self._route_notices else {})

    def _mark_down(self, error: TokenroomError) -> None:
        if isinstance(error, SetupError) and self.is_only and not self.was_contacted:
            raise error
        if error.message != self._fault:
            log.warning("engine_unreachable", reason=error.message)
            self._fault = error.message
        if self._cards is not None:
            down_s = time.monotonic() - (self._answered_at or 0)
            self._cards.mark_down(error.message, failed=down_s >= self.box.limits.box_grace_s)

    async def _apply_pins(self, residency: Residency) -> None:
        with contextlib.suppress(TokenroomError):
            if residency.keeper is not None:
                await residency.apply()
                if self._cards is not None:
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
