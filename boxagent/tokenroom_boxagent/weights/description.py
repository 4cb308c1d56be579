"""Works out the sizes and SHA-256s of a source's files, for an entry of the library."""

import re
from pathlib import Path

from tokenroom_boxagent.files import gguf_header, model_files, sources, whisper_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.files.ollama_models import OllamaSource
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.system.threads import Progress
from tokenroom_boxagent.weights.holdings import Holdings
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten
from tokenroom_protocol.weights import MOST_PARTS, WeightFile, Weights

_NAME_CHARS = 180


def describe(source: str, folders: ModelFolders, holdings: Holdings, progress: Progress) -> Weights:
    """Describe the files that a load of this source would use. It blocks."""
    sources.confine(source, folders)
    wanted = sources.parse(source, folders)
    if isinstance(wanted, HubSource) and (files := _ask_hub(source, wanted, folders, progress)):
        projector = files.pop(0) if model_files.is_projector(files[0].name) else None
        return _weights(source, files, projector)
    local = sources.obtain(source, folders, progress)
    _check_is_model(local)
    names = [path.name for path in local.paths]
    if isinstance(wanted, OllamaSource):  # its files are named by their SHA-256
        names = [f"{wanted.name}.gguf", f"mmproj-{wanted.name}.gguf"]
    hashed = [holdings.hash(path, progress) for path in local.paths]
    files = [
        WeightFile(name=_portable(name), size=file.stamp.size, sha256=file.sha256)
        for name, file in zip(names, hashed, strict=False)
    ]
    return _weights(source, files[: len(local.parts)], files[-1] if local.projector else None)


def _ask_hub(
    source: str, wanted: HubSource, folders: ModelFolders, progress: Progress
) -> list[WeightFile] | None:
    """Return the hub's description, the projector first. None if local files must be hashed."""
    if wanted.repo == sources.STARTER_REPO or sources.on_disk(source, folders):
        return None
    progress(f"Asking Hugging Face about {wanted.repo}", 0, 0)
    remote = sources.look_up(wanted, folders, progress)
    # The hub has no SHA-256 of a file that is small enough to be kept in git itself.
    if isinstance(remote, ModelFiles) or not all(file.sha256 for file in remote):
        return None
    return [
        WeightFile(name=_portable(Path(file.name).name), size=file.size, sha256=file.etag)
        for file in remote
    ]


def _weights(source: str, parts: list[WeightFile], projector: WeightFile | None) -> Weights:
    if len(parts) > MOST_PARTS:
        raise SetupError(f"{shorten(source)!r} has over {MOST_PARTS} parts. Merge some of them.")
    if projector and projector.name in (part.name for part in parts):  # once both are shortened
        projector = projector.model_copy(update={"name": f"mmproj-{projector.name}"})
    return Weights(source=source, parts=parts, projector=projector)


def _check_is_model(files: ModelFiles) -> None:
    """Refuse other files, which must never be offered to the room."""
    if shape := whisper_header.shape_of(files.parts[0]):
        whisper_header.check_whole(files.parts[0], shape)
        return
    gguf_header.read_shape(files.parts[0])
    for path in files.paths[1:]:
        gguf_header.read_fields(path)


def _portable(name: str) -> str:
    """Return a name that any file system takes. Its end stays, as that numbers the parts."""
    name = re.sub(r"[^A-Za-z0-9._+-]", "-", name)[-_NAME_CHARS:].lstrip(".")
    return name if name.lower().endswith((".gguf", ".bin")) else f"{name or 'model'}.gguf"
