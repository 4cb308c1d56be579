"""Finds a repository's files in the cache that Hugging Face's own tools fill."""

import contextlib
import os
from pathlib import Path

from tokenroom_boxagent.files import model_files, quant_choice
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import HUGGING_FACE, ModelFolders
from tokenroom_protocol.errors import SetupError


def copies_of(repo: str, name: str, size: int, folders: ModelFolders) -> list[Path]:
    """Return the cached versions of a file that have this size. Their content may still differ."""
    paths = (snapshot / name for snapshot in _snapshots(repo, folders))
    return [path for path in paths if _is_usable(path, folders) and path.stat().st_size == size]


def model_of(repo: str, quant: str | None, folders: ModelFolders) -> ModelFiles | None:
    """Choose a model among the cached files alone, for when the hub cannot be asked."""
    for snapshot in _snapshots(repo, folders):
        paths = [path for path in snapshot.rglob("*") if _is_usable(path, folders)]
        with contextlib.suppress(SetupError):
            names = quant_choice.choose(repo, quant, [str(p.relative_to(snapshot)) for p in paths])
            projector = snapshot / names.pop(0) if model_files.is_projector(names[0]) else None
            parts = [snapshot / name for name in names]
            if parts == model_files.parts_of(parts[0]):
                return ModelFiles(parts, projector)
    return None


def _snapshots(repo: str, folders: ModelFolders) -> list[Path]:
    """List the cached revisions of a repository, the newest first."""
    pattern = f"models--{repo.replace('/', '--')}/snapshots/*"
    try:
        found = [path for cache in folders.of(HUGGING_FACE) for path in cache.glob(pattern)]
        return sorted(found, key=lambda path: -path.lstat().st_mtime)
    except OSError:
        return []


def _is_usable(path: Path, folders: ModelFolders) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and folders.contain(path)  # noqa: PTH113
