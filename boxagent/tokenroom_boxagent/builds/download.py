"""Downloads a release of llama.cpp or whisper.cpp into the cache, verifies it and unpacks it."""

import contextlib
import hashlib
import re
import shutil
import time
from http import HTTPStatus
from pathlib import Path

from tokenroom_boxagent.builds import archive, build
from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.failures import EngineFailure
from tokenroom_boxagent.builds.releases import NETWORK_ERRORS, Asset, network_reason, open_url
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import KIB

_BLOCK_BYTES = 256 * KIB
_TRIES_WITHOUT_PROGRESS = 3
_MOST_TRIES = 50
_PAUSE_S = 0.5


def installed(cache: Path, tag: str, variant: Variant) -> Build | None:
    """Return the cached build, if any. Its folder gets its name only once it is complete."""
    program = _folder(cache, tag, variant) / "llama-server"
    return Build(tag, variant, program, tag) if program.is_file() else None


def install(
    cache: Path, tag: str, variant: Variant, assets: list[Asset], stall_s: float, progress: Progress
) -> Build:
    """Install a build. Raise EngineFailure if it does not start here, or else SetupError."""
    program = _folder(cache, tag, variant) / "llama-server"
    install_program(program, "--version", assets, stall_s, progress)
    return Build(tag, variant, program, tag)


def install_program(
    program: Path, test_flag: str, assets: list[Asset], stall_s: float, progress: Progress
) -> None:
    """Unpack the assets as the program's folder, provided that it runs with `test_flag`."""
    folder = program.parent
    with locks.download_lock(folder, progress):
        if not program.is_file():
            unpacking = folder.with_name(f".{folder.name}.unpacking")
            shutil.rmtree(unpacking, ignore_errors=True)
            try:
                for asset in assets:
                    _fetch(asset, unpacking, stall_s, progress)
                    if asset is assets[0]:  # before CUDA's runtime, which is far larger
                        _check_that_it_starts(unpacking / program.name, test_flag)
                shutil.rmtree(folder, ignore_errors=True)
                unpacking.rename(folder)
            except OSError as error:
                raise SetupError(
                    f"cannot write to {folder.parents[1]}: {plain_reason(error)}"
                ) from None
            finally:
                shutil.rmtree(unpacking, ignore_errors=True)


def discard(cache: Path, tag: str) -> None:
    """Delete the builds of a release, except those that a box on this machine is running."""
    for unfinished in cache.glob(f"engines/.*llama-{tag}-bin-*.part"):
        unfinished.unlink(missing_ok=True)
    for found in filter(None, (installed(cache, tag, variant) for variant in Variant)):
        with contextlib.ExitStack() as held:
            if locks.try_lock(found.program, held):
                found.program.unlink()  # first, so that half a folder never counts as installed
                shutil.rmtree(found.program.parent, ignore_errors=True)


def _folder(cache: Path, tag: str, variant: Variant) -> Path:
    # On a Mac, one download serves the GPU and the CPU.
    return cache / "engines" / f"{tag}-{Variant.CPU if variant is Variant.METAL else variant}"


def _check_that_it_starts(program: Path, flag: str) -> None:
    try:
        build.run(program, [flag], {})
    except SetupError as error:
        reason = error.message.replace(f"{program.parent}/", "")
        raise EngineFailure(f"it does not start here ({reason})") from None


def _fetch(asset: Asset, folder: Path, stall_s: float, progress: Progress) -> None:
    digest = re.fullmatch("sha256:([0-9a-f]{64})", (asset.digest or "").lower())
    if digest is None:
        raise SetupError(f"the release list gives no SHA-256 for {asset.name}")
    partial = folder.with_name(f".{asset.name}.{digest[1][:12]}.part")
    _download(asset, partial, stall_s, progress)
    try:
        with partial.open("rb") as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != digest[1]:
                raise SetupError(f"{asset.name} does not have the SHA-256 that the list gives")
        progress(_task(asset), asset.size, asset.size)
        archive.unpack(partial, folder, asset.name)
    finally:
        partial.unlink()


def _download(asset: Asset, partial: Path, stall_s: float, progress: Progress) -> None:
    """Download an asset, and resume if the connection breaks. A later try keeps what arrived."""
    partial.touch()
    fruitless, reason = 0, ""
    for _ in range(_MOST_TRIES):
        if (before := partial.stat().st_size) >= asset.size:
            return
        if fruitless >= _TRIES_WITHOUT_PROGRESS:
            break
        time.sleep(fruitless * _PAUSE_S)
        progress(_task(asset), before, asset.size)
        started_at = time.monotonic()
        reason = _download_rest(asset, partial, stall_s, progress)
        fruitless = 0 if partial.stat().st_size > before else fruitless + 1
        if fruitless and time.monotonic() - started_at >= stall_s:
            break  # a host that never answers is not waited for three times
    raise SetupError(f"the download of {asset.name} failed: {reason}")


def _download_rest(asset: Asset, partial: Path, stall_s: float, progress: Progress) -> str:
    """Make one request for the missing bytes. Return the reason to give if it fell short."""
    held = partial.stat().st_size
    headers = {"Range": f"bytes={held}-"} if held else {}
    with partial.open("ab") as file:
        try:
            with open_url(asset.browser_download_url, headers, stall_s) as response:
                if response.status != HTTPStatus.PARTIAL_CONTENT:
                    held = file.truncate(0)
                while held < asset.size and (block := response.read1(_BLOCK_BYTES)):
                    held += file.write(block)
                    progress(_task(asset), min(held, asset.size - 1), asset.size)
        except NETWORK_ERRORS as error:
            return network_reason(error)
    return "it keeps breaking off"


def _task(asset: Asset) -> str:
    return f"Downloading {asset.name}"
