"""Searches a box's folders for model files. Every function blocks."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from tokenroom_boxagent.files import model_files, ollama_models, whisper_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import OLLAMA, ModelFolders, OtherFolder
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.weights import FoundModel

_SUFFIXES = (".gguf", ".bin")
_SOURCE_CHARS = 2048


def weight_files(folders: ModelFolders, limits: Limits) -> list[Path]:
    """List the real path of every file that may hold weights."""
    paths = list(_walk(folders.own, limits))
    for folder in folders.others:
        if folder.owner == OLLAMA:
            paths += (p for _, files in ollama_models.models_in(folder.path) for p in files.paths)
        else:
            paths += _walk(folder.path, limits)
    real = dict.fromkeys(Path(os.path.realpath(path)) for path in paths)
    return [path for path in real if _is_usable(path, folders)]


def other_programs_models(folders: ModelFolders, limits: Limits) -> list[FoundModel]:
    """List the whole models in the folders of other programs."""
    found: dict[str, FoundModel] = {}
    seen: set[str] = set()
    for folder in folders.others:
        for source, files in _models_in(folder, folders, limits):
            # One file can be in several revisions of a repository, or in overlapping folders.
            key = source if folder.owner == OLLAMA else os.path.realpath(files.parts[0])
            is_sendable = _is_text(source) and len(source) <= _SOURCE_CHARS
            if key in seen or not is_sendable:
                continue
            if all(_is_usable(path, folders) for path in files.paths):
                seen.add(key)
                size = sum(map(_size, files.paths))
                found[source] = FoundModel(source=source, owner=folder.owner, size=size)
            if len(found) >= limits.found_models:
                return list(found.values())
    return list(found.values())


def _models_in(
    folder: OtherFolder, folders: ModelFolders, limits: Limits
) -> Iterator[tuple[str, ModelFiles]]:
    if folder.owner == OLLAMA:
        yield from ollama_models.models_in(folder.path)
        return
    for path in _walk(folder.path, limits):
        try:
            if not _is_usable(path, folders):
                continue
            if path.suffix == ".bin":
                is_model = whisper_header.shape_of(path) is not None
            else:
                is_first = model_files.parts_of(path)[0] == path
                is_model = is_first and not model_files.is_projector(path.name)
            if is_model:
                yield str(path), model_files.files_of(path, folders.root_of(path))
        except (SetupError, OSError):  # a part is missing, or it has just been deleted
            continue


def _walk(root: Path, limits: Limits) -> Iterator[Path]:
    """Yield the files that are named like models. Hidden ones and linked folders are left out."""

    def entries() -> Iterator[tuple[str, str]]:
        for folder, subfolders, names in os.walk(root):
            skipped = (".", "datasets--", "spaces--")  # Hugging Face's cache has those too
            subfolders[:] = sorted(name for name in subfolders if not name.startswith(skipped))
            yield from ((folder, name) for name in ["", *sorted(names)])

    for folder, name in itertools.islice(entries(), limits.search_entries):
        if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
            yield Path(folder, name)


def _is_usable(path: Path, folders: ModelFolders) -> bool:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (never raises)
    return is_readable and _is_text(str(path)) and folders.contain(path)


def _is_text(name: str) -> bool:
    """Whether a file's name is valid UTF-8, without which it fits no message and no record."""
    return name.encode(errors="replace").decode() == name


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
