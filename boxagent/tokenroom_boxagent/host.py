"""This machine as the operator sees it: managed cards, attached engines and model files."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from tokenroom.hosts import plain_reason
from tokenroom_boxagent import locks
from tokenroom_boxagent.attached.attachment import Attachment
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.box import Box
from tokenroom_boxagent.files import removal, sources
from tokenroom_boxagent.files.work import Progress, in_thread
from tokenroom_boxagent.hardware.survey import Sensors
from tokenroom_boxagent.managed.cards import ManagedCards
from tokenroom_boxagent.managed.launcher import EngineOptions
from tokenroom_boxagent.managed.leftovers import Leftovers
from tokenroom_boxagent.pins import Pin, PinStore
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import BoxDetail, NoticeKind, Order, StoredModel
from tokenroom_protocol.errors import BadRequestError, RequestCancelledError, SetupError
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.text import shorten
from tokenroom_protocol.wire import NAME_CHARS

log = structlog.get_logger()

PINS_FILE = "pins.toml"


@dataclass(frozen=True)
class HostOptions:
    state_folder: Path
    engine: EngineOptions
    models: list[tuple[str, str]]
    attached: list[EngineSpec]


@contextlib.asynccontextmanager
async def running_host(box: Box, options: HostOptions, progress: Progress) -> AsyncIterator["Host"]:
    """Starts what is pinned. The block must run until it is cancelled, which stops it all."""
    with contextlib.ExitStack() as held:
        await _take_folder(box, options.state_folder, held)
        async with asyncio.TaskGroup() as group:
            yield Host(box, options, group, progress)


async def _take_folder(box: Box, folder: Path, held: contextlib.ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # noqa: ASYNC240
        if not locks.try_lock(folder / "lock", held):
            reason = f"Another box on this machine is already called {box.node!r}."
            log.warning("box_waiting", reason=reason, fix="give this one a name with --node")
            while not locks.try_lock(folder / "lock", held):  # noqa: ASYNC110 (another process)
                await asyncio.sleep(box.limits.heartbeat_s)
    except OSError as error:
        raise SetupError(
            f"Cannot keep pins in {folder}: {plain_reason(error)}. "
            "Set TOKENROOM_HOME to a writable folder."
        ) from None


class Host:
    def __init__(
        self, box: Box, options: HostOptions, group: asyncio.TaskGroup, progress: Progress
    ) -> None:
        self._box = box
        self._drain_order: object = None
        self._draining = False
        self._models = options.engine.model_folder
        self._store = store = PinStore(options.state_folder / PINS_FILE)
        self._sensors = sensors = Sensors(box.limits.list_timeout_s / 2)
        leftovers = Leftovers(options.state_folder / "engines.toml")
        leftovers.reap()
        self._managed = ManagedCards(box, sensors, options.engine, store, leftovers, group)
        self._managed.start(options.models, progress)
        self._attachments: list[Attachment] = []
        is_only = len(options.attached) == 1 and not options.models and not store.pins
        for spec in options.attached:
            attachment = Attachment(
                box, spec, store, sensors, options.state_folder, self._taken, is_only=is_only
            )
            self._attachments.append(attachment)
            group.create_task(attachment.run())
        for pin in store.pins:
            if pin.engine not in (None, *(spec.address for spec in options.attached)):
                box.notify(NoticeKind.PIN, pin.model, f"Its engine {pin.engine} is not attached.")

    @property
    def has_asked_engines(self) -> bool:
        return all(attachment.asked for attachment in self._attachments)

    async def detail(self) -> BoxDetail:
        hardware = await self._sensors.read()
        return BoxDetail(
            cpu=hardware.cpu,
            devices=self._managed.devices,
            cards=[card.detail() for card in self._box.cards],
            engines=[attachment.detail() for attachment in self._attachments],
            notices=list(self._box.notices),
            stored=self._stored(),
            draining=self._draining,
            heartbeat_s=self._box.limits.heartbeat_s,
        )

    def _stored(self) -> list[StoredModel]:
        pins = self._managed.pins + self._store.pins
        used = {name for pin in pins for name in (pin.model, *pin.sources)}
        names = {source: model for model, known in self._store.files.items() for source in known}
        return [StoredModel(model=m, source=s) for s, m in names.items() if used.isdisjoint((m, s))]

    async def load(self, order: Order, progress: Progress) -> str:
        if order.model is None or order.source is None or len(order.model) > NAME_CHARS:
            raise BadRequestError(
                f"A load needs a source, and a name of up to {NAME_CHARS} letters."
            )
        pin = Pin(
            model=order.model,
            source=order.source,
            ctx=order.ctx,
            slots=order.slots,
            draft=order.draft,
            options=order.options or ModelOptions(),
        )
        for attachment in self._attachments:
            has_it = any(other.model == order.model for other in attachment.pins)
            if attachment.gpu == order.gpu or (order.gpu is None and has_it):
                return await attachment.pin(pin, progress)
        try:
            place = self._managed.place_for(order.model, order.gpu)
        except BadRequestError as error:
            engines = ", ".join(attachment.gpu for attachment in self._attachments)
            raise BadRequestError(
                f"{error} Engines: {engines}." if engines else str(error)
            ) from None
        return await self._managed.load(pin, place, progress, strict=not order.allow_spill)

    async def unload(self, order: Order, progress: Progress) -> str:
        if order.drain is not None:
            return await self._drain(order.drain, progress)
        model, gpu = order.model, order.gpu and self._managed.card_name(order.gpu)
        if stopped := self._managed.abandon_fetch(model, gpu):
            return stopped
        choices = [
            (seat.pin, seat.card.gpu, partial(self._managed.unload, seat))
            for seat in self._managed.seats
        ] + [
            (pin, attachment.gpu, partial(attachment.unpin, pin))
            for attachment in self._attachments
            for pin in attachment.pins
        ]
        seated = [pin for pin, _, _ in choices]
        choices += [(p, "", partial(self._forget, p)) for p in self._store.pins if p not in seated]
        chosen = [c for c in choices if model in (None, c[0].model) and gpu in (None, c[1])]
        chosen = [choice for choice in chosen if choice[1]] or chosen
        if len(chosen) == 1:
            return await chosen[0][2](progress)
        pinned = shorten(", ".join(f"{pin.model} ({at or 'idle'})" for pin, at, _ in choices), 600)
        problem = "Several pins match; give the model and --gpu" if chosen else "No pin matches"
        raise BadRequestError(f"{problem}. Pinned: {pinned or 'nothing'}.")

    async def remove(self, order: Order, progress: Progress) -> str:
        name = order.model or ""
        doomed = self._store.sources_of(name) or [name]
        for pin in self._managed.pins + self._store.pins:
            if name == pin.model or (pin.engine is None and self._shares_files(doomed, pin)):
                raise BadRequestError(f"Those files are pinned as {pin.model!r}. Unload it first.")
        for source in doomed:
            sources.confine(source, self._models)
        if not any(removal.files_on_disk(source, self._models) for source in doomed):
            self._store.forget_files(doomed)
            raise BadRequestError(f"There is no model {shorten(name)!r} in {self._models}.")
        freed = await in_thread(lambda _: removal.remove(doomed, self._models), progress)
        self._store.forget_files(doomed)
        return f"Removed {', '.join(doomed)}, which frees {freed / 1e6:.0f} MB."

    async def _drain(self, wanted: bool, progress: Progress) -> str:
        box = self._box
        box.close_as(CardState.DRAINING if wanted else None)
        self._draining = wanted
        self._drain_order = order = object()
        if not wanted:
            return f"{box.node!r} takes requests again."
        progress("Letting the running requests finish", 0, 0)
        give_up_at = time.monotonic() + box.limits.drain_s
        while self._drain_order is order:
            if not any(card.in_flight for card in box.cards):
                return f"{box.node!r} is drained."
            if time.monotonic() >= give_up_at:
                for card in box.cards:
                    card.traffic.hand_over()
                return f"{box.node!r} is drained. Its last requests were handed to other cards."
            await asyncio.sleep(box.limits.heartbeat_s / 4)
        raise RequestCancelledError("A later `drain` has taken this one's place.")

    async def _forget(self, pin: Pin, _: Progress) -> str:
        self._store.change(drop=[pin])
        return f"The pin of {pin.model!r}, which was not running, is gone."

    def _shares_files(self, doomed: list[str], pin: Pin) -> bool:
        ours = [sources.location(source, self._models) for source in doomed]
        theirs = [sources.location(source, self._models) for source in pin.sources]
        return any(a in (b, b.parent) or b == a.parent for a in ours for b in theirs)

    def _taken(self, gpu: str) -> bool:
        return any(attachment.gpu == gpu for attachment in self._attachments)
