"""Lets the roles that share a home folder with a relay prove so.

They stay in the room when the operator ends its shared token.
"""

import contextlib
import hmac
import secrets
from pathlib import Path

from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError

_FILE, _VERSION = "hub.toml", 1


def create_if_missing(home: Path) -> None:
    """A damaged key is replaced too, since no other machine knows it."""
    with contextlib.suppress(storage.DamagedFileError):
        if _read(home):
            return
    storage.write_toml(home / _FILE, _VERSION, {"key": secrets.token_urlsafe(32)})


def proof(home: Path, token: str) -> str | None:
    """Return what to show beside a shared token. It is of no use in any other room."""
    try:
        key = _read(home)
    except SetupError:
        return None
    return hmac.new(key.encode(), token.encode(), "sha256").hexdigest() if key else None


def _read(home: Path) -> str:
    return str(storage.read_toml(home / _FILE, _VERSION).get("key", ""))
