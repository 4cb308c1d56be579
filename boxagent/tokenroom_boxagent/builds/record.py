"""What a box remembers about its builds, kept on disk."""

from pathlib import Path
from typing import Annotated

import structlog
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenroom import storage
from tokenroom_boxagent.builds.build import CONDA
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_protocol.commands import TAG_PATTERN

log = structlog.get_logger()

RECORD_FILE, _VERSION = "build.toml", 1

Channel = Annotated[str, Field(pattern=f"^({TAG_PATTERN}|{CONDA}|)$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    channel: Channel = ""
    """A tag or `conda-forge`. Empty until a build has been chosen."""
    variant: Variant | None = None
    previous: Channel = ""
    on_trial: bool = False
    """Whether an update led here, and no model has answered on it yet."""
    machine: str = ""
    """A digest of the drivers and cards. The rest holds only while that stays the same."""
    answered: list[str] = []
    """The builds on which a model has answered."""
    failed: dict[str, str] = {}
    """The builds that failed their first tokens, with the engine's reason."""
    passed_over: list[str] = []
    """Why the better builds are not used, in words for the operator."""


def read(path: Path) -> Record:
    """A damaged record costs only a new choice."""
    try:
        return Record.model_validate(storage.read_toml(path, _VERSION))
    except (storage.DamagedFileError, ValidationError):
        log.warning("state_rebuilt", file=str(path))
        return Record()


def write(path: Path, record: Record) -> None:
    storage.write_toml(path, _VERSION, record.model_dump(mode="json", exclude_defaults=True))
