"""Finds and saves the line of the forwarder that this machine's relay attaches to."""

from pathlib import Path

from tokenroom_cli.settings import Settings
from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError
from tokenroom_relay.forwarding.via_line import ViaLine

VIA_FILE, _VERSION = "via.toml", 1
_IF_LOST = "Delete it, and give the forwarder's line to `tokenroom via` again."


def load(settings: Settings) -> ViaLine | None:
    path = settings.home / VIA_FILE
    if not settings.via and not path.is_file():
        return None
    text = settings.via or storage.read_toml(path, _VERSION, if_lost=_IF_LOST).get("line")
    try:
        return ViaLine.parse(str(text))
    except SetupError as error:
        if settings.via:
            raise SetupError(f"Bad TOKENROOM_VIA. {error.message}") from None
        raise storage.DamagedFileError(f"{path} is damaged. {_IF_LOST}") from None


def save(home: Path, line: ViaLine) -> None:
    storage.write_toml(home / VIA_FILE, _VERSION, {"line": line.text})
