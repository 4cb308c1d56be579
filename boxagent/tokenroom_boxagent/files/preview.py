"""Makes stand-ins for files that are not downloaded yet, so that their fit can be checked first.

A stand-in has the real file's header and size. The rest is a hole, which takes no disk space.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenroom_boxagent.files import hub_cache, model_files, sources, whisper_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.model_folders import ModelFolders
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.system.threads import Progress


@contextlib.contextmanager
def previewed(
    names: list[str], folders: ModelFolders, progress: Progress
) -> Iterator[list[ModelFiles] | None]:
    """Yield each source's files, or stand-ins for them. None if the starter is not built yet."""
    with tempfile.TemporaryDirectory(prefix="tokenroom-preview-") as folder:
        found = [
            _preview(name, folders, Path(folder, str(number)), progress)
            for number, name in enumerate(names)
        ]
        yield list(filter(None, found)) if all(found) else None


def is_whisper(source: str, folders: ModelFolders, progress: Progress) -> bool:
    """Return whether a source is a model for whisper.cpp. A file's content decides, not its name.

    Of a download, only the name is known yet. Its header is checked before the rest is fetched.
    """
    if files := sources.on_disk(source, folders):
        return whisper_header.shape_of(files.parts[0]) is not None
    wanted = sources.parse(source, folders)
    if not isinstance(wanted, HubSource):
        files = sources.local_files(wanted, folders, progress)  # or it says what is missing
        return whisper_header.shape_of(files.parts[0]) is not None
    if wanted.repo == sources.STARTER_REPO:
        return False
    found = sources.look_up(wanted, folders, progress)
    return (found.parts if isinstance(found, ModelFiles) else found)[-1].name.endswith(".bin")


def _preview(
    source: str, folders: ModelFolders, folder: Path, progress: Progress
) -> ModelFiles | None:
    wanted = sources.parse(source, folders)
    if not isinstance(wanted, HubSource):
        return sources.local_files(wanted, folders, progress)
    if files := sources.on_disk(source, folders):
        return files
    if wanted.repo == sources.STARTER_REPO:
        return None
    from tokenroom_boxagent.files import huggingface

    remote = sources.look_up(wanted, folders, progress)
    if isinstance(remote, ModelFiles):
        return remote
    folder.mkdir()
    for file in remote:
        if cached := hub_cache.copies_of(file.repo, file.name, file.size, folders):
            file.path_in(folder).symlink_to(cached[0])
            continue
        with file.path_in(folder).open("wb") as stand_in:
            stand_in.write(huggingface.read_header(file, progress))
            stand_in.truncate(file.size)
    paths = [file.path_in(folder) for file in remote]
    projector = paths.pop(0) if model_files.is_projector(paths[0].name) else None
    return ModelFiles(paths, projector)
