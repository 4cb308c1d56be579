"""Stores named API keys as hashes. The keys are random, so a plain hash is enough."""

import hashlib
import secrets
from datetime import date
from pathlib import Path
from typing import Annotated

import structlog
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tokenroom_common import storage
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_protocol.text import first_fault, shorten
from tokenroom_protocol.wire import Name

log = structlog.get_logger()

KEYS_FILE = "keys.toml"
_VERSION = 1
_IF_LOST = (
    f"Restore it, or make it the one line `version = {_VERSION}` and add the keys again. "
    "Without the file, named keys are no longer required."
)


class ApiKey(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, Field(pattern=r"^\w[\w.@ -]*$", max_length=64)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    models: tuple[Name, ...] = ()
    """The names or patterns of the models that it may use. If empty, it may use any."""
    concurrency: PositiveInt | None = None
    created: date | None = None


class _KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: list[ApiKey] = []


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


class KeyStore:
    """The keys in keys.toml. A change to the file takes effect without a restart."""

    def __init__(self, home: Path) -> None:
        self.path = home / KEYS_FILE
        self._stamp = self._file_stamp()
        self._in_use = self._stamp is not None
        self._by_digest = {key.sha256: key for key in self.read()}

    @property
    def in_use(self) -> bool:
        """Whether named keys are required. Removing the last key must not open the server."""
        self._refresh()
        return self._in_use

    def find(self, secret: bytes) -> ApiKey | None:
        self._refresh()
        return self._by_digest.get(digest(secret))

    def read(self) -> list[ApiKey]:
        try:
            saved = storage.read_toml(self.path, _VERSION, if_lost=_IF_LOST)
            return _KeysFile.model_validate(saved).key
        except ValidationError as error:
            field, reason = first_fault(error)
            raise SetupError(f"Bad {field} in {self.path}: {reason}. Mend it.") from None

    def add(self, name: str, models: list[str], concurrency: int | None) -> str:
        """Make a key and return its secret, which is not kept anywhere."""
        keys, secret = self.read(), f"tr-{secrets.token_urlsafe(32)}"
        if any(key.name == name for key in keys):
            raise BadRequestError(f"There is a key called {name!r}. Remove it, or choose another.")
        fields = {"name": name, "models": models, "concurrency": concurrency}
        try:
            key = ApiKey.model_validate(
                fields | {"sha256": digest(secret.encode()), "created": date.today()}
            )
        except ValidationError as error:
            field, reason = first_fault(error)
            reason = "should be up to 64 letters, digits or ._@-" if field == "name" else reason
            raise BadRequestError(f"The key's {field} {reason}.") from None
        self._write([*keys, key])
        return secret

    def remove(self, name: str) -> None:
        keys = self.read()
        if all(key.name != name for key in keys):
            names = shorten(", ".join(key.name for key in keys), 600) or "none"
            raise BadRequestError(f"No key is called {shorten(name)!r}. There are: {names}.")
        self._write([key for key in keys if key.name != name])

    def _write(self, keys: list[ApiKey]) -> None:
        fields = _KeysFile(key=keys).model_dump(exclude_defaults=True)
        storage.write_toml(self.path, _VERSION, fields)

    def _file_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return ()  # reading it will say what is wrong
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _refresh(self) -> None:
        if (stamp := self._file_stamp()) != self._stamp:
            self._stamp, self._in_use = stamp, True
            try:
                self._by_digest = {key.sha256: key for key in self.read()}
            except storage.EmptyFileError as error:  # perhaps emptied to revoke every key
                self._by_digest = {}
                log.warning("keys_unreadable", reason=error.message, until_then="no named key")
            except SetupError as error:
                log.warning("keys_unreadable", reason=error.message, until_then="the earlier keys")
