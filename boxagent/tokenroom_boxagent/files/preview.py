"""Makes stand-ins for files that are not downloaded yet, so that their fit can be checked first.

A stand-in has the real file's header and size. The rest is a hole, which takes no disk space.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenroom_boxagent.files import model_files, sources, whisper_header
from tokenroom_boxagent.files.model_files import ModelFiles
from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.system.threads import Progress


@contextlib.contextmanager
def previewed(
    names: list[str], models: Path, progress: Progress
) -> Iterator[list[ModelFiles] | None]:
    """Yield each source's files, or stand-ins for them. None if the starter is not built yet."""
    with tempfile.TemporaryDirectory(prefix="tokenroom-preview-") as folder:
        found = [
            _preview(name, models, Path(folder, str(number)), progress)
            for number, name in enumerate(names)
        ]
        yield list(filter(None, found)) if all(found) else None


def is_whisper(source: str, models: Path, progress: Progress) -> bool:
    """Return whether a source is a model for whisper.cpp. A file's content decides, not its name.

    Of a download, only the name is known yet. Its header is checked before the rest is fetched.
    """
    if files := sources.on_disk(source, models):
        return whisper_header.shape_of(files.parts[0]) is not None
    wanted = sources.parse(source, models)
    if not isinstance(wanted, HubSource):
        model_files.files_of(wanted, models)  # says which file is missing
        return False
    if wanted.repo == sources.STARTER_REPO:
        return False
    from tokenroom_boxagent.files import huggingface

    return huggingface.choose_files(wanted.repo, wanted.quant, progress)[-1].endswith(".bin")


def _preview(source: str, models: Path, folder: Path, progress: Progress) -> ModelFiles | None:
    wanted = sources.parse(source, models)
    if not isinstance(wanted, HubSource):
        return model_files.files_of(wanted, models)
    if files := sources.on_disk(source, models):
        return files
    if wanted.repo == sources.STARTER_REPO:
        return None
    from tokenroom_boxagent.files import huggingface

    remote = huggingface.find_model(wanted.repo, wanted.quant, progress)
    folder.mkdir()
    for file in remote:
        with file.path_in(folder).open("wb") as stand_in:
            stand_in.write(huggingface.read_header(file, progress))
            stand_in.truncate(file.size)
    paths = [file.path_in(folder) for file in remote]
    projector = paths.pop(0) if model_files.is_projector(paths[0].name) else None
    return ModelFiles(paths, projector)
