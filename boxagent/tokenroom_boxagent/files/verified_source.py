"""Resolves `sha256:DIGEST`, the source of library weights that this box has verified.

Each has a folder in the box's state, with a record of where its files are and a link to each. The
links bear the library's names, because llama-server finds the parts of a split model by name.
"""

import contextlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.files.hashing import HashedFile, Stamp, hash_file
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.system.threads import Progress
from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError

PREFIX = "sha256:"
COPIES_FOLDER = "_copies"  # no organisation on Hugging Face can have this name

_FOLDER, _RECORD_FILE, _VERSION = "weights", ".record.toml", 1
_FIX = "Load the model again, by its name in the library or by another source."


@dataclass(frozen=True)
class Record:
    files: dict[str, HashedFile]
    """By the library's names: the parts in order, then any projector."""
    has_projector: bool


@dataclass(frozen=True)
class VerifiedSource:
    """Its methods block."""

    digest: str

    def __str__(self) -> str:
        return PREFIX + self.digest

    def copy_folder(self, folders: ModelFolders) -> Path:
        """Return where fetched files go, unless they belong into a download's folder."""
        return folders.own / COPIES_FOLDER / self.digest

    def files(self, folders: ModelFolders, progress: Progress) -> ModelFiles:
        """Return the files. One that was touched since it was verified is hashed again."""
        if (record := self.read(folders)) is None:
            raise SetupError(f"This box has no record of the weights {self}. {_FIX}")
        files = {name: _checked(file, progress) for name, file in record.files.items()}
        self.save(folders, Record(files, record.has_projector))
        links = [self._folder(folders) / name for name in files]
        return ModelFiles(links[:-1], links[-1]) if record.has_projector else ModelFiles(links)

    def is_untouched(self, folders: ModelFolders) -> bool:
        record = self.read(folders)
        return record is not None and all(file.is_unchanged for file in record.files.values())

    def real_paths(self, folders: ModelFolders) -> list[Path]:
        record = self.read(folders)
        return [file.path for file in record.files.values()] if record else []

    def read(self, folders: ModelFolders) -> Record | None:
        try:
            saved = storage.read_toml(self._folder(folders) / _RECORD_FILE, _VERSION)
            files = {
                entry["name"]: HashedFile(
                    Path(entry["path"]), Stamp(*entry["stamp"]), entry["sha256"]
                )
                for entry in saved["file"]
            }
            return Record(files, saved["has_projector"]) if files else None
        except (SetupError, LookupError, TypeError):  # the next load from the library rewrites it
            return None

    def save(self, folders: ModelFolders, record: Record) -> None:
        """Make the links and the record, unless they are right already."""
        folder = self._folder(folders)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        for name, file in record.files.items():
            link = folder / name
            if not link.is_symlink() or link.readlink() != file.path:
                new = folder / f".{secrets.token_hex(8)}"
                new.symlink_to(file.path)
                new.replace(link)
        if self.read(folders) != record:
            entries = [
                {"name": name, "path": str(f.path), "stamp": list(f.stamp), "sha256": f.sha256}
                for name, f in record.files.items()
            ]
            content = {"has_projector": record.has_projector, "file": entries}
            storage.write_toml(folder / _RECORD_FILE, _VERSION, content)

    def mark_used(self, folders: ModelFolders) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._folder(folders) / _RECORD_FILE)

    def used_at(self, folders: ModelFolders) -> float:
        stamp = Stamp.of(self._folder(folders) / _RECORD_FILE)
        return stamp.modified_ns / 1e9 if stamp else 0

    def _folder(self, folders: ModelFolders) -> Path:
        if folders.state is None:
            raise SetupError(f"Only a box knows the weights {self}.")
        return folders.state / _FOLDER / self.digest


def recorded(folders: ModelFolders) -> list[VerifiedSource]:
    paths = folders.state.glob(f"{_FOLDER}/*/{_RECORD_FILE}") if folders.state else ()
    return [VerifiedSource(path.parent.name) for path in paths]


def _checked(file: HashedFile, progress: Progress) -> HashedFile:
    if file.is_unchanged:
        return file
    if not os.path.isfile(file.path):  # noqa: PTH113 (never raises)
        raise SetupError(f"There is no file {file.path}. {_FIX}")
    if (now := hash_file(file.path, progress)).sha256 != file.sha256:
        raise SetupError(f"{file.path} has changed since it was verified. {_FIX}")
    return now
