"""Tries builds one after another, fetching them if need be, and notes why each one will not do."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds import conda, download
from tokenroom_boxagent.builds.build import CONDA, Build, list_devices, title_of
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.releases import Release, ReleaseList
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.files.work import Progress, in_thread, off_loop
from tokenroom_boxagent.hardware.gpus import ListedDevice
from tokenroom_boxagent.hardware.survey import Hardware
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


def installed(cache: Path, channel: str, variant: Variant) -> Build | None:
    if channel == CONDA:
        return conda.installed(cache, variant)
    return download.installed(cache, channel, variant)


class Search:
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

    async def fetch(self, channel: str, variant: Variant) -> Build | None:
        if channel in self._out_of_reach:
            return None
        try:
            if channel == CONDA:
                work = partial(conda.install, self._options.cache, variant)
                return await in_thread(work, self._progress)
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

    async def examine(self, build: Build) -> UsableBuild | None:
        """None if it does not start. One for a GPU that lists none is noted, and has no devices."""
        assert build.variant is not None
        try:
            listing = await off_loop(
                partial(list_devices, build.program, self._hardware.visibility)
            )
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
        return await in_thread(work, self._progress)

    def _release_list(self) -> ReleaseList:
        if self._options.releases is None:
            raise SetupError("TOKENROOM_LLAMA_RELEASES is off")
        return ReleaseList(self._options.releases, self._limits.release_list_s)
