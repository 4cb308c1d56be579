"""Checks and saves a forwarder's line, for `tokenroom via`."""

import asyncio

from tokenroom_cli.home import via
from tokenroom_cli.output.terminal import command_name, read_secret, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import UnreachableError
from tokenroom_relay.forwarding import tunnel
from tokenroom_relay.forwarding.via_line import ViaLine


def save_line(settings: Settings) -> None:
    line = ViaLine.parse(read_secret("Paste the forwarder's line (it stays hidden): "))
    try:
        asyncio.run(tunnel.has_hub(line, settings.limits))
    except UnreachableError as error:
        tell(f"{error.message} The line is saved all the same.")
    via.save(settings.home, line)
    if settings.via and settings.via != line.text:
        tell("TOKENROOM_VIA, or `via` in config.toml, overrides it. Remove that.")
    print(f"Saved. Start or restart the hub: {command_name()} up --relay-host 0.0.0.0")
