"""Finds the files of the models that Ollama has pulled, by reading its manifests."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import OLLAMA, ModelFolders
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.text import shorten

PREFIX = "ollama:"

_DEFAULTS = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile("sha256[:-]([0-9a-f]{64})")


@dataclass(frozen=True)
class OllamaSource:
    name: str
    """As `ollama list` prints it, such as `qwen3:8b`."""

    def files(self, folders: ModelFolders) -> ModelFiles:
        wanted = self.name if ":" in self.name.rpartition("/")[2] else f"{self.name}:latest"
        # The name is compared, and never becomes a path.
        for folder in folders.of(OLLAMA):
            for name, manifest in _manifests(folder):
                if name.lower() == wanted.lower() and (files := _files_of(manifest, folder)):
                    return files
        raise SetupError(
            f"This box finds no GGUF model {shorten(wanted)!r} in Ollama's folders. "
            "`tokenroom status --found` lists what it finds; OLLAMA_MODELS names another folder."
        )


def models_in(folder: Path) -> Iterator[tuple[str, ModelFiles]]:
    """Yield the source and the files of each model that is whole."""
    for name, manifest in _manifests(folder):
        if files := _files_of(manifest, folder):
            yield PREFIX + name, files


def _manifests(folder: Path) -> Iterator[tuple[str, Path]]:
    try:
        paths = sorted((folder / "manifests").glob("*/*/*/*"))
    except OSError:  # the service's folder may be closed to us
        return
    for path in paths:
        host, namespace, model, tag = path.parts[-4:]
        steps = [host, namespace, model]
        if host == _DEFAULTS[0]:
            steps = steps[2:] if namespace == _DEFAULTS[1] else steps[1:]
        yield f"{'/'.join(steps)}:{tag}", path


def _files_of(manifest: Path, folder: Path) -> ModelFiles | None:
    """Return a manifest's files, or None if it is damaged, unfinished or has no GGUF."""
    blobs: dict[str, list[Path]] = {"model": [], "projector": []}
    try:
        if not manifest.is_file() or manifest.stat().st_size > MIB:
            return None
        for layer in json.loads(manifest.read_bytes())["layers"]:
            if (kind := layer["mediaType"].removeprefix(_LAYER)) in blobs:
                if not (digest := _DIGEST.fullmatch(layer["digest"])):
                    return None
                blobs[kind].append(folder / "blobs" / f"sha256-{digest[1]}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    files = ModelFiles(blobs["model"], next(iter(blobs["projector"]), None))
    return files if len(files.parts) == 1 and all(map(os.path.isfile, files.paths)) else None
