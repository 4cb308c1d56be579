"""Makes stand-ins for files that are not downloaded yet, so that the engine can judge them first.

A stand-in has the real file's header and size. The rest is a hole, which takes no disk space.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tokenroom_boxagent.files import gguf_header, model_files, sources
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import KIB, MIB

if TYPE_CHECKING:  # the hub's library is slow to import
    from tokenroom_boxagent.files.huggingface import RemoteFile

_FIRST_READ_BYTES = 256 * KIB
_MOST_HEADER_BYTES = 128 * MIB


@contextlib.contextmanager
def previewed(
    names: list[str], models: Path, progress: Progress
) -> Iterator[list[ModelFiles] | None]:
    """Each source's own files if they are here, else stand-ins. None for the unbuilt starter."""
    with tempfile.TemporaryDirectory(prefix="tokenroom-preview-") as folder:
        found = [
            _preview(name, models, Path(folder, str(number)), progress)
            for number, name in enumerate(names)
        ]
        yield list(filter(None, found)) if all(found) else None


def _preview(source: str, models: Path, folder: Path, progress: Progress) -> ModelFiles | None:
    wanted = sources.parse(source, models)
    if not isinstance(wanted, HubSource):
        return model_files.files_of(wanted, models)
    if files := sources.on_disk(source, models):
        return files
    if not (remote := sources.remote_files(wanted, progress)):
        return None
    folder.mkdir()
    paths = [folder / PurePosixPath(file.name).name for file in remote]
    for file, path in zip(remote, paths, strict=True):
        with path.open("wb") as stand_in:
            stand_in.write(_read_header(file, progress))
            stand_in.truncate(file.size)
    projector = paths.pop(0) if model_files.is_projector(paths[0].name) else None
    return ModelFiles(paths, projector)


def _read_header(file: "RemoteFile", progress: Progress) -> bytes:
    from tokenroom_boxagent.files import huggingface

    start = b""
    while len(start) < min(file.size, _MOST_HEADER_BYTES):
        progress(f"Reading the header of {file.name}", 0, 0)
        start += huggingface.read_range(
            file, len(start), max(len(start), _FIRST_READ_BYTES), progress
        )
        if gguf_header.holds_header(start, file.name):
            return start
    raise SetupError(f"{file.name} is damaged: its header has no end.")
