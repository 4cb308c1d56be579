"""Loads and unloads models on the managed cards, and keeps the saved pins in step with them."""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.whisper import WhisperBuild
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.name_check import check_load
from tokenroom_boxagent.cards.pins import Pin, PinStore
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.managed.card_assignment import CardAssignment
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.fit import WillNotFitError
from tokenroom_boxagent.managed.inventory import Inventory
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import EngineOptions, LaunchPlanner
from tokenroom_boxagent.managed.launch_preparer import prepare_launch
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.managed.pending_loads import PendingLoads
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.managed.whisper_launch import build_for, prepare_whisper
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.identity import Holder
from tokenroom_protocol.text import shorten

_STARTER = (sources.STARTER_NAME, sources.STARTER_SOURCE)
_BUILD_DEPENDENT = re.compile(r"[\d, ]+|cpu")


@dataclass
class ModelLoader:
    box: Box
    builds: BuildSelector
    engines: RunningEngines
    assignment: CardAssignment
    settings: EngineOptions
    store: PinStore
    inventory: Inventory
    _saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    pending: PendingLoads = field(default_factory=PendingLoads)
    unsaved_starter: ManagedEngine | None = None
    """The starter model that `up` has added by itself, until it is pinned or replaced."""

    async def start(
        self, flags: list[tuple[str, str]], progress: Progress, *, is_starter: bool
    ) -> None:
        """Start engines for the --model flags, and for the saved pins whose cards stay free."""
        await self.builds.open(self.box.limits.list_timeout_s)  # with a timeout: a driver may hang
        self._notify_of_unusable_gpus()
        saved = [pin for pin in self.store.pins if pin.engine is None]
        self.assignment.count_cpu_cards(saved, len(flags))
        flags = [flag for flag in flags if "=".join(flag) not in {pin.replaces for pin in saved}]
        if len(flags) > (count := len(self.assignment.layout.cards)):
            raise SetupError(
                f"There are {len(flags)} models for {count} cards, and a card holds one. "
                "Drop a --model, or add CPU cards with --cpu-cards."
            )
        for name, source in flags:
            with contextlib.suppress(SetupError):  # a full disk must not keep it from serving
                await run_in_thread(self.store.remember_files, name, source)
        for name, source in flags:
            pin = _pinned_to(Pin(model=name, source=source), self.assignment.for_flag(name, saved))
            engine = self._new_engine(pin, progress)
            engine.flag, engine.has_fixed_card = f"{name}={source}", False
            self.engines.add(engine)
            self.unsaved_starter = engine if is_starter else None
        for pin in saved:
            taken = [
                engine
                for engine in self.assignment.engines_on(pin.devices)
                if engine.pin.model == pin.model or not (pin.beside or engine.pin.beside)
            ]
            if taken:
                why = f"Its card is taken by {taken[0].pin.model!r} for now."
                self.box.notify(NoticeKind.PIN, pin.model, why)
            else:
                self.engines.add(self._new_engine(pin, progress))

    async def load(
        self, pin: Pin, gpu: str | None, progress: Progress, holders: Iterable[Holder]
    ) -> str:
        """Load and pin a model. `holders` are the cards of other boxes that serve its name."""
        # Refuse a typo before the build downloads. Which of these cards exist depends on that.
        if gpu is not None and not _BUILD_DEPENDENT.fullmatch(gpu) and self.builds.current is None:
            self.assignment.for_load(pin, gpu)
        async with self.inventory.reserved(pin):
            choosing = build_for(pin, self.builds, self.settings, progress)
            build = await self.pending.run(pin.model, gpu, choosing)
            group = self.assignment.for_load(pin, gpu, build)
            self.box.refuse_if_given_back(group.gpu)
            with self.engines.claims.for_command(group.keys):
                waiting = self.engines.claims.wait_for_library(group.keys, progress)
                await self.pending.run(pin.model, group.gpu, waiting)
                old = self.assignment.engine_to_replace(pin, group)
                others = [e for e in self.assignment.pinned_on(group.keys) if e is not old]
                beside = bool(others) and (old is None or old.pin.beside)
                overruled = old and (old.flag or old.pin.replaces)
                must_fit_ram = not pin.allow_spill
                pin = _pinned_to(pin, group)
                pin = pin.model_copy(update={"replaces": overruled, "beside": beside})
                check = partial(check_load, self.box, pin.model, group.gpu, elsewhere=holders)
                if old and old.pin.starts_like(pin) and old.card.state == CardState.READY:
                    warning = check(old.card.identity)
                    return f"{await self._update_pin(old, pin)} {warning}".rstrip()
                planner = self.planner(pin, group, build, replacing=old)
                preparing = self._launch(planner, progress, must_fit_ram=must_fit_ram)
                new = self._new_engine(pin, progress)
                new.card.gpu, new.card.gpu_name = group.gpu, group.name
                with _advising_on(others):
                    new.launch = launch = await self.pending.run(pin.model, group.gpu, preparing)
                warning = check(launch.identity)
                new.has_fixed_card = gpu is not None or old is not None
                for engine in self.assignment.engines_on(group.keys):
                    if engine.is_from_library:  # a card with a pin is not the library's
                        await self.engines.unload(engine, progress)
                await self.engines.swap(old, new, progress)
                new.has_fixed_card = True
                await self._save(new.pin, old)
        gpu, ctx = new.card.gpu, new.card.engine_model.ctx
        purpose = "to transcribe" if isinstance(build, WhisperBuild) else f"with a context of {ctx}"
        return f"{pin.model!r} is ready on card {gpu}, {purpose}. {warning}".rstrip()

    def planner(
        self, pin: Pin, group: DeviceGroup, build: Build, replacing: ManagedEngine | None = None
    ) -> LaunchPlanner:
        """Return a planner for a pin. The memory of what gives way to it counts as free."""
        options, cpu_cards = self.box.options_for(pin.model, pin), self.assignment.layout.cpu_cards
        others = [e for e in self.assignment.engines_on(group.keys) if e is not replacing]
        # An engine of the library that is only being restarted displaces nobody.
        displaces = not (replacing and replacing.is_from_library)
        leaving = [engine for engine in others if engine.is_from_library and displaces]
        freed = sum(engine.memory_bytes for engine in [replacing, *leaving] if engine)
        taken = sum(engine.memory_bytes for engine in others if engine not in leaving)
        return LaunchPlanner(pin, options, self.settings, build, group, cpu_cards, freed, taken)

    async def unload(self, engine: ManagedEngine, progress: Progress) -> str:
        keys = self.assignment.layout.keys_of(engine.pin.devices)
        with self.engines.claims.for_command(keys):
            await self.engines.claims.wait_for_library(keys, progress)
            async with self._saving:
                has_flag = engine.flag is not None and engine is not self.unsaved_starter
                if engine.flag is None and not engine.is_from_library:
                    await run_in_thread(self.store.change, drop=[engine.pin])
                if engine is self.unsaved_starter:
                    self.unsaved_starter = None
            if engine in self.engines.all:  # the library may have unloaded it meanwhile
                await self.engines.unload(engine, progress)
        again = " Its --model flag brings it back at the next start." if has_flag else ""
        if not has_flag and (engine.pin.model, engine.pin.source) == _STARTER:
            again = " `up` brings it back at a start with nothing else to serve."
        if engine.is_from_library:
            again = " It is in the library, so it is loaded again when it is needed."
        return f"{engine.pin.model!r} is unloaded from card {engine.card.gpu}.{again}"

    def _notify_of_unusable_gpus(self) -> None:
        build, gpus = self.builds.current, self.assignment.layout.unusable
        if build and build.is_own and gpus:
            names = shorten(", ".join(gpu.name for gpu in gpus))
            why = f"{build.title} cannot use {names}."
            why += " Set TOKENROOM_LLAMA_SERVER to a build for it."
            self.box.notify(NoticeKind.ENGINE, "llama-server", why)

    async def _update_pin(self, engine: ManagedEngine, pin: Pin) -> str:
        if engine.pin == pin:
            return f"{pin.model!r} is already ready on card {engine.card.gpu}."
        await self._save(pin, engine)
        engine.pin, engine.flag, engine.has_fixed_card = pin, None, True
        engine.card.options = self.box.options_for(pin.model, pin)
        return f"{pin.model!r} is pinned anew on card {engine.card.gpu}, without a reload."

    async def _save(self, pin: Pin, old: ManagedEngine | None) -> None:
        try:
            async with self._saving:
                if old is self.unsaved_starter:
                    self.unsaved_starter = None
                await self._save_starter(pin)
                staying = [e.pin for e in self.assignment.pinned_on(pin.devices) if e is not old]
                dropped = [
                    earlier
                    for earlier in self.store.pins
                    if self.assignment.overlap(earlier, pin.devices)
                    if earlier not in staying or earlier.model == pin.model
                ]
                await run_in_thread(self.store.change, drop=dropped, add=pin)
            await run_in_thread(self.store.remember_files, pin.model, pin.source)
        except SetupError as error:
            raise SetupError(f"{pin.model!r} serves, but only until a restart. {error}") from None
        for earlier in dropped:
            if old is None or earlier != old.pin:
                why = f"The pin of {earlier.model!r}, which was set aside on that card, is gone."
                self.box.notify(NoticeKind.SWAP, pin.model, why)

    async def _save_starter(self, beside: Pin) -> None:
        """Pin the starter model if it still serves, as `up` adds it only to a box without pins."""
        engine = self.unsaved_starter
        if engine is None or engine not in self.engines.all:
            return
        # With a library it gives way instead, unless the new pin has joined it on its card.
        is_wanted = engine.card.unpinned_mib is None or engine.pin.devices == beside.devices
        if is_wanted and engine.card.state != CardState.FAILED:
            engine.card.unpinned_mib = None
            engine.has_fixed_card = True
            await run_in_thread(self.store.change, drop=[], add=engine.pin)
            engine.flag = self.unsaved_starter = None

    def _new_engine(self, pin: Pin, progress: Progress) -> ManagedEngine:
        card = self.box.new_card(pin.model, *self.assignment.label(pin), pin.source)
        card.options = self.box.options_for(pin.model, pin)
        return ManagedEngine(pin, card, self._prepare, progress)

    async def _prepare(self, engine: ManagedEngine) -> Launch:
        """Prepare an engine that has no launch: at the start, and after a change of build."""
        build = await build_for(engine.pin, self.builds, self.settings, engine.progress)
        group = self._choose_group(engine, build)
        engine.card.gpu, engine.card.gpu_name = group.gpu, group.name
        # Pins that share a card start in the order in which they were loaded, and so fit as then.
        sharing = self.assignment.engines_on(group.keys)
        earlier = sharing[: sharing.index(engine)] if engine in sharing else []
        await self.box.until(
            lambda: not any(e.card.is_loading and e in self.engines.all for e in earlier)
        )
        planner = self.planner(engine.pin, group, build, replacing=engine)
        return await self._launch(planner, engine.progress)

    async def _launch(
        self, planner: LaunchPlanner, progress: Progress, *, must_fit_ram: bool = False
    ) -> Launch:
        prepare = prepare_whisper if isinstance(planner.build, WhisperBuild) else prepare_launch
        return await prepare(self.box, planner, progress, must_fit_ram=must_fit_ram)

    def _choose_group(self, engine: ManagedEngine, build: Build) -> DeviceGroup:
        """Find the engine's cards again, because the build decides which cards there are."""
        if engine.has_fixed_card:
            return self.assignment.layout_on(build).group_of(engine.pin.devices)
        group = self.assignment.for_flag(engine.pin.model, self.store.pins, engine, build)
        engine.pin = _pinned_to(engine.pin, group)
        return group


def _pinned_to(pin: Pin, group: DeviceGroup) -> Pin:
    """Return the pin with its devices. Only a pin on a GPU records whether it may spill."""
    allow_spill = None if group.is_cpu else bool(pin.allow_spill)
    return pin.model_copy(update={"devices": group.keys, "allow_spill": allow_spill})


@contextlib.contextmanager
def _advising_on(others: list[ManagedEngine]) -> Iterator[None]:
    """Add to a refusal for lack of memory that other pins share the card."""
    try:
        yield
    except WillNotFitError as error:
        if not others:
            raise
        largest = max(others, key=lambda engine: engine.memory_bytes).pin.model
        raise BadRequestError(
            f"{error.message} It shares the card with {largest!r}. Loading that with a smaller "
            "--ctx leaves more room."
        ) from None
