"""Deletes the model files that tokenroom downloaded, and nothing else. Every function blocks."""

import contextlib
import os
from collections import Counter
from pathlib import Path

from tokenroom_boxagent.files import sources
from tokenroom_boxagent.files.download_folder import RECORD_FILE, DownloadFolder
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.text import shorten

_STOPPED_DOWNLOAD_S = 15  # a stopped download keeps its lock until its request ends


def exists(source: str, models: Path) -> bool:
    """Whether anything of a source is on disk, whoever put it there."""
    try:
        wanted = sources.parse(source, models)
    except SetupError:
        return False
    if isinstance(wanted, HubSource):
        return bool(wanted.download(models).contents())
    return wanted.suffix.lower() in (".gguf", ".bin") and os.path.lexists(wanted)


def is_removable(source: str, models: Path) -> bool:
    """Whether `remove` would find something to delete."""
    try:
        download = _download_of(source, models)
        return download is not None and bool(download.own_files())
    except (SetupError, OSError):
        return False


def shares_files(source: str, others: list[str], models: Path) -> bool:
    ours = sources.location(source, models)
    download = _download_of(source, models)
    places = {ours, download.path.resolve()} if download else {ours}
    theirs = [sources.location(other, models) for other in others]
    return any(path in places or path.parent in places for path in theirs)


def remove(source: str, loaded: list[str], models: Path, progress: Progress) -> str:
    """Delete a download's files, and return what to tell the operator.

    `loaded` are the sources that the box remembers loading. Only those can be downloads of an
    earlier release, which kept no record beside them.
    """
    download = _download_of(source, models)
    if download is None:
        raise BadRequestError(_not_a_download(models / source, loaded, models))
    if not download.has_record and not _was_loaded(source, loaded, models):
        raise BadRequestError(f"Nothing was deleted. {_left_in(download)}")
    with (
        locks.download_lock(download.path, progress, _STOPPED_DOWNLOAD_S),
        contextlib.ExitStack() as held,
    ):
        paths = download.own_files()
        if not paths:
            raise BadRequestError(f"Nothing was deleted. {_left_in(download)}")
        # Every running card holds a shared lock on its files, whichever box it belongs to.
        for path in {path.stat().st_ino: path for path in paths}.values():
            if not locks.try_lock(path, held):
                raise BadRequestError(f"A card on that machine is using {path.name}. Unload it.")
        freed, linked = _sizes(paths)
        download.delete(paths)
        message = f"Removed {source}, which frees {freed / 1e6:.0f} MB."
        if linked:
            message += f" Hard links elsewhere still hold {linked / 1e6:.0f} MB."
        return f"{message} {_left_in(download)}" if download.contents() else message


def _download_of(source: str, models: Path) -> DownloadFolder | None:
    """Return a source's download. A path has one only if a download's record lists it."""
    wanted = sources.parse(source, models)
    if isinstance(wanted, HubSource):
        return wanted.download(models)
    download = DownloadFolder(wanted.parent, None)
    return download if download.has_record and wanted in download.own_files() else None


def _was_loaded(source: str, loaded: list[str], models: Path) -> bool:
    downloads = (known for known in loaded if known.startswith("hf:"))
    return sources.location(source, models) in {sources.location(s, models) for s in downloads}


def _not_a_download(path: Path, loaded: list[str], models: Path) -> str:
    message = (
        f"tokenroom deletes only what it downloaded, so it left {path} alone. "
        "Delete that file yourself if you no longer want it."
    )
    if path.is_relative_to(models) and len(steps := path.relative_to(models).parts) == 4:
        source = f"hf:{steps[0]}/{steps[1]}:{steps[2]}".removesuffix(":default")
        is_old = not (path.parent / RECORD_FILE).exists() and is_removable(source, models)
        if is_old and _was_loaded(source, loaded, models):
            message += f" If an earlier release downloaded it, remove {source}."
    return message


def _left_in(download: DownloadFolder) -> str:
    names = shorten(", ".join(path.name for path in download.contents()), 600)
    return (
        f"These stay in {download.path}, because tokenroom has no record of making them "
        f"as they are: {names}."
    )


def _sizes(paths: list[Path]) -> tuple[int, int]:
    """Return the bytes that deleting these files frees, and those that other hard links keep."""
    stats = [path.lstat() for path in paths]
    links = Counter(stat.st_ino for stat in stats)
    distinct = {stat.st_ino: stat for stat in stats}.values()
    linked = sum(stat.st_size for stat in distinct if stat.st_nlink > links[stat.st_ino])
    return sum(stat.st_size for stat in distinct) - linked, linked
