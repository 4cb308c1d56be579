"""Finds or fetches whisper.cpp's server, the engine for speech models.

The user's own program comes first. Then comes whisper.cpp's release, and last conda-forge's build,
which lacks the fast kernels for x86. On Linux, neither of those two uses a GPU.
"""

import asyncio
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds import build, conda, download
from tokenroom_boxagent.builds.build import CONDA, OWN, Build
from tokenroom_boxagent.builds.releases import ReleaseList
from tokenroom_boxagent.builds.search import BuildOptions
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.hardware.gpus import ListedDevice
from tokenroom_boxagent.hardware.machine import Machine
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_boxagent.system.threads import Progress, run_in_thread, run_with_progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

PROGRAM = "whisper-server"
TAG = "b5454"
"""The release with the programs of whisper.cpp 1.9.5, which tokenroom was tested with."""

_CONDA_SPEC = "whisper.cpp >=1.8.3"
_ADVICE = "Put whisper-server on PATH, or set TOKENROOM_WHISPER_SERVER."
# It has no flag that lists its devices, but its backends log them even before its help.
_CUDA_BACKEND = re.compile(r"found \d+ (CUDA|ROCm) devices")
_CUDA_DEVICE = re.compile(r"^ +Device (\d+): ([^,\n]+),", re.MULTILINE)
_VULKAN_DEVICE = re.compile(r"^ggml_vulkan: (\d+) = (.+?) \|", re.MULTILINE)


@dataclass(frozen=True)
class WhisperBuild(Build):
    """An installed whisper-server."""

    @property
    def title(self) -> str:
        if self.is_own:
            return str(self.program)
        return "conda-forge's whisper.cpp" if self.channel == CONDA else f"whisper.cpp {self.tag}"


@dataclass
class WhisperSelector:
    options: BuildOptions
    monitor: HardwareMonitor
    limits: Limits
    notify: Callable[[str], None]
    _chosen: WhisperBuild | None = None
    _choosing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def choose(self, progress: Progress) -> WhisperBuild:
        """Return the best build that starts here, and download it if need be."""
        async with self._choosing:
            hardware = await self.monitor.read()
            configured = self.options.whisper_program
            if found := await run_in_thread(lambda: shutil.which(configured or PROGRAM)):
                own = WhisperBuild(OWN, None, Path.cwd() / found)
                return await self._examine(own)  # each time, as it may have been rebuilt
            if configured:
                raise SetupError(
                    f"TOKENROOM_WHISPER_SERVER is {configured}, which is not a program."
                )
            if self._chosen is None or not await run_in_thread(self._chosen.program.is_file):
                self._chosen = await self._fetch(hardware.machine, progress)
            return self._chosen

    async def _fetch(self, machine: Machine, progress: Progress) -> WhisperBuild:
        try:
            return await self._examine(await self._release(machine, progress))
        except SetupError as error:
            passed_over = f"whisper.cpp {TAG}: {error.message.rstrip('.')}."
        try:
            install = partial(conda.install_alone, self.options.cache, _CONDA_SPEC, PROGRAM)
            program = await run_with_progress(install, progress)
            chosen = await self._examine(WhisperBuild(CONDA, Variant.CPU, program))
        except SetupError as error:
            raise SetupError(
                f"There is no whisper-server to start. {passed_over} conda-forge's build: "
                f"{error.message.rstrip('.')}. Check the network. {_ADVICE}"
            ) from None
        if machine.arch == "x64":
            slow = f"It uses {chosen.title}, which is very slow on this CPU."
            self.notify(f"{slow} {_ADVICE} Passed over: {passed_over}")
        return chosen

    async def _release(self, machine: Machine, progress: Progress) -> WhisperBuild:
        program = self.options.cache / "engines" / f"whisper-{TAG}" / PROGRAM
        if not await run_in_thread(program.is_file):
            if self.options.whisper_releases is None:
                raise SetupError("TOKENROOM_WHISPER_RELEASES is off")
            releases = ReleaseList(self.options.whisper_releases, self.limits.release_list_s)
            system = {"Linux": "ubuntu", "Darwin": "macos"}.get(machine.system)
            name = f"whisper-bin-{system}-{machine.arch}.tar.gz"
            assets = [asset for asset in (await releases.release(TAG)).assets if asset.name == name]
            if not assets:
                raise SetupError("the release has no build for this machine")
            stall_s = self.limits.engine_download_stall_s
            install = partial(download.install_program, program, "--help", assets, stall_s)
            await run_with_progress(install, progress)
        return WhisperBuild(TAG, Variant.CPU, program, TAG)

    async def _examine(self, found: WhisperBuild) -> WhisperBuild:
        hardware = self.monitor.latest
        try:
            output = await run_in_thread(build.run, found.program, ["--help"], hardware.visibility)
        except SetupError as error:
            raise SetupError(f"{found.title} does not start: {error.message}.") from None
        return replace(found, devices=devices_in("".join(output), hardware.machine))


def devices_in(log: str, machine: Machine) -> list[ListedDevice]:
    """Return the GPUs that a build's log names, in the order in which it numbers them."""
    if (machine.system, machine.arch) == ("Darwin", "arm64"):  # every usual build has Metal
        return [ListedDevice("MTL", "MTL0", "Apple GPU", 0, 0)]
    cuda = _CUDA_BACKEND.search(log)
    backend, pattern = (cuda[1], _CUDA_DEVICE) if cuda else ("Vulkan", _VULKAN_DEVICE)
    return [ListedDevice(backend, backend + n, name, 0, 0) for n, name in pattern.findall(log)]
