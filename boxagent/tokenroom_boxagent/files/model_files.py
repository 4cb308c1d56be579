"""Finds the files that make up one model: its parts and its vision projector."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tokenroom_protocol.errors import SetupError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class ModelFiles:
    parts: list[Path]
    projector: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.parts, self.projector] if self.projector else self.parts


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in PurePosixPath(name).name.lower()


def group_parts(names: list[str]) -> dict[str, list[str]]:
    """Group GGUF file names by model, with the parts of each in order."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        hidden = PurePosixPath(name).name.startswith(".")
        if name.endswith(".gguf") and not is_projector(name) and not hidden:
            models.setdefault(SPLIT.sub("", name), []).append(name)
    return models


def parts_of(path: Path) -> list[Path]:
    """Return all the parts of a split model, given any one of them."""
    split = SPLIT.search(path.name)
    if split is None or int(split[2]) == 0:
        return [path]
    numbers = range(1, int(split[2]) + 1)
    return [path.with_name(SPLIT.sub(f"-{n:05}-of-{split[2]}", path.name)) for n in numbers]


def projector_of(path: Path, shared_folder: Path) -> Path | None:
    """Find the projector named after a model, or the only one in the model's own folder."""
    names = [sibling.name for sibling in path.parent.glob("*.gguf")]
    projectors = sorted(filter(is_projector, names))
    own = SPLIT.sub("", path.name)
    named = [p for p in projectors if p in (f"mmproj-{own}", f"{own[:-5]}.mmproj.gguf")]
    alone = len(group_parts(names)) == len(projectors) == 1 and path.parent != shared_folder
    return path.with_name((named or projectors)[0]) if named or alone else None


def files_of(path: Path, shared_folder: Path) -> ModelFiles:
    parts = parts_of(path)
    if missing := [part for part in parts if not part.is_file()]:
        raise SetupError(f"There is no file {missing[0]}.")
    return ModelFiles(parts, projector_of(path, shared_folder))
