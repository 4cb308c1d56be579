"""Saves the room that this machine's relay hosts, so that other commands here can find it."""

import contextlib
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from tokenroom_cli.settings import Settings
from tokenroom_common import hub_key, setting_sources, storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.setting_sources import HAS_TOKEN, ROOM_FILE, ROOM_VERSION
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.members import TOKEN_PREFIX

_LOCK_WAIT_S = 10


@contextlib.contextmanager
def locked_home(home: Path) -> Iterator[None]:
    """Lock the home folder, so that two commands do not each create a token or a key."""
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
    """Return the saved room. A damaged file counts as empty; loading the settings reports it."""
    try:
        return setting_sources.read_room(home)
    except storage.DamagedFileError:
        return {}


def operator_key(settings: Settings) -> OperatorKey | None:
    """Return this machine's operator key. Create it unless another operator is configured."""
    if (key := OperatorKey.load(settings.home)) or settings.operator_keys:
        return key
    with locked_home(settings.home):
        if (key := OperatorKey.load(settings.home)) is None:
            (key := OperatorKey.make()).save(settings.home)
    return key


def host_room(settings: Settings, local_url: str, public_urls: list[str]) -> list[str]:
    """Save the relay's addresses, and return the tokens that it admits. Create one if needed."""
    if any(token.startswith(TOKEN_PREFIX) for token in settings.rvs_token):
        raise SetupError(
            "A relay needs the room's shared token, but this machine has a member's. "
            "Set RVS_TOKEN to the shared one, or run `box` or `gateway` here instead."
        )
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
                room = {HAS_TOKEN: True} | room
            storage.write_toml(settings.home / ROOM_FILE, ROOM_VERSION, room)
            hub_key.create_if_missing(settings.home)
    except SetupError:
        if not settings.rvs_token:  # with RVS_TOKEN, the relay also runs without the file
            raise
    return settings.rvs_token or [str(room["rvs_token"])]


def _another_relay_runs(saved_urls: object, local_url: str) -> bool:
    """Return whether another relay listens at the saved address, which must then stay saved."""
    if not isinstance(saved_urls, list) or not saved_urls:
        return False
    saved = urlsplit(str(saved_urls[0]))
    if saved.port == urlsplit(local_url).port:
        return False
    try:
        socket.create_connection((saved.hostname, saved.port or 0), timeout=1).close()
    except OSError:
        return False
    return True
