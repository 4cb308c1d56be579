"""Tries builds in turn until one works, and notes why it passed over each of the others."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds import conda, download
from tokenroom_boxagent.builds.build import CONDA, TESTED_TAG, Build, BuildId, list_devices
from tokenroom_boxagent.builds.candidates import Candidate, candidates
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.releases import ReleaseList
from tokenroom_boxagent.builds.state import BuildState
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.errors import SetupError


@dataclass(frozen=True)
class BuildOptions:
    cache: Path
    program: Path | None = None
    """The user's own llama-server."""
    releases: str | None = None
    """Where llama.cpp's releases are listed. None skips them."""
    whisper_program: Path | None = None
    """The user's own whisper-server."""
    whisper_releases: str | None = None


@dataclass
class BuildSearch:
    options: BuildOptions
    hardware: Hardware
    releases: ReleaseList
    stall_s: float
    progress: Progress
    passed_over: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """By key, the builds that started but on which the cards did not answer."""
    _unreachable: set[str] = field(default_factory=set)
    """The channels from which a download has failed. They are not waited for again."""

    def fail(self, build: Build, reason: str) -> None:
        self.failed[build.key] = reason
        self._pass_over(build, reason)

    async def best(
        self, state: BuildState, examined: dict[str, Build], *, offline: bool
    ) -> Build | None:
        """Return the first candidate that works. `offline` stops at one that needs a download."""
        order = await run_in_thread(self._candidates, state.tag, is_first=not state.channel)
        # What was passed over before is tried again only if that needs no network.
        first_to_fetch = 0
        for position, candidate in enumerate(order):
            if candidate.key == state.key and await self._installed(candidate):
                first_to_fetch = position
        ruled_out = set()
        for position, candidate in enumerate(order):
            if candidate.variant.backend in ruled_out:
                continue
            if reason := state.failed.get(candidate.key):
                self._pass_over(candidate, reason)
            else:
                build = await self._installed(candidate)
                if build is None and position >= first_to_fetch:
                    if offline:
                        return None
                    build = await self._fetch(candidate)
                if build is None:
                    continue
                if (build := examined.get(build.key) or await self._examine(build)) is None:
                    continue
                if build.finds_its_hardware:
                    examined[candidate.key] = build
                    return build
            if candidate.rules_out_backend and candidate.variant is not Variant.CPU:
                ruled_out.add(candidate.variant.backend)
        return None

    async def in_channel(
        self, channel: str, variants: list[Variant], failed: dict[str, str], *, fetch: bool
    ) -> AsyncIterator[Build]:
        """Yield the builds of one channel that work, the best first."""
        tag = "" if channel == CONDA else channel
        for candidate in await run_in_thread(self._candidates, tag, is_first=False):
            if candidate.channel != channel or candidate.variant not in variants:
                continue
            if reason := failed.get(candidate.key):
                self._pass_over(candidate, reason)
                continue
            build = await self._installed(candidate)
            if build is None and fetch:
                build = await self._fetch(candidate)
            if build and (build := await self._examine(build)) and build.finds_its_hardware:
                yield build

    def _pass_over(self, build: BuildId, reason: str) -> None:
        self.passed_over.append(f"{build.title}: {reason.rstrip('.')}.")

    def _candidates(self, tag: str, *, is_first: bool) -> list[Candidate]:
        cache, machine = self.options.cache, self.hardware.machine
        if tag:
            return candidates(machine, tag, ())
        tested = None if self.options.releases is None else TESTED_TAG
        # Another box may have fetched the release into the cache.
        if is_first and tested and any(download.installed(cache, tested, v) for v in Variant):
            return candidates(machine, tested, ())
        return candidates(machine, tested, [v for v in Variant if conda.installed(cache, v)])

    async def _installed(self, candidate: Candidate) -> Build | None:
        cache, channel, variant = self.options.cache, candidate.channel, candidate.variant
        if channel == CONDA:
            return await run_in_thread(conda.installed, cache, variant)
        return await run_in_thread(download.installed, cache, channel, variant)

    async def _fetch(self, candidate: Candidate) -> Build | None:
        cache, channel, variant = self.options.cache, candidate.channel, candidate.variant
        if channel in self._unreachable:
            return None
        try:
            if channel == CONDA:
                install = partial(conda.install, cache, variant)
            else:
                release = await self.releases.release(channel)
                if not (assets := release.assets_for(self.hardware.machine, variant)):
                    raise EngineFailure("the release has no such build for this machine")
                install = partial(download.install, cache, channel, variant, assets, self.stall_s)
            return await run_with_progress(install, self.progress)
        except SetupError as error:
            # conda-forge may lack CUDA for this platform, and still have the plain build.
            is_conda_cuda = channel == CONDA and variant.backend == "cuda"
            if not isinstance(error, EngineFailure) and not is_conda_cuda:
                self._unreachable.add(channel)
            self._pass_over(candidate, error.message)
            return None

    async def _examine(self, build: Build) -> Build | None:
        """Ask a build for its GPUs. Return None if it does not start."""
        visibility = self.hardware.visibility
        try:
            devices, cause = await run_in_thread(list_devices, build.program, visibility)
        except SetupError as error:
            self._pass_over(build, f"it does not start ({error.message})")
            return None
        if build.variant is Variant.CPU:
            return build
        if not devices:
            if not cause and build.variant is Variant.VULKAN:
                cause = "is the card's Vulkan driver installed?"
            reason = f"it lists no device ({cause})" if cause else "it lists no device"
            self._pass_over(build, reason)
        return replace(build, devices=devices)
