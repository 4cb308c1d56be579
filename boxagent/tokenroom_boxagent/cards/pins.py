"""Stores the operator's pins on disk. A pin says which model stays on which card."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from tokenroom_common import storage
from tokenroom_protocol.commands import Order
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.text import first_fault, shorten
from tokenroom_protocol.wire import Name

PINS_FILE = "pins.toml"
_OLDEST_VERSION, _NEWEST_VERSION = 1, 3
_IF_LOST = "Restore it, or delete it and load the models again. Their files are still there."


class Pin(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Name
    source: str
    devices: tuple[Name, ...] = ()
    """GPUs by UUID, because their numbers change; CPU cards by name."""
    engine: str | None = None
    """Instead of devices: the address of an attached engine."""
    ctx: PositiveInt | None = None
    slots: PositiveInt | None = None
    draft: str | None = None
    options: ModelOptions = ModelOptions()
    allow_spill: bool | None = None
    """On a GPU. A pin from a release that did not record it may spill, as it could then."""
    beside: bool = False
    """Whether it shares its card with the pins that were there before."""
    replaces: str | None = None
    """The --model flag that the operator overruled. It stays overruled until it changes."""

    @classmethod
    def from_order(cls, model: str, source: str, order: Order) -> "Pin":
        """Make the pin that an order asks for. It has no devices or engine yet."""
        return cls(
            model=model,
            source=source,
            draft=order.draft,
            options=order.options or ModelOptions(),
            ctx=order.ctx,
            slots=order.slots,
            beside=bool(order.beside),
        )

    @classmethod
    def from_fit_order(cls, order: Order) -> "Pin":
        """Make the pin for an order that only asks about a source, and so names no model."""
        if order.source is None:
            raise BadRequestError("Say which model with a source, such as hf:org/repo.")
        return cls.from_order(shorten(order.source), order.source, order)

    @property
    def sources(self) -> list[str]:
        return [self.source, self.draft] if self.draft else [self.source]

    def starts_like(self, other: "Pin") -> bool:
        """Whether this pin's running engine can serve the other pin without a restart."""
        same: dict[str, object] = {"options": other.options, "replaces": other.replaces}
        if self.allow_spill is False:  # it runs without a spill, so allowing one changes nothing
            same["allow_spill"] = other.allow_spill
        mine, theirs = ((o.embedding, o.pooling, o.tuning) for o in (self.options, other.options))
        return mine == theirs and self.model_copy(update=same) == other

    @property
    def format_version(self) -> int:
        """The oldest version of the pins file that can hold it."""
        if self.allow_spill is not None or self.beside or self.options.tuning.is_set:
            return 3
        return 2 if self.options != ModelOptions() else 1


class _PinsFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    pin: list[Pin] = []
    files: dict[str, list[str]] = {}

    @field_validator("pin")
    @classmethod
    def _check_placement(cls, pins: list[Pin]) -> list[Pin]:
        for pin in pins:
            if bool(pin.devices) == bool(pin.engine):
                raise ValueError(f"{pin.model!r} needs either `devices` or `engine`")
        return pins


class PinStore:
    """The pins file. Opening and changing it block, so call those through `run_in_thread`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changing = threading.Lock()
        self._saved = self._read()

    def _read(self) -> _PinsFile:
        path = self._path
        try:
            saved = storage.read_toml(path, _NEWEST_VERSION, _OLDEST_VERSION, if_lost=_IF_LOST)
            return _PinsFile.model_validate(saved)
        except ValidationError as error:
            field, reason = first_fault(error)
            raise SetupError(f"Bad {field} in {path}: {reason}. Mend or delete it.") from None

    @property
    def pins(self) -> list[Pin]:
        return self._saved.pin

    @property
    def files(self) -> dict[str, list[str]]:
        return self._saved.files

    @property
    def known_sources(self) -> list[str]:
        return [source for sources in self.files.values() for source in sources]

    def sources_of(self, model: str) -> list[str]:
        """Return what was last loaded under a name, so that `remove` can take the name."""
        return self.files.get(model, [])

    def change(self, *, drop: list[Pin], add: Pin | None = None) -> None:
        with self._editing() as saved:
            saved.pin = [pin for pin in saved.pin if pin not in drop] + ([add] if add else [])

    def remember_files(self, model: str, source: str) -> None:
        with self._editing() as saved:
            saved.files[model] = [source]

    def forget_files(self, source: str) -> None:
        with self._editing() as saved:
            left = {m: [s for s in known if s != source] for m, known in saved.files.items()}
            saved.files = {model: kept for model, kept in left.items() if kept}

    @contextlib.contextmanager
    def _editing(self) -> Iterator[_PinsFile]:
        """Yield a copy of the file's contents, and save it if the block changes it."""
        with self._changing:
            self._saved = self._read()  # someone may have edited it
            saved = self._saved.model_copy(deep=True)
            yield saved
            if saved != self._saved:
                # An earlier release can go on reading the file while it knows every field.
                version = max((pin.format_version for pin in saved.pin), default=_OLDEST_VERSION)
                storage.write_toml(self._path, version, saved.model_dump(exclude_defaults=True))
                self._saved = saved
