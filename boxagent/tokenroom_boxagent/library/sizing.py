"""Asks the engine how a library model would run on a card, ahead of time, and remembers it.

Asking takes longer than starting a small model, so a request should not have to wait for it.
"""

from dataclasses import dataclass, replace

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.whisper import WhisperBuild
from tokenroom_boxagent.cards.pins import Pin
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.library.places import Places
from tokenroom_boxagent.managed.device_group import DeviceGroup
from tokenroom_boxagent.managed.fit import WillNotFitError
from tokenroom_boxagent.managed.launch import Launch
from tokenroom_boxagent.managed.launch_planner import LaunchPlan, LaunchPlanner
from tokenroom_boxagent.managed.launch_preparer import complete_launch
from tokenroom_boxagent.managed.loader import ModelLoader
from tokenroom_boxagent.managed.whisper_launch import build_for, prepare_whisper
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_boxagent.weights.store import WeightStore
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.library import Entry
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.work.kinds import CHAT

_NOTABLE_CHANGE_MIB = 256
_PROCESS_MIB = 400  # what a GPU's driver takes for each engine, beyond the engine's estimate
_MOST_RESERVED_SHARE = 0.25


@dataclass(frozen=True)
class Sizing:
    pin: Pin
    build: Build
    launch: Launch | None
    """None if it does not fit, even alone."""
    needs_mib: int
    budget_mib: int
    """How much memory it was offered."""
    is_limited: bool
    """Whether more memory would change the outcome."""

    def is_outdated(self, budget_mib: int) -> bool:
        if budget_mib > self.budget_mib + _NOTABLE_CHANGE_MIB:
            return self.is_limited
        return budget_mib < min(self.needs_mib, self.budget_mib) - _NOTABLE_CHANGE_MIB


class Sizer:
    def __init__(self, loader: ModelLoader, weights: WeightStore, places: Places) -> None:
        self.entries: dict[str, Entry] = {}
        self._loader = loader
        self._weights = weights
        self._places = places
        self._sizings: dict[tuple[str, str], Sizing] = {}
        """By model and card."""

    def set_entries(self, entries: dict[str, Entry]) -> None:
        same = {name for name, entry in entries.items() if entry.loads_like(self.entries.get(name))}
        self._sizings = {key: sizing for key, sizing in self._sizings.items() if key[0] in same}
        self.entries = entries

    def is_current(self, entry: Entry) -> bool:
        """Return whether the library still has this entry, with the same files and options."""
        return entry.loads_like(self.entries.get(entry.model))

    def forget(self, model: str, gpu: str) -> None:
        self._sizings.pop((model, gpu), None)

    def needs_mib(self, entry: Entry, group: DeviceGroup) -> int | None:
        """Return how much of a card a model takes, or None if it does not fit."""
        if sizing := self._sizings.get((entry.model, group.gpu)):
            return sizing.needs_mib if sizing.launch else None
        guess, capacity = entry.traits.least_bytes // MIB, self._places.capacity_mib(group)
        # Only the engine can judge a card that reports nothing, and the RAM that CPU cards share.
        most = (group.devices[0].memory_total or 0) // MIB if group.is_cpu else capacity
        is_unknown = not group.devices[0].memory_total
        return max(guess, 1) if guess <= most or is_unknown or entry.allow_spill else None

    def is_due(self, entry: Entry, group: DeviceGroup) -> bool:
        """Return whether the engine has yet to be asked, or might now give a better answer."""
        sizing = self._sizings.get((entry.model, group.gpu))
        if sizing is None:
            return True
        current = self._loader.builds.current
        if (
            current
            and not isinstance(sizing.build, WhisperBuild)
            and sizing.build.key != current.key
        ):
            return True
        return sizing.launch is None and sizing.is_outdated(self._budget_mib(entry, group))

    async def size(self, entry: Entry, group: DeviceGroup, progress: Progress) -> Sizing:
        """Return how a model would run with the card to itself. This fetches what it lacks."""
        loader, before = self._loader, self._places.fingerprint(group)
        pin = await self.pin_for(entry, progress)
        pin = pin.model_copy(update={"devices": group.keys})
        build = await build_for(pin, loader.builds, loader.settings, progress)
        budget_mib = self._budget_mib(entry, group)
        known = self._sizings.get((entry.model, group.gpu))
        is_same = known and (known.pin, known.build.key) == (pin, build.key)
        if known and is_same and not known.is_outdated(budget_mib):
            return known
        planner = loader.planner(
            pin, loader.assignment.layout_on(build).group_of(group.keys), build
        )
        planner = replace(planner, freed_bytes=self._places.held_bytes(group), taken_bytes=0)
        try:
            launch, is_limited = await self._launch(entry, planner, progress)
        except EngineFailure as failure:
            raise BadRequestError(f"The engine cannot load it: {failure.message}.") from None
        needs_mib = (
            -(-launch.memory_bytes // MIB) if launch and (launch.on_gpu or group.is_cpu) else 0
        )
        sizing = Sizing(pin, build, launch, needs_mib, budget_mib, is_limited)
        # If an engine came or went meanwhile, the card's free memory was misread.
        if self.is_current(entry) and self._places.fingerprint(group) == before:
            self._sizings[entry.model, group.gpu] = sizing
        return sizing

    async def pin_for(self, entry: Entry, progress: Progress) -> Pin:
        """Return an entry as a pin without a card, with sources that are on this box's disk."""
        source, *draft = [await self._weights.obtain(w, progress) for w in entry.all_weights]
        # Many builds of whisper.cpp use no GPU. It then runs beside the card, on the CPU.
        may_spill = entry.allow_spill or "transcription" in entry.traits.capabilities
        return Pin(
            model=entry.model,
            source=source,
            draft=draft[0] if draft else None,
            ctx=entry.ctx,
            slots=entry.slots,
            options=entry.options or ModelOptions(),
            allow_spill=may_spill,
        )

    async def _launch(
        self, entry: Entry, planner: LaunchPlanner, progress: Progress
    ) -> tuple[Launch | None, bool]:
        """Return the launch if the model fits, and whether memory was short."""
        group = planner.group
        if isinstance(planner.build, WhisperBuild):
            try:
                box = self._loader.box
                return await prepare_whisper(box, planner, progress, must_fit_ram=True), False
            except WillNotFitError:
                return None, True
        if not group.is_cpu and not group.labels and not planner.may_spill:
            raise BadRequestError(
                f"{planner.build.title} cannot use {group.name}. `tokenroom engine` says why."
            )
        folders = planner.settings.model_folders

        def make_plan(reserve_bytes: int) -> LaunchPlan:
            files = [sources.obtain(s, folders, lambda *_: None) for s in planner.pin.sources]
            freed = planner.freed_bytes - reserve_bytes
            return replace(planner, freed_bytes=freed, taken_bytes=reserve_bytes).plan(files)

        reserve_bytes = self._reserve_mib(entry, group) * MIB
        plan = await run_in_thread(make_plan, reserve_bytes)
        if reserve_bytes and plan.fit and not plan.fit.fits:
            plan = await run_in_thread(make_plan, 0)
        is_too_large = plan.fit is not None and not plan.fit.fits
        if is_too_large and (group.is_cpu or not planner.may_spill):
            return None, True
        return await complete_launch(planner, plan), plan.is_shrunk or is_too_large

    def _budget_mib(self, entry: Entry, group: DeviceGroup) -> int:
        return self._places.capacity_mib(group) - self._reserve_mib(entry, group)

    def _reserve_mib(self, entry: Entry, group: DeviceGroup) -> int:
        """Return what a chat model's context leaves free, for embedders, rerankers and speech."""
        if entry.ctx or group.is_cpu or not chats(entry):
            return 0
        small = [
            self.needs_mib(other, group) for other in self.entries.values() if not chats(other)
        ]
        wanted = sum(needs + _PROCESS_MIB for needs in small if needs)
        return min(wanted, int(self._places.capacity_mib(group) * _MOST_RESERVED_SHARE))


def chats(entry: Entry) -> bool:
    return CHAT.suits(entry.traits.capabilities)
