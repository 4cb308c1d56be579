"""Deletes the model files that tokenroom downloaded, and nothing else. Every function blocks."""

import contextlib
import os
from collections import Counter
from pathlib import Path

from tokenroom_boxagent.files import model_files, sources, verified_source
from tokenroom_boxagent.files.download_folder import RECORD_FILE, DownloadFolder
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.files.verified_source import COPIES_FOLDER, VerifiedSource
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.commands import StoredModel
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.text import shorten

_STOPPED_DOWNLOAD_S = 15  # a stopped download keeps its lock until its request ends


def exists(source: str, folders: ModelFolders) -> bool:
    """Whether anything of a source is on disk, whoever put it there."""
    try:
        wanted = sources.parse(source, folders)
    except SetupError:
        return False
    if isinstance(wanted, HubSource):
        return bool(wanted.download(folders).contents())
    if not isinstance(wanted, Path):
        paths = sources.locations(source, folders)
        return any(map(os.path.lexists, paths)) or is_removable(source, folders)
    return wanted.suffix.lower() in (".gguf", ".bin") and os.path.lexists(wanted)


def is_removable(source: str, folders: ModelFolders) -> bool:
    """Whether `remove` would find something to delete."""
    try:
        download = _download_of(source, folders)
        return download is not None and bool(download.own_files())
    except (SetupError, OSError):
        return False


def shares_files(source: str, others: list[str], folders: ModelFolders) -> bool:
    ours = sources.location(source, folders)
    download = _download_of(source, folders)
    places = {ours, download.path.resolve()} if download else {ours}
    theirs = [path for other in others for path in sources.locations(other, folders)]
    return any(path in places or path.parent in places for path in theirs)


def remove(source: str, loaded: list[str], folders: ModelFolders, progress: Progress) -> str:
    """Delete a download's files, and return what to tell the operator.

    `loaded` are the sources that the box remembers loading. Only those can be downloads of an
    earlier release, which kept no record beside them.
    """
    download = _download_of(source, folders)
    if download is None:
        raise BadRequestError(_not_a_download(_path_of(source, folders), loaded, folders))
    if not download.has_record and not _was_loaded(source, loaded, folders):
        raise BadRequestError(f"Nothing was deleted. {_left_in(download)}")
    with contextlib.ExitStack() as held:
        paths = lock_for_deleting(download, held, progress, _STOPPED_DOWNLOAD_S)
        freed, linked = sizes(paths)
        download.delete(paths)
        message = f"Removed {source}, which frees {freed / 1e6:.0f} MB."
        if linked:
            message += f" Hard links elsewhere still hold {linked / 1e6:.0f} MB."
        return f"{message} {_left_in(download)}" if download.contents() else message


def lock_for_deleting(
    download: DownloadFolder, held: contextlib.ExitStack, progress: Progress, timeout_s: int
) -> list[Path]:
    """Return a download's own files, locked until `held` closes. Raise if any is in use."""
    held.enter_context(locks.download_lock(download.path, progress, timeout_s))
    paths = download.own_files()
    if not paths:
        raise BadRequestError(f"Nothing was deleted. {_left_in(download)}")
    # Every running card holds a shared lock on its files, whichever box it belongs to.
    # A link of ours leads to another program's file, which is not ours to lock.
    for path in {path.stat().st_ino: path for path in paths if not path.is_symlink()}.values():
        if not locks.try_lock(path, held):
            raise BadRequestError(f"A card on that machine is using {path.name}. Unload it.")
    return paths


def recorded_downloads(folders: ModelFolders) -> dict[str, DownloadFolder]:
    """Return every download and copy that has a record, by the source that removes it."""
    copies = folders.own.glob(f"{COPIES_FOLDER}/*/{RECORD_FILE}")
    names = [str(VerifiedSource(record.parent.name)) for record in copies]
    for record in folders.own.glob(f"*/*/*/{RECORD_FILE}"):
        org, repo, quant = record.parts[-4:-1]
        names.append(f"hf:{org}/{repo}:{quant}".removesuffix(":default"))
    downloads = {}
    for source in sorted(names):
        with contextlib.suppress(SetupError, OSError):  # a renamed folder, or another user's
            if (download := _download_of(source, folders)) and _is_ours(download, folders):
                downloads[source] = download
    return downloads


def unused_copies(in_use: list[str], folders: ModelFolders) -> list[StoredModel]:
    """List what was fetched for the library, whole or in part, and is not in use."""
    verified = verified_source.recorded(folders)
    fetched = {path.parent for source in verified for path in source.real_paths(folders)}
    copies = []
    for source, download in recorded_downloads(folders).items():
        with contextlib.suppress(SetupError, OSError):
            is_copy = not source.startswith("hf:") or download.path.resolve() in fetched
            is_listed = (is_copy and download.own_files()) or download.unfinished_files()
            if is_listed and not shares_files(source, in_use, folders):
                name = min(download.expected, key=model_files.is_projector, default=source)
                name = Path(model_files.SPLIT.sub("", name)).stem
                lacks = any(not (download.path / file).exists() for file in download.expected)
                copies.append(StoredModel(model=name, source=source, partial=lacks))
    return copies


def _is_ours(download: DownloadFolder, folders: ModelFolders) -> bool:
    return ModelFolders(folders.own).contain(download.path / RECORD_FILE) and download.has_record


def _path_of(source: str, folders: ModelFolders) -> Path:
    wanted = sources.parse(source, folders)
    return wanted if isinstance(wanted, Path) else sources.location(source, folders)


def _download_of(source: str, folders: ModelFolders) -> DownloadFolder | None:
    """Return a source's download. A path has one only if a download's record lists it."""
    wanted = sources.parse(source, folders)
    if isinstance(wanted, HubSource):
        return wanted.download(folders)
    if isinstance(wanted, VerifiedSource):
        copy = DownloadFolder(wanted.copy_folder(folders), None)
        if _is_ours(copy, folders):
            return copy
    path = _path_of(source, folders)
    download = DownloadFolder(path.parent, None)
    return download if _is_ours(download, folders) and path in download.own_files() else None


def _was_loaded(source: str, loaded: list[str], folders: ModelFolders) -> bool:
    downloads = (known for known in loaded if known.startswith("hf:"))
    return sources.location(source, folders) in {sources.location(s, folders) for s in downloads}


def _not_a_download(path: Path, loaded: list[str], folders: ModelFolders) -> str:
    message = (
        f"tokenroom deletes only what it downloaded, so it left {path} alone. "
        "Delete that file yourself if you no longer want it."
    )
    models = folders.own
    if path.is_relative_to(models) and len(steps := path.relative_to(models).parts) == 4:
        source = f"hf:{steps[0]}/{steps[1]}:{steps[2]}".removesuffix(":default")
        is_old = not (path.parent / RECORD_FILE).exists() and is_removable(source, folders)
        if is_old and _was_loaded(source, loaded, folders):
            message += f" If an earlier release downloaded it, remove {source}."
    return message


def _left_in(download: DownloadFolder) -> str:
    names = shorten(", ".join(path.name for path in download.contents()), 600)
    return (
        f"These stay in {download.path}, because tokenroom has no record of making them "
        f"as they are: {names}."
    )


def sizes(paths: list[Path]) -> tuple[int, int]:
    """Return the bytes that deleting these files frees, and those that other hard links keep."""
    stats = [path.lstat() for path in paths]
    links = Counter(stat.st_ino for stat in stats)
    distinct = {stat.st_ino: stat for stat in stats}.values()
    linked = sum(stat.st_size for stat in distinct if stat.st_nlink > links[stat.st_ino])
    return sum(stat.st_size for stat in distinct) - linked, linked
