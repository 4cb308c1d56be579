"""Reads the text files that people edit, and writes ours atomically and with a version."""

import contextlib
import os
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
import webencodings

from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError


class DamagedFileError(SetupError):
    """A file exists, but does not hold what was written to it."""


class EmptyFileError(DamagedFileError):
    pass


def read_text(path: Path) -> str | None:
    """Return a file's text, or None if there is no such file.

    Any line ending is accepted, and so is UTF-16, which Windows PowerShell writes for `>`.
    """
    try:
        data = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError):  # `.env` is also a common virtualenv name
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {plain_reason(error)}.") from None
    try:
        text: str = webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DamagedFileError(
            f"{path} is not UTF-8 text (line {line}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(
    path: Path, version: int, oldest: int | None = None, *, if_lost: str | None = None
) -> dict[str, Any]:
    """Return a file's keys without `version`. A missing file is empty; a newer format is refused.

    Give `if_lost` for a file that cannot be rebuilt. It tells the user how to recover, and makes
    an empty file an error: a crash or a full disk can leave one behind.
    """
    recovery = f" {if_lost}" if if_lost else ""
    try:
        text = read_text(path)
        if text and not text.strip("\0"):
            raise DamagedFileError(f"{path} holds only zero bytes.")
        content = tomllib.loads(text or "")
    except tomllib.TOMLDecodeError as error:
        raise DamagedFileError(f"{path} is not valid TOML: {error}.{recovery}") from None
    except DamagedFileError as error:
        raise DamagedFileError(error.message + recovery) from None
    if if_lost and text is not None and not content:
        raise EmptyFileError(f"{path} is empty.{recovery}")
    found = content.pop("version", version)
    if str(found) not in map(str, range(oldest or version, version + 1)):
        raise SetupError(
            f"{path} has format version {found!r} but this release reads {version}. "
            "Upgrade tokenroom."
        )
    return content


def write_toml(path: Path, version: int, content: dict[str, Any], *, mode: int = 0o600) -> None:
    write_atomically(path, tomli_w.dumps({"version": version, **content}).encode(), mode=mode)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600) -> None:
    """Write a file, by default for its owner alone. A power cut leaves the old or the new one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # some file systems have no modes
                Path(name).chmod(mode)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {plain_reason(error)}.") from None
