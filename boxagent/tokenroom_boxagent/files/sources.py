"""Turns a model's source into files on this machine.

A source is a file, `hf:org/repo[:quant]`, `ollama:NAME`, or the `sha256:DIGEST` of library weights.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenroom_boxagent.files import hub_cache, model_files, ollama_models, verified_source
from tokenroom_boxagent.files.download_folder import DownloadFolder
from tokenroom_boxagent.files.hashing import hash_file
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.files.ollama_models import OllamaSource
from tokenroom_boxagent.files.verified_source import VerifiedSource
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import ForbiddenError, SetupError
from tokenroom_protocol.text import shorten

if TYPE_CHECKING:
    from tokenroom_boxagent.files.huggingface import RemoteFile

STARTER_NAME = "smollm2-135m"
STARTER_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTER_SOURCE = f"hf:{STARTER_REPO}"

_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_HUB_SOURCE = re.compile(rf"hf:({_WORD}/{_WORD})(?::({_WORD}))?")
_VERIFIED_SOURCE = re.compile(rf"{verified_source.PREFIX}([0-9a-f]{{64}})")


@dataclass(frozen=True)
class HubSource:
    repo: str
    quant: str | None

    def folder(self, folders: ModelFolders) -> Path:
        return folders.own / self.repo / (self.quant or "default").lower()

    def download(self, folders: ModelFolders) -> DownloadFolder:
        is_starter = self.repo == STARTER_REPO
        return DownloadFolder(self.folder(folders), self.quant, is_starter=is_starter)


LocalSource = Path | OllamaSource | VerifiedSource


def parse(source: str, folders: ModelFolders) -> HubSource | LocalSource:
    """Parse a source. A relative path starts in the model folder."""
    if source.startswith(ollama_models.PREFIX):
        return OllamaSource(source.removeprefix(ollama_models.PREFIX))
    if found := _VERIFIED_SOURCE.fullmatch(source):
        return VerifiedSource(found[1])
    if not source.startswith("hf:"):
        return Path(os.path.normpath(folders.own / source))
    if found := _HUB_SOURCE.fullmatch(source):
        return HubSource(found[1], found[2])
    raise SetupError(f"{shorten(source)!r} should look like hf:org/repo or hf:org/repo:Q4_K_M.")


def from_command_line(source: str, folders: ModelFolders) -> str:
    """Check a typed source without the network, and make a file's path absolute."""
    if not isinstance(parse(source, folders), Path):
        check_present(source, folders)
        return source
    here = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)
    for path in (here, folders.own / source):
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            return str(path)
    raise SetupError(f"There is no file {here}. A source is a GGUF file or hf:org/repo[:quant].")


def location(source: str, folders: ModelFolders) -> Path:
    """Return a source's first file or download folder, the same however it is spelled."""
    return next(iter(locations(source, folders)), folders.own / source)


def locations(source: str, folders: ModelFolders) -> list[Path]:
    """Return the real paths of a source's files, present or not, or of its download folder."""
    paths: list[Path] = []
    match wanted := parse(source, folders):
        case HubSource():
            paths = [wanted.folder(folders)]
        case VerifiedSource():
            paths = wanted.real_paths(folders)
        case OllamaSource():
            with contextlib.suppress(SetupError):
                paths = wanted.files(folders).paths
        case Path():
            paths = model_files.parts_of(wanted)
            if all(map(folders.contain, paths)):  # no other folder is listed for a sender
                projector = model_files.projector_of(wanted, folders.root_of(wanted))
                paths = ModelFiles(paths, projector).paths
    return [Path(os.path.realpath(path)) for path in paths]


def confine(source: str, folders: ModelFolders) -> None:
    """Refuse a source from the room that leads out of the box's folders, even by a link."""
    if "://" in source and not source.startswith("hf:"):
        raise ForbiddenError("A box fetches no address. Give hf:org/repo, or a file that it has.")
    # A download writes, so it must stay in our own folder.
    allowed = ModelFolders(folders.own) if source.startswith("hf:") else folders
    if not all(map(allowed.contain, locations(source, folders))):
        raise ForbiddenError(
            f"{shorten(source)!r} is outside the box's model folder. Put the file into "
            f"{folders.own}, add its folder to TOKENROOM_MODEL_PATHS, or give hf:org/repo."
        )


def check_present(source: str, folders: ModelFolders) -> None:
    """Raise if a local file is missing, so that no build is downloaded in vain."""
    if not isinstance(wanted := parse(source, folders), HubSource):
        local_files(wanted, folders)


def local_files(
    wanted: LocalSource, folders: ModelFolders, progress: Progress = lambda *_: None
) -> ModelFiles:
    """Return the files of a source that cannot be downloaded, or say which one is missing."""
    match wanted:
        case VerifiedSource():
            return wanted.files(folders, progress)
        case OllamaSource():
            return wanted.files(folders)
        case Path():
            return model_files.files_of(wanted, folders.root_of(wanted))


def obtain(source: str, folders: ModelFolders, progress: Progress) -> ModelFiles:
    """Return a source's files, and download those that this machine lacks."""
    wanted = parse(source, folders)
    if not isinstance(wanted, HubSource):
        return local_files(wanted, folders, progress)
    download = wanted.download(folders)
    if download.whole_model() is None:
        with locks.download_lock(download.path, progress):
            if download.whole_model() is None and (cached := _fetch(wanted, folders, progress)):
                return cached
    if files := download.whole_model():
        return files
    raise SetupError(f"{wanted.repo} lacks a part of its split GGUF. Choose another quant.")


def on_disk(source: str, folders: ModelFolders) -> ModelFiles | None:
    """Return a source's files if all of them are here. This never uses the network."""
    wanted = parse(source, folders)
    if isinstance(wanted, HubSource):
        return wanted.download(folders).whole_model()
    if isinstance(wanted, VerifiedSource) and not wanted.is_untouched(folders):
        return None  # only hashing could tell, which takes long
    try:
        return local_files(wanted, folders)
    except SetupError:
        return None


def look_up(
    wanted: HubSource, folders: ModelFolders, progress: Progress
) -> "list[RemoteFile] | ModelFiles":
    """Ask the hub for a model's files. If that fails, return what its cache holds, or raise."""
    from tokenroom_boxagent.files import huggingface

    try:
        return huggingface.find_model(wanted.repo, wanted.quant, progress)
    except SetupError:
        if cached := hub_cache.model_of(wanted.repo, wanted.quant, folders):
            return cached
        raise


def _fetch(wanted: HubSource, folders: ModelFolders, progress: Progress) -> ModelFiles | None:
    """Fill a download's folder. Without the hub, return the files in its cache instead."""
    from tokenroom_boxagent.files import huggingface

    download = wanted.download(folders)
    progress(f"Downloading {wanted.repo}", 0, 0)
    if wanted.repo == STARTER_REPO:
        from tokenroom_boxagent.files import starter_model

        starter_model.build(STARTER_REPO, download, progress)
        return None
    files = look_up(wanted, folders, progress)
    if isinstance(files, ModelFiles):
        return files
    download.expect([file.path_in(download.path).name for file in files])
    download.drop_dead_links()
    for number, file in enumerate(files):
        target = file.path_in(download.path)
        if not os.path.lexists(target) and (cached := _verified_in_cache(file, folders, progress)):
            if number:  # the last file marks a whole download, so the order must hold
                huggingface.download(files[:number], download.path, progress, download.keep)
            download.link(cached, target)
    huggingface.download(files, download.path, progress, download.keep)
    return None


def _verified_in_cache(
    file: "RemoteFile", folders: ModelFolders, progress: Progress
) -> Path | None:
    paths = hub_cache.copies_of(file.repo, file.name, file.size, folders)
    return next((p.resolve() for p in paths if hash_file(p, progress).sha256 == file.etag), None)
