"""Installs an engine from conda-forge, for when its makers' own releases are unavailable."""

import asyncio
import dataclasses
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenroom_boxagent.builds.build import CONDA, Build
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

_SPEC = "llama.cpp >=8646"  # the oldest build whose behaviour we know
_STALL_S = 600
_CUDA_VERSIONS = {Variant.CUDA_12: "12.9", Variant.CUDA_13: "13.0"}
_FOLDERS = ("llama.cpp", "llama.cpp-2", "llama.cpp-3")  # one for each CUDA version, and one without


def installed(cache: Path, variant: Variant) -> Build | None:
    """Return the cached build that serves a variant, if there is one.

    The build without CUDA also serves Vulkan and Metal, and any build serves the CPU.
    """
    wanted = variant if variant in _CUDA_VERSIONS else Variant.CPU
    found = [build for name in _FOLDERS if (build := _read(cache / name))]
    exact = [build for build in found if build.variant is wanted]
    usable = exact or (found if variant is Variant.CPU else [])
    return dataclasses.replace(usable[0], variant=variant) if usable else None


def install(cache: Path, variant: Variant, progress: Progress) -> Build:
    with locks.download_lock(cache / _FOLDERS[0], progress):
        unused = [cache / name for name in _FOLDERS if _read(cache / name) is None]
        if installed(cache, variant) is None and unused:
            _create(unused[0], cache / "conda", _SPEC, variant, "llama-server", progress)
    if (build := installed(cache, variant)) is None:
        raise SetupError("conda-forge has no such build")
    return build


def install_alone(cache: Path, spec: str, name: str, progress: Progress) -> Path:
    """Return a program of a package that has an environment of its own, and no CUDA."""
    prefix = cache / spec.split()[0]
    with locks.download_lock(prefix, progress):
        if not (prefix / ".complete").exists() or not (prefix / "bin" / name).exists():
            _create(prefix, cache / f"conda-{prefix.name}", spec, Variant.CPU, name, progress)
    return prefix / "bin" / name


def _create(
    prefix: Path, packages: Path, spec: str, variant: Variant, name: str, progress: Progress
) -> None:
    report = partial(progress, f"Fetching {name} from conda-forge")
    report(0, 0)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        asyncio.run(_install(prefix, packages, spec, variant, report))
    except Exception as error:  # rattler's errors share no base class
        cause = shorten(str(error).strip().partition("\n")[0] or type(error).__name__)
        raise SetupError(f"it could not be fetched: {cause}") from None
    (prefix / ".complete").touch()
    shutil.rmtree(packages, ignore_errors=True)


def _read(prefix: Path) -> Build | None:
    program = prefix / "bin" / "llama-server"
    if not (prefix / ".complete").exists() or not os.access(program, os.X_OK):
        return None
    # Named like llama.cpp-9222-cuda129_h0a1b2c3_0.json.
    names = " ".join(path.name for path in prefix.glob("conda-meta/llama.cpp-*.json"))
    number, cuda = re.search(r"-(\d+)-", names), re.search(r"-cuda(1[23])", names)
    variant = Variant(f"cuda-{cuda[1]}") if cuda else Variant.CPU
    return Build(CONDA, variant, program, f"b{number[1]}" if number else "")


async def _install(
    prefix: Path, packages: Path, spec: str, variant: Variant, report: Callable[[int, int], None]
) -> None:
    import rattler

    # The solver would take any CUDA that the driver has, also one that the card cannot run.
    detected = (package.into_generic() for package in rattler.VirtualPackage.detect())
    host = [package for package in detected if package.name.normalized != "__cuda"]
    if cuda := _CUDA_VERSIONS.get(variant):
        name, version = rattler.PackageName("__cuda"), rattler.Version(cuda)
        host.append(rattler.GenericVirtualPackage(name, version, rattler.BuildString("0")))
        spec += f" {variant.replace('-', '')}*"
    async with asyncio.timeout(_STALL_S):
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=packages / "index"),
            virtual_packages=host,
        )
    total = sum(record.size or 0 for record in records)
    received: dict[int, int] = {}

    class Reporter(rattler.InstallerReporter):
        def on_populate_cache_start(self, operation: int, package_name: str) -> int:
            return operation

        def on_download_start(self, cache_entry: int) -> int:
            return cache_entry

        def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
            received[download_idx] = progress

    reporter = Reporter()  # type: ignore[abstract]  # the other callbacks rightly do nothing
    installing = asyncio.create_task(
        rattler.install(records, prefix, cache_dir=packages / "packages", reporter=reporter)
    )
    done, stalled_s, step_s = 0, 0.0, 0.25
    while not (await asyncio.wait([installing], timeout=step_s))[0]:
        before, done = done, sum(received.copy().values())
        stalled_s = stalled_s + step_s if done == before else 0
        if stalled_s > _STALL_S:
            raise TimeoutError("the download stalled")
        report(min(done, total - 1), total)
    installing.result()
    report(total, total)
