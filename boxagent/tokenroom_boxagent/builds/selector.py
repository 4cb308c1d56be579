"""Holds the build that a box uses, and falls back to the next one if models fail on it."""

import asyncio
import contextlib
import hashlib
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from tokenroom_boxagent.builds import download
from tokenroom_boxagent.builds.advice import describe, faster_build
from tokenroom_boxagent.builds.build import CONDA, OWN, Build, examine_own, list_devices
from tokenroom_boxagent.builds.failures import EngineFailure, FailureCause
from tokenroom_boxagent.builds.releases import ReleaseList
from tokenroom_boxagent.builds.search import BuildOptions, BuildSearch
from tokenroom_boxagent.builds.state import STATE_FILE, BuildState, channels_in_use
from tokenroom_boxagent.builds.whisper import WhisperSelector
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.commands import BuildDetail
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()


@dataclass
class _Fallback:
    """A fallback that is not saved yet. It is kept once a model that caused it answers."""

    state_before: BuildState
    build_before: Build | None
    models: set[Hashable] = field(default_factory=set)


@dataclass
class BuildSelector:
    options: BuildOptions
    state_folder: Path
    monitor: HardwareMonitor
    limits: Limits
    notify: Callable[[str], None]
    notify_of_whisper: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        self.current: Build | None = None
        notify = self.notify_of_whisper or self.notify
        self.whisper = WhisperSelector(self.options, self.monitor, self.limits, notify)
        self.state = self._on_disk = BuildState()
        self._path = self.state_folder / STATE_FILE
        self._fallback: _Fallback | None = None
        self._examined: dict[str, Build] = {}
        """By key, so that the GPUs are not woken for every load."""
        self._has_advised = False
        self._choosing = asyncio.Lock()
        self._writing = asyncio.Lock()

    def detail(self) -> BuildDetail | None:
        if self.current is None:
            return None
        return describe(self.current, self.state, self.monitor.latest.machine, self.options)

    def new_search(self, progress: Progress) -> BuildSearch:
        releases = ReleaseList(self.options.releases, self.limits.release_list_s)
        stall_s = self.limits.engine_download_stall_s
        return BuildSearch(self.options, self.monitor.latest, releases, stall_s, progress)

    async def open(self, timeout_s: float | None = None) -> None:
        """Find the build if it is installed already. This downloads and writes nothing."""
        self.state = self._on_disk = await run_in_thread(BuildState.read, self._path)
        with contextlib.suppress(SetupError, TimeoutError):  # `choose` will look again
            async with asyncio.timeout(timeout_s):
                self._reset_if_hardware_changed()
                search = self.new_search(lambda *_: None)
                self.current = await self.own_build() or await search.best(
                    self.state, self._examined, offline=True
                )

    async def choose(self, progress: Progress) -> Build:
        """Return the best build that works here, and download it if need be."""
        async with self._choosing:
            return await self._choose(progress)

    async def own_build(self) -> Build | None:
        """Return the llama-server that the user has set or put on PATH, if any."""
        configured, hardware = self.options.program, self.monitor.latest
        found = await run_in_thread(lambda: shutil.which(configured or "llama-server"))
        if found is None:
            if configured is None:
                return None
            raise SetupError(f"TOKENROOM_LLAMA_SERVER is {configured}, which is not a program.")
        known = self._examined.get(OWN)
        if known is None or len(known.devices) < len(hardware.gpus):  # it may have been rebuilt
            program = Path.cwd() / found
            self._examined[OWN] = await run_in_thread(examine_own, program, hardware.visibility)
        return self._examined[OWN]

    async def refresh_devices(self) -> None:
        """List the GPUs again, to learn how much of their memory is free."""
        if (before := self.current) is not None:
            visibility = self.monitor.latest.visibility
            with contextlib.suppress(SetupError):
                devices, _ = await run_in_thread(list_devices, before.program, visibility)
                if self.current is before and len(devices) == len(before.devices):
                    self.current = self._examined[before.key] = replace(before, devices=devices)

    async def note_answer(self, model: Hashable, build: Build, *, on_gpu: bool) -> None:
        """Record that a model has answered on a build, so later failures are not the build's."""
        if build.is_own:
            return
        self.state = self.state.with_answer(build, on_gpu=on_gpu)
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
        """Move to the next build after a model failed to answer. Return whether there is one.

        Call `undo_fallback` if the model answers on none of them.
        """
        async with self._choosing:
            known = self.state
            if self.current is not None and self.current != build:
                if self._fallback:  # another card has failed first
                    self._fallback.models.add(model)
                return True
            is_proven = build.is_own or known.has_answered(build, on_gpu=on_gpu)
            if failure.cause is not FailureCause.BUILD or is_proven:
                return False
            self._fallback = self._fallback or _Fallback(known, self.current)
            self._fallback.models.add(model)
            reason = f"it failed its first tokens ({failure.message})"
            self.state = known.with_failures({build.key: reason})
            if known.on_trial:
                self.notify(f"The update is rolled back. {build.title}: {reason}.")
                self.state = self.state.moved_to(known.previous, None, build.channel)
            try:
                await self._choose(progress)
            except SetupError:
                return False
            return True

    def undo_fallback(self, model: Hashable) -> None:
        """Return to the earlier build. No other did better, so the model is likelier at fault."""
        if (fallback := self._fallback) is None or model not in fallback.models:
            return
        fallback.models.remove(model)
        if not fallback.models:
            before = fallback.build_before
            if before and before != self.current:
                self.notify(f"No other build did better. Back to {before.title}.")
            self.state = fallback.state_before.model_copy(update={"answered": self.state.answered})
            self.current, self._fallback = before, None

    async def adopt(self, build: Build, search: BuildSearch) -> None:
        """Switch the box to a build, at the end of an update or a rollback."""
        async with self._choosing:
            before = self.state.with_failures(search.failed)
            was = self.current.channel if self.current else ""
            # A rollback must not lead to a build on which no model has answered.
            previous = before.previous if was == build.channel or before.on_trial else was
            previous = was if previous == build.channel else previous
            is_tried = before.has_answered(build, on_gpu=False)
            self.state = before.moved_to(build.channel, build.variant, previous).model_copy(
                update={
                    "on_trial": bool(previous) and not is_tried,
                    "failed": {k: why for k, why in before.failed.items() if k != build.key},
                    "passed_over": search.passed_over,
                }
            )
            self.current = self._examined[build.key] = build
            self._fallback = None
            await self._save()
        for channel in {before.previous, was}:
            await self.discard_if_unused(channel)

    async def discard_if_unused(self, channel: str) -> None:
        """Delete a release, unless it is the present or previous one of a box in this home."""
        in_use = await run_in_thread(channels_in_use, self._path)
        if channel not in {"", CONDA, *self.state.channels, *in_use}:
            await run_in_thread(download.discard, self.options.cache, channel)

    async def _choose(self, progress: Progress) -> Build:
        await self.monitor.read()
        self._reset_if_hardware_changed()
        if own := await self.own_build():
            self.current = own
            return own
        search = self.new_search(progress)
        if (build := await search.best(self.state, self._examined, offline=False)) is None:
            raise SetupError(
                f"There is no llama-server to start. {' '.join(search.passed_over)} Check the "
                "network, or put llama-server on PATH, or attach an engine with --engine."
            )
        self.current, before = build, self.state
        if build.key != before.key:
            self.state = before.with_choice(build, search.passed_over)
            if news := [why for why in search.passed_over if why not in before.passed_over]:
                self.notify(f"It uses {build.title}. Passed over: {' '.join(news)}")
        await self._save()
        advice = faster_build(build, self.monitor.latest.machine, self.options)
        if advice and not self._has_advised and self.options.releases is not None:
            self._has_advised = True
            self.notify(advice)
        return build

    def _reset_if_hardware_changed(self) -> None:
        """Give every build another try if a driver or a card has changed."""
        digest = hashlib.sha256(repr(self.monitor.latest.machine).encode()).hexdigest()[:16]
        if self.state.machine != digest:
            self.state, self._examined = self.state.on_machine(digest), {}

    async def _save(self) -> None:
        async with self._writing:
            if self._fallback is None and (wanted := self.state) != self._on_disk:
                self._on_disk = wanted
                try:
                    await run_in_thread(wanted.write, self._path)
                except SetupError as error:  # a full disk must not keep a model from serving
                    log.warning("build_not_recorded", reason=error.message)
