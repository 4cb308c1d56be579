"""Reads settings from the environment, `.env` and the files in the home folder."""

import difflib
import io
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from dotenv import dotenv_values

from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import shorten

CONFIG_FILE, CONFIG_VERSION = "config.toml", 1
ROOM_FILE, JOINED_FILE, ROOM_VERSION = "room.toml", "joined.toml", 1

HAS_TOKEN = "has_token"
"""Set in `room.toml` once a token is kept there, so that losing the token is noticed."""

_IF_ROOM_LOST = (
    "It held the room's token. Restore it from a backup, or set RVS_TOKEN to the token, which "
    f"joined machines keep in their {JOINED_FILE}. Or delete it to get a new token; every "
    "machine then needs a new invitation."
)
_IF_JOINED_LOST = "Restore it, or delete it and run `tokenroom join` with a new invitation."
_PREFIX = "TOKENROOM_"
_LIMIT_PREFIX = "limits."
_UNPREFIXED = ("rvs_", "wrapper_")
_VARIABLE_PREFIXES = (_PREFIX, *(prefix.upper() for prefix in _UNPREFIXED))


@dataclass(frozen=True)
class SettingValue:
    value: Any
    origin: str
    """Where it was set, for error messages."""


Layer = dict[str, SettingValue]
"""Settings by their name in `config.toml`; a limit is `limits.NAME`."""


def variable_name(setting: str) -> str:
    name = setting.replace(_LIMIT_PREFIX, "limit_").upper()
    return name if setting.startswith(_UNPREFIXED) else _PREFIX + name


def read_layers(settings: Iterable[str], *, strict: bool) -> tuple[Path, list[Layer]]:
    """Return the home folder and the layers, strongest first. `strict` refuses unknown names."""
    known = [*settings, *(_LIMIT_PREFIX + name for name in Limits.model_fields)]
    layers = [
        _from_variables(os.environ, "the environment", known, strict=strict),
        _from_variables(_read_dotenv(Path(".env")), ".env", known, strict=strict),
    ]
    chosen = next((layer["home"].value for layer in layers if "home" in layer), None)
    home = Path(chosen).expanduser() if chosen else platformdirs.user_config_path("tokenroom")
    known.remove("home")
    config = storage.read_toml(home / CONFIG_FILE, CONFIG_VERSION)
    layers.append(_from_toml(config, home / CONFIG_FILE, known, strict=strict))
    layers.append(_from_toml(_read_joined(home), home / JOINED_FILE, known, strict=False))
    try:
        layers.append(_from_toml(read_room(home), home / ROOM_FILE, known, strict=False))
    except storage.DamagedFileError:
        if not any("rvs_token" in layer for layer in layers):
            raise
    return home, layers


def read_room(home: Path) -> dict[str, Any]:
    """Return the room that this machine hosts. It has no token if RVS_TOKEN gave the relay one."""
    path = home / ROOM_FILE
    room = storage.read_toml(path, ROOM_VERSION, if_lost=_IF_ROOM_LOST)
    never_had_token = {"rvs_url", "public_urls"} <= room.keys() and room.keys().isdisjoint(
        ("rvs_token", HAS_TOKEN)
    )
    if not (room.get("rvs_token") or never_had_token) and path.is_file():
        raise storage.DamagedFileError(f"{path} is incomplete. {_IF_ROOM_LOST}")
    return room


def _read_joined(home: Path) -> dict[str, Any]:
    path = home / JOINED_FILE
    room = storage.read_toml(path, ROOM_VERSION, if_lost=_IF_JOINED_LOST)
    if not (room.get("rvs_url") and room.get("rvs_token")) and path.is_file():
        raise storage.DamagedFileError(f"{path} is incomplete. {_IF_JOINED_LOST}")
    return room


def _read_dotenv(path: Path) -> dict[str, str]:
    """Return the file's variables. A malformed line is an error only if it is meant for us."""
    text = storage.read_text(path) or ""
    logger = logging.getLogger("dotenv")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it would warn of other programs' lines too
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    logger.setLevel(level)
    variables = {name.upper(): value for name, value in values.items() if value is not None}
    for number, line in enumerate(text.split("\n"), 1):
        name = line.strip().removeprefix("export ").partition("=")[0].strip().upper()
        is_quoted = any(f"\n{line.partition('=')[0]}" in value for value in variables.values())
        if name.startswith(_VARIABLE_PREFIXES) and name not in variables and not is_quoted:
            raise SetupError(f"Line {number} of .env should read NAME=value.")
    return variables


def _from_variables(
    variables: Mapping[str, str], place: str, known: list[str], *, strict: bool
) -> Layer:
    settings = {variable_name(setting): setting for setting in known}
    layer = {}
    for name, raw in variables.items():
        if name in settings:
            if value := _unquoted(raw):
                layer[settings[name]] = SettingValue(value, f"{name} in {place}")
        elif strict and _is_misspelt(name, settings):
            raise _unknown_name_error(name, place, settings)
    return layer


def _is_misspelt(name: str, known: Iterable[str]) -> bool:
    """Return whether a name is close to a known one. Other programs use our prefixes too."""
    ours = name.startswith(_VARIABLE_PREFIXES)
    tails = [other.partition("_")[2] for other in known if other[:4] == name[:4]]
    return ours and bool(difflib.get_close_matches(name.partition("_")[2], tails, cutoff=0.85))


def _unquoted(value: str) -> str:
    # `docker run --env-file` and Windows' `set` pass quotes on as part of the value.
    value = value.strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if quoted else value


def _from_toml(content: dict[str, Any], path: Path, known: list[str], *, strict: bool) -> Layer:
    if isinstance(content.get("limits"), dict):
        content |= {_LIMIT_PREFIX + name: value for name, value in content.pop("limits").items()}
    layer = {}
    for name, value in content.items():
        if name.lower() in known:
            if value != "":
                layer[name.lower()] = SettingValue(value, f"{name} in {path}")
        elif strict:
            raise _unknown_name_error(name, str(path), known)
    return layer


def _unknown_name_error(name: str, place: str, known: Iterable[str]) -> SetupError:
    close = difflib.get_close_matches(name, list(known), n=1)
    fix = f"Did you mean {close[0]}?" if close else "docs/settings.md lists them."
    return SetupError(f"{shorten(name, 60)!r} in {place} is not a setting. {fix}")
