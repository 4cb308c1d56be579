"""Keeps track of the build that one box uses: the first choice, falling back, and changes."""

import asyncio
import contextlib
import hashlib
import shutil
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.builds import download, state
from tokenroom_boxagent.builds.advice import describe, faster_build
from tokenroom_boxagent.builds.build import CONDA, OWN, Build, examine_own, list_devices
from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause
from tokenroom_boxagent.builds.search import BuildOptions, BuildSearch, UsableBuild
from tokenroom_boxagent.builds.state import BuildState
from tokenroom_boxagent.builds.variants import Variant, conda_variants_for, variants_for
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.commands import BuildDetail
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()


@dataclass
class _Fallback:
    """A fallback that is not saved yet. It stands once a model that caused it answers."""

    record_before: BuildState
    build_before: UsableBuild | None
    models: set[Hashable] = field(default_factory=set)


class BuildSelector:
    def __init__(
        self,
        options: BuildOptions,
        state_folder: Path,
        monitor: HardwareMonitor,
        limits: Limits,
        notify: Callable[[str], None],
    ) -> None:
        self.options = options
        self.current: UsableBuild | None = None
        self._path = state_folder / state.RECORD_FILE
        self._monitor = monitor
        self._limits = limits
        self._notify = notify
        self._record = self._on_disk = BuildState()
        self._fallback: _Fallback | None = None
        self._examined: dict[str, UsableBuild] = {}
        """By key, so that the GPUs are not woken for every load."""
        self._has_advised = False
        self._choosing = asyncio.Lock()
        self._writing = asyncio.Lock()

    @property
    def previous(self) -> str:
        return self._record.previous

    @property
    def variants_for_update(self) -> list[Variant]:
        """An update never takes a slower backend than the present one, if that suits the cards."""
        machine = self._monitor.latest.machine
        present = self.current.build.variant if self.current else None
        best = max(variant.rank for variant in variants_for(machine) + conda_variants_for(machine))
        least = min(present.rank, best) if present else 0
        return [variant for variant in variants_for(machine) if variant.rank >= least]

    def detail(self) -> BuildDetail | None:
        if self.current is None:
            return None
        machine = self._monitor.latest.machine
        return describe(self.current.build, self._record, machine, self.options)

    def new_search(self, progress: Progress) -> BuildSearch:
        return BuildSearch(self.options, self._monitor.latest, self._limits, progress)

    async def open(self, patience_s: float | None = None) -> None:
        """Finds the build if it is there already. Fetches nothing, and writes nothing."""
        self._record = self._on_disk = await run_in_thread(state.read, self._path)
        with contextlib.suppress(SetupError, TimeoutError):  # `choose` will look again
            async with asyncio.timeout(patience_s):
                self._forget_another_machine()
                search = self.new_search(lambda *_: None)
                self.current = await self.own_build() or await search.best(
                    self._record, self._examined, offline=True
                )

    async def choose(self, progress: Progress) -> UsableBuild:
        """Returns the best build that works here, and fetches it if need be."""
        async with self._choosing:
            return await self._choose(progress)

    async def own_build(self) -> UsableBuild | None:
        """The llama-server that the user has set, or put on PATH."""
        configured, hardware = self.options.program, self._monitor.latest
        if (
            found := await run_in_thread(lambda: shutil.which(configured or "llama-server"))
        ) is None:
            if configured is None:
                return None
            raise SetupError(f"TOKENROOM_LLAMA_SERVER is {configured}, which is not a program.")
        known = self._examined.get(OWN)
        if known is None or len(known.devices) < len(hardware.gpus):  # it may have been rebuilt
            examine = partial(examine_own, Path.cwd() / found, hardware.visibility)
            self._examined[OWN] = UsableBuild(*await run_in_thread(examine))
        return self._examined[OWN]

    async def refresh_devices(self) -> None:
        """Lists the GPUs again, for their memory."""
        if (before := self.current) is not None:
            work = partial(list_devices, before.build.program, self._monitor.latest.visibility)
            with contextlib.suppress(SetupError):
                devices = (await run_in_thread(work)).devices
                if self.current is before and len(devices) == len(before.devices):
                    fresh = UsableBuild(before.build, devices)
                    self.current = self._examined[before.build.key] = fresh

    async def note_answer(self, model: Hashable, build: Build, *, on_gpu: bool) -> None:
        """A model has written its first tokens. From now on, a failure is not the build's."""
        if build.variant is None:
            return
        self._record = self._record.with_answer(build, on_gpu=on_gpu)
        if self._fallback and model in self._fallback.models:
            self._fallback = None
        await self._save()

    async def fall_back(
        self,
        model: Hashable,
        build: Build,
        failure: EngineFailure,
        progress: Progress,
        *,
        on_gpu: bool,
    ) -> bool:
        """A model has failed its first tokens. Returns whether there is another build to try.

        Call `undo_fallback` if the model answers on none of them.
        """
        async with self._choosing:
            known = self._record
            if self.current is not None and self.current.build != build:
                if self._fallback:  # another card has failed first
                    self._fallback.models.add(model)
                return True
            is_proven = build.variant is None or known.has_answered(build, on_gpu=on_gpu)
            if failure.cause is not FailureCause.BUILD or is_proven:
                return False
            self._fallback = self._fallback or _Fallback(known, self.current)
            self._fallback.models.add(model)
            reason = f"it failed its first tokens ({failure.message})"
            self._record = known.with_failures({build.key: reason})
            if known.on_trial:
                self._notify(f"The update is rolled back. {build.title}: {reason}.")
                self._record = self._record.moved_to(known.previous, None, build.channel)
            try:
                await self._choose(progress)
            except SetupError:
                return False
            return True

    def undo_fallback(self, model: Hashable) -> None:
        """No other build did better with this model, so the model is more likely at fault."""
        if (step := self._fallback) is None or model not in step.models:
            return
        step.models.remove(model)
        if not step.models:
            if step.build_before and step.build_before != self.current:
                self._notify(f"No other build did better. Back to {step.build_before.build.title}.")
            self._record = step.record_before.model_copy(update={"answered": self._record.answered})
            self.current, self._fallback = step.build_before, None

    def offers(
        self, channel: str, search: BuildSearch, *, is_update: bool
    ) -> AsyncIterator[UsableBuild]:
        """For an update or a rollback: the builds of one channel that start, the best first."""
        if is_update:
            return search.offers(channel, self.variants_for_update, {}, fetch=True)
        return search.offers(channel, list(Variant), self._record.failed, fetch=False)

    async def adopt(self, usable: UsableBuild, search: BuildSearch) -> None:
        """Makes an offer the box's build."""
        async with self._choosing:
            before, build = self._record.with_failures(search.failed), usable.build
            was = self.current.build.channel if self.current else ""
            # A build that never served is no way back.
            previous = before.previous if was == build.channel or before.on_trial else was
            previous = was if previous == build.channel else previous
            is_tried = before.has_answered(build, on_gpu=False)
            self._record = before.moved_to(build.channel, build.variant, previous).model_copy(
                update={
                    "on_trial": bool(previous) and not is_tried,
                    "failed": {k: why for k, why in before.failed.items() if k != build.key},
                    "passed_over": search.passed_over,
                }
            )
            self.current = self._examined[build.key] = usable
            self._fallback = None
            await self._save()
        for channel in {before.previous, was}:
            await self.discard_if_unused(channel)

    async def discard_if_unused(self, channel: str) -> None:
        """The cache keeps the present release of each box in this home, and the one before it."""
        in_use = await run_in_thread(state.channels_in_use, self._path)
        if channel not in {"", CONDA, *self._record.channels, *in_use}:
            await run_in_thread(download.discard, self.options.cache, channel)

    async def _choose(self, progress: Progress) -> UsableBuild:
        await self._monitor.read()
        self._forget_another_machine()
        if own := await self.own_build():
            self.current = own
            return own
        search = self.new_search(progress)
        if (usable := await search.best(self._record, self._examined, offline=False)) is None:
            raise SetupError(
                f"There is no llama-server to start. {' '.join(search.passed_over)} Check the "
                "network, or put llama-server on PATH, or attach an engine with --engine."
            )
        self.current, build, before = usable, usable.build, self._record
        if (build.channel, build.variant) != (before.channel, before.variant):
            self._record = before.with_choice(build, search.passed_over)
            if news := [why for why in search.passed_over if why not in before.passed_over]:
                self._notify(f"It uses {build.title}. Passed over: {' '.join(news)}")
        await self._save()
        advice = faster_build(build, self._monitor.latest.machine, self.options)
        if advice and not self._has_advised and self.options.releases is not None:
            self._has_advised = True
            self._notify(advice)
        return usable

    def _forget_another_machine(self) -> None:
        """After a change of driver or card, every build deserves another try."""
        digest = hashlib.sha256(repr(self._monitor.latest.machine).encode()).hexdigest()[:16]
        if self._record.machine != digest:
            self._record, self._examined = self._record.on_machine(digest), {}

    async def _save(self) -> None:
        async with self._writing:
            if self._fallback is None and (wanted := self._record) != self._on_disk:
                self._on_disk = wanted
                try:
                    await run_in_thread(state.write, self._path, wanted)
                except SetupError as error:  # a full disk must not keep a model from serving
                    log.warning("build_not_recorded", reason=error.message)
