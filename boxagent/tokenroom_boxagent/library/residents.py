"""Carries out the planner's steps: fetches, loads and unloads the library's models.

A step shows in the box's report from the moment that it is taken. So a bridge that takes over
sees a load that has begun, and does not order it again.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.library.background_sizing import BackgroundSizing
from tokenroom_boxagent.library.failures import Failures
from tokenroom_boxagent.library.fetches import Fetches, no_progress
from tokenroom_boxagent.library.places import Places
from tokenroom_boxagent.library.sizing import Sizer
from tokenroom_boxagent.library.stored import StoredLibrary
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.managed_engine import ManagedEngine
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol.cards import CardState, ModelInfo
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.library import Entry, LibraryReport, Place, Step, StepAction
from tokenroom_protocol.limits import MIB


class Residents:
    def __init__(
        self, stored: StoredLibrary, loader: ModelLoader, weights: WeightStore, places: Places
    ) -> None:
        self.sizer = Sizer(loader, weights, places)
        self._stored = stored
        self._loader = loader
        self._box, self._engines = loader.box, loader.engines
        self._weights = weights
        self._places = places
        self._failures = Failures(loader.box.limits, self.sizer.is_current)
        self._fetches = Fetches(loader, weights, self.sizer, self._failures)
        self._last_step: str | None = None
        self._found: set[str] = set()
        """The models whose files the weight store had when it last said."""
        self._entry_of: dict[ManagedEngine, Entry] = {}
        stored.on_change, weights.on_change = self._take_library, self._take_files

    def report(self) -> LibraryReport | None:
        if self._stored.signed is None:
            return None
        entries = self.sizer.entries
        return LibraryReport(
            version=self._stored.library.version,
            digest=self._stored.digest,
            places=list(map(self._describe, self._places.all().values())) if entries else [],
            on_disk=[name for name, entry in entries.items() if self._fetches.has_files(entry)],
            fetching=self._fetches.models,
            failures=self._failures.current(),
            last_step=self._last_step,
        )

    def loadable(self) -> list[ModelInfo]:
        """Return the library's models that this box could load on one of its places."""
        report = self.report()
        fitting = {name for place in report.places for name in place.needs_mib} if report else set()
        return [
            ModelInfo(
                model=name,
                ctx=entry.ctx or 0,
                capabilities=entry.traits.capabilities,
                features=entry.traits.features,
            )
            for name, entry in self.sizer.entries.items()
            if name in fitting
        ]

    def take_step(self, step: Step) -> None:
        """Begin a step. One that does not suit the box as it is now is ignored."""
        self._last_step, entry = step.id, self.sizer.entries.get(step.model)
        self._box.announce_change()  # the bridge plans nothing until it has the next report
        if entry is None or step.digest != self._stored.digest:
            return
        if step.action is StepAction.FETCH:
            self._fetches.start(entry)
            return
        group = self._places.all().get(step.gpu or "")
        if group is None or self._places.is_claimed(group):
            return
        residents = {engine.pin.model: engine for engine in self._places.residents(group)}
        if step.action is StepAction.UNLOAD:
            if step.model in residents:
                self._start_unload(residents[step.model])
        elif step.model not in residents and not self._failures.blocks(step.model, group.gpu):
            self._start_load(entry, group, [residents[m] for m in residents if m in step.evict])

    async def run(self) -> None:
        """Until cancelled, remove the engines that have failed or whose entry has changed."""
        sizing = BackgroundSizing(
            self._box, self._places, self.sizer, self._fetches, self._failures
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(sizing.run())
            while True:
                changed = self._box.changed
                self._mark_starter()
                self._remove_unwanted()
                with contextlib.suppress(TimeoutError):  # the end of a command is not announced
                    async with asyncio.timeout(self._box.limits.heartbeat_s):
                        await changed.wait()

    def _take_library(self) -> None:
        before, entries = self.sizer.entries, self._stored.library.by_name
        same = {name for name, entry in entries.items() if entry.loads_like(before.get(name))}
        self._fetches.keep_only(same)
        # Adding a model again is the operator's way to have it tried at once.
        self._failures.keep_only({name for name in same if entries[name] == before[name]})
        self.sizer.set_entries(entries)
        self._weights.offer([w for entry in entries.values() for w in entry.all_weights])
        self._weights.keep([w for e in entries.values() if e.copies for w in e.all_weights])
        self._mark_starter()
        self._remove_unwanted()
        self._box.announce_change()

    def _take_files(self) -> None:
        """End the wait of a model that failed while its files were missing."""
        entries, has = self.sizer.entries.values(), self._weights.has
        found = {entry.model for entry in entries if all(map(has, entry.all_weights))}
        self._failures.clear_everywhere(found - self._found)
        self._found = found
        self._box.announce_change()

    def _mark_starter(self) -> None:
        """Let the starter model give way once there is a library. Nobody has asked for it."""
        if starter := self._loader.unsaved_starter:
            memory_mib = starter.memory_bytes // MIB if self.sizer.entries else None
            starter.card.unpinned_mib = memory_mib

    def _remove_unwanted(self) -> None:
        """Unload the engines that have failed, have left the library, or hold a card given back."""
        claims, running = self._engines.claims, self._engines.all
        self._entry_of = {e: entry for e, entry in self._entry_of.items() if e in running}
        unwanted = [
            engine
            for engine, entry in self._entry_of.items()
            if engine.card.state in (CardState.FAILED, CardState.UNLOADING)
            or not self.sizer.is_current(entry)
            or self._box.gives_back(engine.card.gpu)
        ]
        starter = self._loader.unsaved_starter
        if starter and starter in running and starter.pin.model in self.sizer.entries:
            unwanted.append(starter)
        for engine in unwanted:
            if not claims.by_commands.isdisjoint(engine.pin.devices):
                continue
            has_failed = engine.card.state == CardState.FAILED
            if has_failed and (entry := self._entry_of.get(engine)):
                self._note_failed_engine(engine, entry)
            # While another step has the card, this one must still take no new requests.
            engine.card.close_as(CardState.UNLOADING)
            if not claims.is_claimed(engine.pin.devices):
                self._start_unload(engine)

    def _describe(self, group: DeviceGroup) -> Place:
        needs = {name: self.sizer.needs_mib(e, group) for name, e in self.sizer.entries.items()}
        return Place(
            gpu=group.gpu,
            is_cpu=group.is_cpu,
            capacity_mib=self._places.capacity_mib(group),
            most_models=self._box.limits.models_per_card,
            is_claimed=self._places.is_claimed(group),
            needs_mib={name: mib for name, mib in needs.items() if mib is not None},
        )

    def _start_load(self, entry: Entry, group: DeviceGroup, victims: list[ManagedEngine]) -> None:
        card = self._box.new_card(entry.model, group.gpu, group.name, entry.weights.source)
        card.unpinned_mib = self.sizer.needs_mib(entry, group) or 0
        for victim in victims:
            victim.card.close_as(CardState.UNLOADING)
        self._box.add_card(card)
        self._spawn_with_claim(group.keys, self._load(entry, group, card, victims))

    async def _load(
        self, entry: Entry, group: DeviceGroup, card: Card, victims: list[ManagedEngine]
    ) -> None:
        engine = None
        with self._failures.recording(entry, group.gpu):
            engine = await self._make_room(entry, group, card, victims)
        self._box.remove_card(card)
        if engine is None:
            for victim in victims:
                victim.card.close_as(None)
            self._remove_unwanted()
            return
        self._entry_of[engine] = entry
        self._engines.add(engine)
        await self._box.until(lambda: not card.is_loading or self._box.gives_back(card.gpu))
        if card.warm:
            self._failures.clear(entry.model, group.gpu)
            return
        if not (card.closed or card.is_loading):  # or `_remove_unwanted` has seen it first
            self._note_failed_engine(engine, entry)
        await self._engines.unload(engine, no_progress)

    async def _make_room(
        self, entry: Entry, group: DeviceGroup, card: Card, victims: list[ManagedEngine]
    ) -> ManagedEngine | None:
        """Unload the victims, and return the engine to start.

        Return None if the engine's estimate says that this would not be enough. The next report
        has the true figures, and the planner then thinks again.
        """
        await self._places.refresh(group.gpu)
        sizing = await self.sizer.size(entry, group, no_progress)
        others = [e.card for e in self._places.residents(group) if e not in victims]
        used_mib = sizing.needs_mib + sum(other.unpinned_mib or 0 for other in others)
        is_full = len(others) >= self._box.limits.models_per_card
        if not sizing.launch or (
            others and (is_full or used_mib > self._places.capacity_mib(group))
        ):
            return None
        card.unpinned_mib = sizing.needs_mib
        card.options = self._box.options_for(entry.model, sizing.pin)
        for victim in victims:
            if victim is self._loader.unsaved_starter:
                why = f"It took the place of the starter model, {victim.pin.model!r}."
                self._box.notify(NoticeKind.SWAP, entry.model, why)
            await self._unload(victim)

        async def prepare_again(_: ManagedEngine) -> Launch:
            if launch := (await self.sizer.size(entry, group, no_progress)).launch:
                return launch
            raise BadRequestError("It does not fit the card with this build of the engine.")

        return ManagedEngine(
            sizing.pin, card, prepare_again, no_progress, is_from_library=True, launch=sizing.launch
        )

    def _start_unload(self, engine: ManagedEngine) -> None:
        engine.card.close_as(CardState.UNLOADING)
        self._spawn_with_claim(engine.pin.devices, self._unload(engine))

    async def _unload(self, engine: ManagedEngine) -> None:
        await engine.card.traffic.idle()  # each answer has a deadline, and none is cut
        await self._engines.unload(engine, no_progress)

    def _note_failed_engine(self, engine: ManagedEngine, entry: Entry) -> None:
        self._failures.add(entry, engine.card.gpu, engine.card.fault)
        self.sizer.forget(entry.model, engine.card.gpu)

    def _spawn_with_claim(self, keys: tuple[str, ...], work: Coroutine[Any, Any, None]) -> None:
        claims = self._engines.claims
        claims.take_for_library(keys)
        task = self._engines.tasks.create_task(work)
        task.add_done_callback(lambda _: claims.release_from_library(keys))
