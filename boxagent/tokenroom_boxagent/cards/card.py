"""Holds the state of a card, which is one model on one GPU or engine, and counts its failures."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from tokenroom_boxagent.cards import warm_up
from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.cards.traffic import Traffic
from tokenroom_boxagent.engines.base import Engine, EngineModel
from tokenroom_boxagent.engines.engine_errors import (
    EngineCrashError,
    EngineDownError,
    PoolFullError,
)
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.cards import CardReport, CardState
from tokenroom_protocol.commands import CardDetail
from tokenroom_protocol.errors import BoxOfflineError, ModelError, TokenroomError
from tokenroom_protocol.identity import ModelIdentity
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import ModelOptions


@dataclass(eq=False)
class Card:
    model: str
    gpu: str
    gpu_name: str
    source: str
    limits: Limits
    _on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.fault = ""
        """Why it is not ready."""
        self.listed_model = EngineModel(self.model)
        """The model as its engine lists it."""
        self.engine_model = self.listed_model
        """The same, with what the warm-up found out."""
        self.file_identity: ModelIdentity | None = None
        """What its files say. Only a managed card has this, from before its engine starts."""
        self.file_stats: tuple[int, int] | None = None
        """The size of those files, and when they were written, in seconds since 1970."""
        self.left_out = ""
        """Why it may not serve: its name stands for another card's exclusive model."""
        self.unpinned_mib: int | None = None
        """Set if it has no pin, and so may give way: the memory that it takes."""
        self.hosted: str | None = None
        """The vendor, if its requests leave the house."""
        self.options = ModelOptions()
        self.quirks = Quirks()
        self.traffic = Traffic(self.limits)
        self.failures = 0
        """Requests in a row that failed through the engine's fault."""
        self.shares_context = False
        """Whether its slots share one context. An attached engine shows it only by overflowing."""
        self.crashed = False
        self.hung = asyncio.Event()
        self._engine: Engine | None = None
        self._state = CardState.LOADING
        self._closed_as: CardState | None = None
        self._cooled_as: CardState | None = None
        self._failed_at = 0.0
        self._made_at = int(time.time())
        self._exclusive_since_ms: int | None = None

    @property
    def identity(self) -> ModelIdentity | None:
        """Which model it holds, from its files and from what its engine has shown."""
        from_file, from_engine = self.file_identity, self.engine_model.identity
        if from_file is None or from_engine is None:
            return from_file or from_engine
        measured = {n: getattr(from_engine, n) for n in ("dimensions", "sample", "sample_scores")}
        return from_file.model_copy(update=measured)

    @property
    def state(self) -> CardState:
        return self._closed_as or self._cooled_as or self._state

    @property
    def warm(self) -> bool:
        """Whether its engine serves, even if the card is closed."""
        return self._state == CardState.READY

    @property
    def is_loading(self) -> bool:
        """Whether its engine has yet to serve or to fail, even if the card is closed."""
        return self._state == CardState.LOADING

    @property
    def closed(self) -> bool:
        return self._closed_as is not None

    @property
    def in_flight(self) -> int:
        return len(self.traffic.runs)

    @property
    def pool(self) -> int | None:
        """The tokens that its running requests must fit together."""
        return self.engine_model.ctx if self.shares_context and self.engine_model.ctx else None

    @property
    def busy(self) -> bool:
        """Whether any request is running. A probe counts, as it would reload an unloaded model."""
        return bool(self.in_flight or self.traffic.own_requests)

    @property
    def engine(self) -> Engine:
        """Its adapter, which it has from the first warm-up on."""
        assert self._engine is not None
        return self._engine

    def take_over_from(self, earlier: "Card") -> None:
        """Take over the running requests of the card that had this model under another name."""
        self.traffic, self._engine = earlier.traffic, earlier._engine

    def set_state(self, state: CardState, fault: str = "") -> None:
        if (state, fault) != (self._state, self.fault):
            self._state, self.fault = state, fault
            self._on_change()

    def close_as(self, state: CardState | None) -> None:
        """Take no new requests and report this state, whatever the engine does. None reopens."""
        if state != self._closed_as:
            self._closed_as = state
            self._on_change()

    def cool_as(self, state: CardState | None) -> None:
        """Report this state while the card rests after repeated failures. None ends the rest."""
        self._cooled_as = state
        self._on_change()

    def give_up_on_engine(self, fault: str) -> None:
        """Send its requests elsewhere, and have the engine restarted or warmed up again."""
        self.set_state(CardState.RESTARTING, fault)
        self.hung.set()
        self.traffic.abort_all(fault)

    def detail(self) -> CardDetail:
        return CardDetail(
            model=self.model,
            gpu=self.gpu,
            source=self.source,
            in_flight=self.in_flight,
            fault=self.fault or self.left_out,
            options=self.options.describe(),
            tokens_per_s=list(self.traffic.tokens_per_s),
        )

    def report(self) -> CardReport:
        capabilities, direct = self.engine_model.capabilities, self.traffic.direct_tokens
        size, modified = self.file_stats or (self.engine_model.size, self.engine_model.modified)
        return CardReport(
            model=self.model,
            gpu=self.gpu,
            gpu_name=self.gpu_name,
            ctx=self.engine_model.ctx,
            state=self.state,
            slots=self.engine_model.slots,
            pool=self.pool,
            direct=len(direct) or None,
            direct_tokens=sum(direct) or None,
            capabilities=None if capabilities is None else list(capabilities),
            features=sorted(self.engine_model.features),
            continues=sorted(self.engine_model.continues),
            crashed=self.crashed or None,
            degraded=self.traffic.speed.degraded or None,
            identity=self.identity,
            since=self._exclusive_since_ms,
            size=size or None,
            modified=modified or self._made_at,
            unpinned_mib=self.unpinned_mib,
            hosted=self.hosted,
        )

    async def warm_up(self, engine: Engine, listed: EngineModel, embedding: bool | None) -> None:
        """Make the card ready once the engine gives a token. A health check does not prove that."""
        before = self.engine_model.identity
        with self.traffic.own_request():
            self.engine_model = await warm_up.warm_up(engine, listed, embedding, self.limits)
        if (found := self.engine_model.identity) and (before is None or before.differs_from(found)):
            self._exclusive_since_ms = time.time_ns() // 1_000_000 if found.is_exclusive else None
        self._engine, self.listed_model, self.failures, self.crashed = engine, listed, 0, False
        self._cooled_as, self.quirks = None, Quirks()
        self.hung.clear()
        self._state, self.fault = CardState.READY, ""
        self._on_change()

    async def probe(self) -> bool:
        """Return whether the engine can make a token. A timeout is fine if it has other work."""
        try:
            async with asyncio.timeout(self.limits.list_timeout_s):
                with self.traffic.own_request():
                    await warm_up.greet(self.engine, self.engine_model, self.limits)
        except TokenroomError:
            return False
        except TimeoutError:
            return bool(self.traffic.at_engine)
        return True

    @contextlib.asynccontextmanager
    async def calling_engine(self, answer: PartialText) -> AsyncIterator[Engine]:
        """Wrap one call to the engine. If the card is at fault, raise EngineDownError."""
        began_at = time.monotonic()
        try:
            with self.traffic.writing(answer):
                yield self.engine
        except (BoxOfflineError, ModelError) as error:
            if not await self._is_to_blame(error):
                raise
            if began_at >= self._failed_at:  # one crash fails many requests but counts once
                self.failures += 1
            self._failed_at = time.monotonic()
            # A request that crashes an engine mostly does so while its prompt is being read.
            suspect = isinstance(error, EngineCrashError) and not answer.tokens
            raise EngineDownError(error.message, {"suspect": True} if suspect else {}) from None
        self.failures = 0

    async def _is_to_blame(self, error: TokenroomError) -> bool:
        """Return whether the card is at fault. After a 500 it is only if a probe fails too."""
        if isinstance(error, ModelError):
            return error.engine_status >= 500 and not await self.probe()
        return not isinstance(error, PoolFullError)
