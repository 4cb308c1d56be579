"""Names the folders in which a box may read models: its own, and those of other programs."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import platformdirs

OLLAMA, LM_STUDIO, HUGGING_FACE, LLAMA_CPP = "Ollama", "LM Studio", "Hugging Face", "llama.cpp"

# Where the service keeps its models, after Ollama's own installer and after Linux packages.
OLLAMA_SERVICE_FOLDERS = (
    Path("/usr/share/ollama/.ollama/models"),
    Path("/var/lib/ollama"),
    Path("/var/lib/ollama/models"),
    Path("/var/lib/ollama/.ollama/models"),
)


@dataclass(frozen=True)
class OtherFolder:
    """A folder of models that tokenroom reads but never writes to."""

    owner: str
    path: Path

    @property
    def models_path(self) -> Path:
        return self.path / "blobs" if self.owner == OLLAMA else self.path


@dataclass(frozen=True)
class ModelFolders:
    own: Path
    """The model folder. Downloads and copies go there."""
    others: tuple[OtherFolder, ...] = ()
    state: Path | None = None
    """The box's state folder, which records where its `sha256:` sources are."""

    def of(self, owner: str) -> list[Path]:
        return [folder.path for folder in self.others if folder.owner == owner]

    def contain(self, path: Path) -> bool:
        """Whether a path lies in one of the folders, once all links are followed. It blocks."""
        parent = Path(os.path.realpath(path)).parent
        return any(parent.is_relative_to(os.path.realpath(root)) for root in self._roots)

    def root_of(self, path: Path) -> Path:
        """Return a file's folder if that is one of these, and else the model folder."""
        return path.parent if path.parent in self._roots else self.own

    @property
    def _roots(self) -> list[Path]:
        return [self.own, *(folder.models_path for folder in self.others)]


def usual_folders(variables: Mapping[str, str]) -> list[OtherFolder]:
    """Return where other programs keep their models, going by their variables and defaults."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (never raises)

    def setting(name: str) -> Path | None:
        value = variables.get(name)
        return Path(os.path.abspath(os.path.expanduser(value))) if value else None  # noqa: PTH100, PTH111

    ollama = [home / ".ollama" / "models", *OLLAMA_SERVICE_FOLDERS]
    if chosen := setting("OLLAMA_MODELS"):
        ollama.insert(0, chosen)
    hub_home = setting("HF_HOME") or (setting("XDG_CACHE_HOME") or home / ".cache") / "huggingface"
    llama_cpp = setting("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp")
    return [
        *(OtherFolder(OLLAMA, path) for path in ollama),
        *(OtherFolder(LM_STUDIO, path) for path in _lm_studio_folders(home)),
        OtherFolder(HUGGING_FACE, setting("HF_HUB_CACHE") or hub_home / "hub"),
        OtherFolder(LLAMA_CPP, llama_cpp),
    ]


def _lm_studio_folders(home: Path) -> list[Path]:
    folders = []
    for its_home in (home / ".lmstudio", home / ".cache" / "lm-studio"):
        folders.append(its_home / "models")
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            chosen = Path(json.loads((its_home / "settings.json").read_bytes())["downloadsFolder"])
            if chosen.is_absolute():
                folders.append(chosen)
    return list(dict.fromkeys(folders))
