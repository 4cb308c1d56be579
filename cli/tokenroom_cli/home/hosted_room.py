"""Keeps the room that this machine hosts, so that its other commands find it unasked."""

import contextlib
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from tokenroom_cli.settings import Settings
from tokenroom_common import setting_sources, storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError

_LOCK_WAIT_S = 10


@contextlib.contextmanager
def locked_home(home: Path) -> Iterator[None]:
    """Two commands that start together must not each make a token, key or certificate."""
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(home / "lock", timeout=_LOCK_WAIT_S):
            yield
    except OSError as error:
        raise SetupError(
            f"Cannot write to {home}: {plain_reason(error)}. "
            "Set TOKENROOM_HOME to a writable folder."
        ) from None


def read_room(home: Path) -> dict[str, Any]:
    """The saved room. A damaged file counts as empty: loading the settings reports that."""
    try:
        return setting_sources.read_room(home)
    except storage.DamagedFileError:
        return {}


def operator_key(settings: Settings) -> OperatorKey | None:
    """Makes one, unless this machine already answers to another operator."""
    if (key := OperatorKey.load(settings.home)) or settings.operator_keys:
        return key
    with locked_home(settings.home):
        if (key := OperatorKey.load(settings.home)) is None:
            (key := OperatorKey.make()).save(settings.home)
    return key


def host_room(settings: Settings, local_url: str, public_urls: list[str]) -> list[str]:
    """The tokens that the relay admits. Makes and keeps one if none is set."""
    try:
        operator_key(settings)
    except SetupError as error:
        if isinstance(error, storage.DamagedFileError) or not settings.rvs_token:
            raise
    try:
        with locked_home(settings.home):
            room = setting_sources.read_room(settings.home)
            if not _another_relay_runs(room.get("rvs_url"), local_url):
                room |= {"rvs_url": [local_url], "public_urls": public_urls}
            if not settings.rvs_token:
                room.setdefault("rvs_token", secrets.token_urlsafe(24))
            if "rvs_token" in room:
                room = {setting_sources.HAS_TOKEN: True} | room
            storage.write_toml(
                settings.home / setting_sources.ROOM_FILE, setting_sources.ROOM_VERSION, room
            )
    except SetupError:
        if not settings.rvs_token:  # with a token, a read-only or damaged home loses nothing
            raise
    return settings.rvs_token or [str(room["rvs_token"])]


def _another_relay_runs(kept_urls: object, local_url: str) -> bool:
    """A second relay on this machine leaves the first one's commands working."""
    if not isinstance(kept_urls, list) or not kept_urls:
        return False
    kept = urlsplit(str(kept_urls[0]))
    if kept.port == urlsplit(local_url).port:
        return False
    try:
        socket.create_connection((kept.hostname, kept.port or 0), timeout=1).close()
    except OSError:
        return False
    return True
