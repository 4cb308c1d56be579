"""Where settings come from: flags, the environment, `.env` and files in the home folder."""

import difflib
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from dotenv.parser import parse_stream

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
_LIMIT = "limits."
_UNPREFIXED = ("rvs_", "wrapper_")


@dataclass(frozen=True)
class SettingValue:
    value: Any
    origin: str
    """Where it was set, for error messages."""


Layer = dict[str, SettingValue]
"""Settings by their name in `config.toml`; a limit is `limits.NAME`."""


def variable_name(setting: str) -> str:
    name = setting.replace(_LIMIT, "limit_").upper()
    return name if setting.startswith(_UNPREFIXED) else _PREFIX + name


def read_layers(settings: Iterable[str], *, strict: bool) -> tuple[Path, list[Layer]]:
    """The home folder and the layers, strongest first. `strict` refuses unknown names."""
    known = [*settings, *(_LIMIT + name for name in Limits.model_fields)]
    layers = [
        _from_variables(os.environ, "the environment", known, strict=strict),
        _from_variables(_dotenv(Path(".env")), ".env", known, strict=strict),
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
    """The room that this machine hosts. It has no token if the relay was given RVS_TOKEN."""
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


def _dotenv(path: Path) -> dict[str, str]:
    variables = {}
    for binding in parse_stream(io.StringIO(storage.read_text(path) or "")):
        line = binding.original.string.strip().removeprefix("export ").lstrip().upper()
        if binding.key is not None and binding.value is not None:
            variables[binding.key.upper()] = binding.value
        elif line.startswith((_PREFIX, *(prefix.upper() for prefix in _UNPREFIXED))):
            raise SetupError(f"Line {binding.original.line} of .env should read NAME=value.")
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
            raise _unknown(name, place, settings)
    return layer


def _is_misspelt(name: str, known: Iterable[str]) -> bool:
    """Only near misses count: other programs, and Kubernetes, use our prefixes too."""
    ours = name.startswith((_PREFIX, *(prefix.upper() for prefix in _UNPREFIXED)))
    tails = [other.partition("_")[2] for other in known if other[:4] == name[:4]]
    return ours and bool(difflib.get_close_matches(name.partition("_")[2], tails, cutoff=0.85))


def _unquoted(value: str) -> str:
    # `docker run --env-file` and Windows' `set` pass quotes on as part of the value.
    value = value.strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if quoted else value


def _from_toml(content: dict[str, Any], path: Path, known: list[str], *, strict: bool) -> Layer:
    if isinstance(content.get("limits"), dict):
        content |= {_LIMIT + name: value for name, value in content.pop("limits").items()}
    layer = {}
    for name, value in content.items():
        if name.lower() in known:
            if value != "":
                layer[name.lower()] = SettingValue(value, f"{name} in {path}")
        elif strict:
            raise _unknown(name, str(path), known)
    return layer


def _unknown(name: str, place: str, known: Iterable[str]) -> SetupError:
    close = difflib.get_close_matches(name, list(known), n=1)
    fix = f"Did you mean {close[0]}?" if close else "docs/settings.md lists them."
    return SetupError(f"{shorten(name, 60)!r} in {place} is not a setting. {fix}")
