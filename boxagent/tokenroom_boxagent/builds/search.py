"""Tries builds one after another, fetching them if need be, and notes why each one will not do."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds import conda, download
from tokenroom_boxagent.builds.build import CONDA, TESTED_TAG, Build, list_devices, title_of
from tokenroom_boxagent.builds.candidates import Candidate, candidates
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.releases import Release, ReleaseList
from tokenroom_boxagent.builds.state import BuildState
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.gpus import ListedDevice
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

_NO_DEVICE_HINTS = {Variant.VULKAN: "is the card's Vulkan driver installed?"}


@dataclass(frozen=True)
class BuildOptions:
    cache: Path
    program: Path | None = None
    """The user's own llama-server."""
    releases: str | None = None
    """Where llama.cpp's releases are listed. None skips them."""


@dataclass(frozen=True)
class UsableBuild:
    """A build that starts on this machine, and the GPUs that it lists."""

    build: Build
    devices: list[ListedDevice]

    @property
    def serves(self) -> bool:
        return bool(self.devices) or self.build.variant is Variant.CPU


class BuildSearch:
    def __init__(
        self, options: BuildOptions, hardware: Hardware, limits: Limits, progress: Progress
    ) -> None:
        self.passed_over: list[str] = []
        self.failed: dict[str, str] = {}
        """By key, the builds that started but on which the cards did not answer."""
        self._options = options
        self._hardware = hardware
        self._limits = limits
        self._progress = progress
        self._releases: dict[str, Release] = {}
        self._out_of_reach: set[str] = set()
        """The channels from which a fetch has failed. One wait for each is enough."""

    def pass_over(self, channel: str, variant: Variant, reason: str) -> None:
        self.passed_over.append(f"{title_of(channel, variant)}: {reason.rstrip('.')}.")

    def fail(self, build: Build, reason: str) -> None:
        assert build.variant is not None
        self.failed[build.key] = reason
        self.pass_over(build.channel, build.variant, reason)

    async def newest_tag(self, variants: list[Variant]) -> str:
        return await self._release_list().newest(self._hardware.machine, variants)

    async def best(
        self, known: BuildState, examined: dict[str, UsableBuild], *, offline: bool
    ) -> UsableBuild | None:
        """The first candidate that serves. Offline, it stops at one that needs fetching."""
        order = await run_in_thread(self._candidates, known.tag, is_first=not known.channel)
        # What was passed over before is tried again only if that needs no network.
        first_to_fetch = 0
        for position, candidate in enumerate(order):
            is_recorded = (candidate.channel, candidate.variant) == (known.channel, known.variant)
            if is_recorded and await self._installed(candidate):
                first_to_fetch = position
        ruled_out = set()
        for position, candidate in enumerate(order):
            channel, variant, rules_out_backend = candidate
            if variant.backend in ruled_out:
                continue
            if reason := known.failed.get(candidate.key):
                self.pass_over(channel, variant, reason)
            else:
                build = await self._installed(candidate)
                if build is None and position >= first_to_fetch:
                    if offline:
                        return None
                    build = await self._fetch(channel, variant)
                if not build or not (
                    usable := examined.get(build.key) or await self._examine(build)
                ):
                    continue
                if usable.serves:
                    examined[build.key] = usable
                    return usable
            if rules_out_backend and variant is not Variant.CPU:
                ruled_out.add(variant.backend)
        return None

    async def offers(
        self, channel: str, variants: list[Variant], failed: dict[str, str], *, fetch: bool
    ) -> AsyncIterator[UsableBuild]:
        """The builds of one channel that serve, the best first."""
        tag = "" if channel == CONDA else channel
        for candidate in await run_in_thread(self._candidates, tag, is_first=False):
            if candidate.channel != channel or candidate.variant not in variants:
                continue
            if reason := failed.get(candidate.key):
                self.pass_over(channel, candidate.variant, reason)
                continue
            build = await self._installed(candidate)
            if build is None and fetch:
                build = await self._fetch(channel, candidate.variant)
            if build and (usable := await self._examine(build)) and usable.serves:
                yield usable

    def _candidates(self, tag: str, *, is_first: bool) -> list[Candidate]:
        cache, machine = self._options.cache, self._hardware.machine
        if tag:
            return candidates(machine, tag, ())
        tested = None if self._options.releases is None else TESTED_TAG
        # Another box may have fetched the release into the cache.
        if is_first and tested and any(download.installed(cache, tested, v) for v in Variant):
            return candidates(machine, tested, ())
        return candidates(machine, tested, [v for v in Variant if conda.installed(cache, v)])

    async def _installed(self, candidate: Candidate) -> Build | None:
        cache, (channel, variant, _) = self._options.cache, candidate
        if channel == CONDA:
            return await run_in_thread(conda.installed, cache, variant)
        return await run_in_thread(download.installed, cache, channel, variant)

    async def _fetch(self, channel: str, variant: Variant) -> Build | None:
        if channel in self._out_of_reach:
            return None
        try:
            if channel == CONDA:
                work = partial(conda.install, self._options.cache, variant)
                return await run_with_progress(work, self._progress)
            return await self._fetch_release(channel, variant)
        except SetupError as error:
            # conda-forge may lack CUDA for this platform, and still have the plain build.
            if not isinstance(error, EngineFailure) and (channel, variant.backend) != (
                CONDA,
                "cuda",
            ):
                self._out_of_reach.add(channel)
            self.pass_over(channel, variant, error.message)
            return None

    async def _examine(self, build: Build) -> UsableBuild | None:
        """None if it does not start. One for a GPU that lists none is noted, and has no devices."""
        assert build.variant is not None
        try:
            listing = await run_in_thread(list_devices, build.program, self._hardware.visibility)
        except SetupError as error:
            self.pass_over(build.channel, build.variant, f"it does not start ({error.message})")
            return None
        if build.variant is Variant.CPU:
            return UsableBuild(build, [])
        if not listing.devices:
            cause = listing.complaint or _NO_DEVICE_HINTS.get(build.variant)
            reason = f"it lists no device ({cause})" if cause else "it lists no device"
            self.pass_over(build.channel, build.variant, reason)
        return UsableBuild(build, listing.devices)

    async def _fetch_release(self, tag: str, variant: Variant) -> Build:
        if tag not in self._releases:
            self._releases[tag] = await self._release_list().release(tag)
        if not (assets := self._releases[tag].assets_for(self._hardware.machine, variant)):
            raise EngineFailure("the release has no such build for this machine")
        stall_s = self._limits.engine_download_stall_s
        work = partial(download.install, self._options.cache, tag, variant, assets, stall_s)
        return await run_with_progress(work, self._progress)

    def _release_list(self) -> ReleaseList:
        if self._options.releases is None:
            raise SetupError("TOKENROOM_LLAMA_RELEASES is off")
        return ReleaseList(self._options.releases, self._limits.release_list_s)
