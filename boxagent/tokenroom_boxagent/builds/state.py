"""Stores which build a box uses, and which builds have worked or failed on it."""

from pathlib import Path
from typing import Annotated, Self

import structlog
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenroom_boxagent.builds.build import CONDA, Build
from tokenroom_boxagent.builds.variants import Variant
from tokenroom_common import storage
from tokenroom_protocol.commands import TAG_PATTERN

log = structlog.get_logger()

STATE_FILE, _VERSION = "build.toml", 1
_KEPT_BUILDS = 16
_GPU = "on a GPU"

Channel = Annotated[str, Field(pattern=f"^({TAG_PATTERN}|{CONDA}|)$")]


class BuildState(BaseModel):
    model_config = ConfigDict(frozen=True)

    channel: Channel = ""
    """Where the build in use comes from: a tag or `conda-forge`. Empty until there is one."""
    variant: Variant | None = None
    tag: Channel = ""
    """The release that the box uses where it can. Empty while it keeps conda-forge's build."""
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

    @property
    def key(self) -> str:
        """The key of the build in use."""
        return f"{self.channel} {self.variant}"

    @property
    def channels(self) -> set[str]:
        return {self.channel, self.tag, self.previous}

    def has_answered(self, build: Build, *, on_gpu: bool) -> bool:
        """Whether a model has answered on a build. An answer on a GPU counts for the CPU too."""
        return f"{build.key} {_GPU}" in self.answered or (not on_gpu and build.key in self.answered)

    def with_answer(self, build: Build, *, on_gpu: bool) -> Self:
        proof = f"{build.key} {_GPU}" if on_gpu else build.key
        answered = list(dict.fromkeys([*self.answered, proof]))[-_KEPT_BUILDS:]
        on_trial = self.on_trial and build.channel != self.channel
        return self.model_copy(update={"answered": answered, "on_trial": on_trial})

    def with_failures(self, reasons: dict[str, str]) -> Self:
        failed = dict([*(self.failed | reasons).items()][-_KEPT_BUILDS:])
        return self.model_copy(update={"failed": failed})

    def with_choice(self, build: Build, passed_over: list[str]) -> Self:
        """Record the box's own choice. A fallback to conda-forge leaves `tag` as it is."""
        tag = self.tag if build.channel == CONDA else build.channel
        changes = {"channel": build.channel, "variant": build.variant, "tag": tag}
        return self.model_copy(update=changes | {"passed_over": passed_over})

    def moved_to(self, channel: str, variant: Variant | None, previous: str) -> Self:
        """Record an update or a rollback."""
        changes = {"channel": channel, "variant": variant, "previous": previous, "on_trial": False}
        return self.model_copy(update=changes | {"tag": "" if channel == CONDA else channel})

    def on_machine(self, digest: str) -> "BuildState":
        kept = self.model_dump(include={"channel", "tag", "previous", "on_trial"})
        return BuildState(machine=digest, **kept)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the state. A damaged file counts as empty, which only costs a new choice."""
        try:
            return cls.model_validate(storage.read_toml(path, _VERSION))
        except (storage.DamagedFileError, ValidationError):
            log.warning("state_rebuilt", file=str(path))
            return cls()

    def write(self, path: Path) -> None:
        storage.write_toml(path, _VERSION, self.model_dump(mode="json", exclude_defaults=True))


def channels_in_use(own_path: Path) -> set[str]:
    """Return the channels of the other boxes in the same home, which share the cache."""
    others = set(own_path.parents[1].glob(f"*/{STATE_FILE}")) - {own_path}
    return {channel for path in others for channel in BuildState.read(path).channels}
