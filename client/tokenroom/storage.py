"""Reads the text files that people edit, and writes ours atomically and with a version."""

import codecs
import os
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from tokenroom.hosts import plain_reason
from tokenroom_protocol.errors import SetupError


def read_text(path: Path) -> str | None:
    """None if there is no such file. Takes any byte order mark and any line ending."""
    try:
        data = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError):  # `.env` is also a common virtualenv name
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {plain_reason(error)}.") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, version: int, oldest: int | None = None) -> dict[str, Any]:
    """The file's keys, less `version`. A missing file is empty; one from the future is refused."""
    try:
        content = tomllib.loads(read_text(path) or "")
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from None
    found = content.pop("version", version)
    if str(found) not in map(str, range(oldest or version, version + 1)):
        raise SetupError(
            f"{path} has format version {found!r} but this release reads {version}. "
            "Upgrade tokenroom."
        )
    return content


def write_toml(path: Path, version: int, content: dict[str, Any]) -> None:
    write_private(path, tomli_w.dumps({"version": version, **content}).encode())


def write_private(path: Path, data: bytes) -> None:
    """Readable only by its owner, and after a power cut either the old file or the new one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {plain_reason(error)}.") from None
