"""Names a model's files by their SHA-256, so that any box can supply them to any other."""

import hashlib
from typing import Annotated, Self

from pydantic import Field, model_validator

from tokenroom_protocol.wire import CamelWire, Natural, Source, Text

MOST_PARTS = 128

Sha256 = Annotated[Text, Field(pattern=r"^[0-9a-f]{64}$")]


class WeightFile(CamelWire):
    """One file of a model."""

    name: Annotated[Text, Field(pattern=r"^[^./\\\x00][^/\\\x00]{0,199}$")]
    """What a copy of it is called. It never leads to another folder."""
    size: Natural
    sha256: Sha256


class Weights(CamelWire):
    """All files of a model."""

    source: Source
    parts: Annotated[list[WeightFile], Field(min_length=1, max_length=MOST_PARTS)]
    projector: WeightFile | None = None

    @model_validator(mode="after")
    def _has_distinct_names(self) -> Self:
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("two of its files have the same name")
        return self

    @property
    def files(self) -> list[WeightFile]:
        return [*self.parts, self.projector] if self.projector else self.parts

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def digest(self) -> str:
        """The same for the same contents, whatever the files are called."""
        return hashlib.sha256(" ".join(file.sha256 for file in self.files).encode()).hexdigest()

    @property
    def can_be_downloaded(self) -> bool:
        """Whether a box can get it without another box."""
        return self.source.startswith("hf:")


class Transfer(CamelWire):
    """Weights that a box is fetching."""

    source: str
    origin: str = ""
    """The box that sends them, or `Hugging Face`. Empty until that is chosen."""
    done: Natural = 0
    total: Natural = 0
    bytes_per_s: Natural = 0


class FoundModel(CamelWire):
    """A model in another program's folder, which a box can use in place."""

    source: str
    """What to give `load` or `library add`."""
    owner: str
    """`Ollama`, `LM Studio`, `Hugging Face`, or a folder of TOKENROOM_MODEL_PATHS."""
    size: Natural = 0
