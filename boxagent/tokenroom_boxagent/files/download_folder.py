"""Keeps a record, in each download's folder, of which files there tokenroom made."""

import contextlib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.files import model_files, quant_choice
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB

RECORD_FILE, _VERSION = ".tokenroom-download.toml", 1
SPARE_BYTES = 64 * MIB
"""What a download must leave free on its disk."""

# The starter is built from these files, which are kept in a subfolder until it is whole.
STARTER_FOLDER, STARTER_PARTIAL = "published", ".starter.part"
STARTER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")

_PARTIAL = re.compile(r"\..+\.[0-9a-f]{12}\.part")
_IF_LOST = "Delete it, and tokenroom will recognise its download by the files' names."

_Record = dict[str, list[int]]
"""The model's files by name, each with the size and time that we gave it, if we made it."""


@dataclass(frozen=True)
class DownloadFolder:
    """The folder of one download. Its methods block, and those that write need `download_lock`."""

    path: Path
    quant: str | None
    is_starter: bool = False

    @property
    def has_record(self) -> bool:
        return (self.path / RECORD_FILE).exists()

    def whole_model(self) -> ModelFiles | None:
        """Return the downloaded model if all of it is there, whatever else is beside it."""
        present = [path.name for path in self.path.glob("*.gguf") if path.is_file()]
        try:
            record = self._read()
        except SetupError:  # a damaged record must not keep a model from serving
            record = None
        known = list((self._infer() or present) if record is None else record)
        names = [name for name in known if name in present]
        for parts in model_files.group_parts(names).values():
            paths = model_files.parts_of(self.path / parts[0])
            if len(parts) == len(paths):
                projectors = [self.path / name for name in names if model_files.is_projector(name)]
                beside = model_files.projector_of(paths[0], self.path.parent)
                return ModelFiles(paths, beside or next(iter(projectors), None))
        for_whisper = [self.path / name for name in record or () if name.endswith(".bin")]
        return next((ModelFiles([path]) for path in for_whisper if path.is_file()), None)

    @property
    def expected(self) -> list[str]:
        return list(self._record())

    def expect(self, names: list[str]) -> None:
        """Record the files that the model consists of, before any of them is downloaded."""
        self._write({name: [] for name in names} | self._record())

    def keep(self, partial: Path, target: Path) -> None:
        """Give a finished file its name. It is recorded first, in case of a crash."""
        self._write(self._record() | {target.name: _stamp(partial)})
        partial.replace(target)

    def link(self, cached: Path, target: Path) -> None:
        """Link to a file that Hugging Face's cache holds, in place of downloading it."""
        partial = target.with_name(f".{target.name}.{0:012}.part")
        partial.unlink(missing_ok=True)
        partial.symlink_to(cached)
        self.keep(partial, target)

    def drop_dead_links(self) -> None:
        """Delete our links to files that have left the cache, so that those are downloaded."""
        for path in self.own_files():
            if not path.exists():
                path.unlink()

    def own_files(self) -> list[Path]:
        """List the files that tokenroom made and nobody has changed, finished or not."""
        record = self._record()
        links = [] if self.path.is_symlink() else filter(Path.is_symlink, self.contents())
        whole = [p for p in (*_files_in(self.path), *links) if record.get(p.name) == _stamp(p)]
        return whole + self.unfinished_files()

    def unfinished_files(self) -> list[Path]:
        paths = [path for path in _files_in(self.path) if _PARTIAL.fullmatch(path.name)]
        if self.is_starter:
            paths += [path for path in _files_in(self.path) if path.name == STARTER_PARTIAL]
            paths += [
                path
                for path in _files_in(self.path / STARTER_FOLDER)
                if path.name in STARTER_FILES or _PARTIAL.fullmatch(path.name)
            ]
        return paths

    def contents(self) -> list[Path]:
        """List everything in the folder but the record."""
        return sorted(path for path in self.path.glob("*") if path.name != RECORD_FILE)

    def delete(self, paths: list[Path]) -> None:
        """Delete some of `own_files`, and the folder too if that leaves it empty."""
        # Without a record, the files that stay would later pass for an earlier release's download.
        with contextlib.suppress(SetupError):  # deleting must work on a full disk
            self._write(self._record())
        for path in paths:
            path.unlink()
        if self.is_starter:
            with contextlib.suppress(OSError):
                (self.path / STARTER_FOLDER).rmdir()
        if not self.contents():
            (self.path / RECORD_FILE).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.path.rmdir()
        elif not self.has_record:
            self._write({})

    def _record(self) -> _Record:
        record = self._read()
        return self._infer() if record is None else record

    def _read(self) -> _Record | None:
        path = self.path / RECORD_FILE
        if not path.exists():
            return None
        files = storage.read_toml(path, _VERSION, if_lost=_IF_LOST).get("files")
        if not isinstance(files, dict):
            raise storage.DamagedFileError(f"{path} is damaged. {_IF_LOST}")
        return files

    def _write(self, record: _Record) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # Readable like the model itself, because several users may share the model folder.
        storage.write_toml(self.path / RECORD_FILE, _VERSION, {"files": record}, mode=0o644)

    def _infer(self) -> _Record:
        """Guess the record for a download by an earlier release, which kept none.

        It fetched at most one projector and then one model of the folder's quant, before anyone
        else put a model there. Where that does not single out one model, we claim none.
        """
        arrived = {path.name: path.lstat().st_ctime_ns for path in _files_in(self.path)}
        models = list(model_files.group_parts(list(arrived)).values())
        quants = [self.quant] if self.quant else quant_choice.DEFAULT_QUANTS
        likely = [m for m in models if any(quant_choice.has_quant(m[0], quant) for quant in quants)]
        if not likely and len(models) == 1:  # the quant was in the name of a folder on the hub
            likely = models
        if len(likely) > 1:
            return {}
        names = likely[0] if likely else []
        if any(arrived[model[0]] < arrived[name] for model in models for name in names[:1]):
            return {}
        unfinished = [name for name in arrived if _PARTIAL.fullmatch(name)]
        last = max((arrived[name] for name in names + unfinished), default=0)
        projectors = [n for n in arrived if model_files.is_projector(n) and arrived[n] <= last]
        names += projectors if len(projectors) == 1 else []
        return {name: _stamp(self.path / name) for name in names}


def partial_name(name: str, version: str) -> str:
    """Name an unfinished file by its content, so that one that has changed is not continued."""
    return f".{name}.{hashlib.sha256(version.encode()).hexdigest()[:12]}.part"


def _files_in(folder: Path) -> list[Path]:
    """List the regular files in a folder, without following any link."""
    if folder.is_symlink():
        return []
    return sorted(path for path in folder.glob("*") if path.is_file() and not path.is_symlink())


def _stamp(path: Path) -> list[int]:
    """Return a file's size and time. Whole seconds survive a move to another disk."""
    stat = path.lstat()
    return [stat.st_size, int(stat.st_mtime)]
