"""Turns a model's source, a file or `hf:org/repo[:quant]`, into files on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.files import model_files
from tokenroom_boxagent.files.download_folder import DownloadFolder
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.system import locks
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import ForbiddenError, SetupError
from tokenroom_protocol.text import shorten

STARTER_NAME = "smollm2-135m"
STARTER_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTER_SOURCE = f"hf:{STARTER_REPO}"

_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
_HUB_SOURCE = re.compile(rf"hf:({_WORD}/{_WORD})(?::({_WORD}))?")


@dataclass(frozen=True)
class HubSource:
    repo: str
    quant: str | None

    def folder(self, models: Path) -> Path:
        return models / self.repo / (self.quant or "default").lower()

    def download(self, models: Path) -> DownloadFolder:
        return DownloadFolder(self.folder(models), self.quant, is_starter=self.repo == STARTER_REPO)


def parse(source: str, models: Path) -> HubSource | Path:
    """Parse a source. A relative path starts in the model folder."""
    if not source.startswith("hf:"):
        return Path(os.path.normpath(models / source))
    if found := _HUB_SOURCE.fullmatch(source):
        return HubSource(found[1], found[2])
    raise SetupError(f"{shorten(source)!r} should look like hf:org/repo or hf:org/repo:Q4_K_M.")


def from_command_line(source: str, models: Path) -> str:
    """Check a typed source without the network, and make a file's path absolute."""
    if isinstance(parse(source, models), HubSource):
        return source
    here = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (never raises)
    for path in (here, models / source):
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            return str(path)
    raise SetupError(f"There is no file {here}. A source is a GGUF file or hf:org/repo[:quant].")


def location(source: str, models: Path) -> Path:
    """Return a source's first file or download folder, the same however it is spelled."""
    wanted = parse(source, models)
    if isinstance(wanted, HubSource):
        return Path(os.path.realpath(wanted.folder(models)))
    return Path(os.path.realpath(model_files.parts_of(wanted)[0]))


def confine(source: str, models: Path) -> None:
    """Refuse a source from the room that leads out of the model folder, even by a link."""
    wanted, inside = parse(source, models), os.path.realpath(models)

    def check(path: Path | None) -> None:
        if path is not None and not Path(os.path.realpath(path)).parent.is_relative_to(inside):
            raise ForbiddenError(
                f"{shorten(source)!r} is outside the box's model folder. "
                f"Put the file into {models}, or give hf:org/repo."
            )

    if isinstance(wanted, HubSource):
        check(wanted.folder(models))
        return
    if "://" in source:
        raise ForbiddenError("A box fetches no address. Give hf:org/repo, or a file that it has.")
    for part in model_files.parts_of(wanted):
        check(part)
    check(model_files.projector_of(wanted, models))


def check_present(source: str, models: Path) -> None:
    """Raise if a local file is missing, so that no build is downloaded in vain."""
    if isinstance(path := parse(source, models), Path):
        model_files.files_of(path, models)


def obtain(source: str, models: Path, progress: Progress) -> ModelFiles:
    """Return a source's files, and download those that the model folder lacks."""
    wanted = parse(source, models)
    if isinstance(wanted, Path):
        return model_files.files_of(wanted, models)
    download = wanted.download(models)
    if download.whole_model() is None:
        with locks.download_lock(download.path, progress):
            if download.whole_model() is None:
                _fetch(wanted, download, progress)
    if files := download.whole_model():
        return files
    raise SetupError(f"{wanted.repo} lacks a part of its split GGUF. Choose another quant.")


def on_disk(source: str, models: Path) -> ModelFiles | None:
    """Return a source's files if all of them are here. This never uses the network."""
    wanted = parse(source, models)
    if isinstance(wanted, HubSource):
        return wanted.download(models).whole_model()
    try:
        return model_files.files_of(wanted, models)
    except SetupError:
        return None


def _fetch(wanted: HubSource, download: DownloadFolder, progress: Progress) -> None:
    from tokenroom_boxagent.files import huggingface

    progress(f"Downloading {wanted.repo}", 0, 0)
    if wanted.repo == STARTER_REPO:
        from tokenroom_boxagent.files import starter_model

        starter_model.build(STARTER_REPO, download, progress)
    else:
        files = huggingface.find_model(wanted.repo, wanted.quant, progress)
        download.expect([file.path_in(download.path).name for file in files])
        huggingface.download(files, download.path, progress, download.keep)
